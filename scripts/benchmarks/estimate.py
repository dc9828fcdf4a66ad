"""When the sampled gradient should pay on a GPU: an estimate, which measures nothing.

The launches of a step's CUDA path are counted on the meta device, as in device_memory.py. Each is then priced for an
H100: 700 TFLOP/s in 16 bits, 3.0 TB/s, 2 microseconds at the least, and 60 for the sort. Every place of the sample
counts as filled, and every row that it reads as coming from main memory. The host's time is left out.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from device_memory import Counter, Loss, Problem, as_on_a_gpu, tensors_in
from results import SAMPLED, SAMPLES, save
from torch import Tensor

import xentw

OPERATIONS_A_SECOND, BYTES_A_SECOND = 700e12, 3.0e12
LEAST_SECONDS, SORT_SECONDS = 2e-6, 60e-6
SMOOTHING, PAD = 0.1, 1
PROBLEMS = [
    Problem(8192, 128256, 4096),
    Problem(8192, 50257, 768),
    Problem(4096, 32768, 512),
    Problem(4096, 24576, 512),
    Problem(4096, 16384, 512),
    Problem(1024, 32768, 512),
    Problem(3584, 6632, 512),
]


def stock(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The operators of stock fairseq's criterion."""
    log_probs, target = F.linear(hidden, weight).float().log_softmax(-1), target[:, None]
    is_pad = target == PAD
    nll = (-log_probs.gather(-1, target)).masked_fill_(is_pad, 0).sum()
    smoothing = (-log_probs.sum(-1, keepdim=True)).masked_fill_(is_pad, 0).sum()
    return (1 - SMOOTHING) * nll + SMOOTHING / len(weight) * smoothing


exact = partial(xentw.linear_cross_entropy, label_smoothing=SMOOTHING, ignore_index=PAD, reduction="sum")
LOSSES: dict[str, Loss] = {"stock fairseq": stock, "xentw": exact, SAMPLED: partial(exact, gradient_samples=SAMPLES)}


class Clock(Counter):
    """Adds up the `seconds` of each launch."""

    seconds = 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        operations = self.operations
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if self.operations > operations:
            *_, left, right = tensors_in(args)
            moved = left.nbytes + right.nbytes + result.nbytes
            self.spend(max((self.operations - operations) / OPERATIONS_A_SECOND, moved / BYTES_A_SECOND))
        if operator.overloadpacket.__name__ == "sort":
            self.spend(SORT_SECONDS)
        return result

    def move(self, *values: object, **options: object) -> None:
        """Is called with an operator's tensors, or with a Triton kernel and its arguments."""
        before = self.moved
        if "programs" in options:
            kernel, arguments = values
            self.moved += _sample_bytes(kernel.fn.__name__, arguments)
            values = [value for name, value in arguments.items() if name != "table" or "WIDTH" not in arguments]
        super().move(*values)
        self.spend((self.moved - before) / BYTES_A_SECOND)

    def spend(self, seconds: float) -> None:
        self.seconds += max(seconds, LEAST_SECONDS)


def _sample_bytes(kernel: str, arguments: dict) -> int:
    """What the sample's kernels read in pieces, beyond one pass over each of their other tensors."""
    if kernel == "draw":
        scores = arguments["scores"]
        return len(scores) * arguments["SAMPLES"] * arguments["BLOCK"] * scores.itemsize + 2 * arguments["ends"].nbytes
    if kernel == "dense_sums":
        return arguments["table"].nbytes
    if kernel in ("position_sums", "class_sums"):  # `piece_sums` reads some of the latter's rows in its place
        return arguments["values"].numel() * arguments["WIDTH"] * arguments["table"].itemsize
    return 0


def estimated_seconds(loss: Loss, problem: Problem) -> float:
    hidden = torch.empty(problem.rows, problem.width, dtype=problem.dtype, device="meta", requires_grad=True)
    weight = torch.empty(problem.classes, problem.width, dtype=problem.dtype, device="meta", requires_grad=True)
    target = torch.empty(problem.rows, dtype=torch.int64, device="meta")
    clock = Clock([hidden, weight, target], problem.rows)
    with as_on_a_gpu(clock):
        torch.autograd.grad(loss(hidden, weight, target), (hidden, weight))
    return clock.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, metavar="SIZE", help="rows, classes and width")
    parser.add_argument("--output", type=Path, help="keep the table in this JSON file")
    options = parser.parse_args()
    if len(options.sizes) not in (0, 3):
        parser.error("give rows, classes and width, or no size")
    rows = []
    for problem in [Problem(*options.sizes)] if options.sizes else PROBLEMS:
        times = {name: float(f"{1000 * estimated_seconds(loss, problem):.3g}") for name, loss in LOSSES.items()}
        rows.append({"name": str(problem), **times})
    columns = {"name": "rows x classes x width"} | {name: f"{name}, ms" for name in LOSSES}
    save(options.output, "estimate", rows, columns=columns, hardware="no device: estimated for an H100, not measured")


if __name__ == "__main__":
    main()
