"""What a projection and its loss would cost on CUDA, forward and backward, counted without a GPU.

The tensors are on the meta device, so any size is instant. xentw takes the path of compute capability 8.0 or later,
with the Triton launches left out; Triton must be importable. The peak is of live tensors, gradients included and
inputs not; it has no allocator rounding and no cuBLAS workspace. Bytes moved are the sizes of the tensors of each
operator that is not a product. With --check, the counted peaks stand beside real ones on this CPU.
"""

import argparse
import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from measuring import observe
from results import save
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xentw
from xentw.engine.projection import plans

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
MIB = 2**20


@dataclass(frozen=True)
class Problem:
    rows: int
    classes: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    ignored_share: float = 0.0

    def __str__(self) -> str:
        ignored = f", {self.ignored_share:.0%} ignored" if self.ignored_share else ""
        return f"{self.rows} x {self.classes} x {self.width}, {str(self.dtype).removeprefix('torch.')}{ignored}"

    def kept_rows(self) -> int:
        return round(self.rows * (1 - self.ignored_share))


PROBLEMS = [
    Problem(512, 256000, 2304),
    Problem(2048, 128256, 4096),
    Problem(8192, 128256, 4096),
    Problem(32768, 128256, 4096),
    Problem(8192, 131072, 1024, torch.float16),
    Problem(8192, 50257, 768),
    Problem(8192, 128256, 4096, ignored_share=0.7),
]
LOSSES: dict[str, Loss] = {
    "fused": xentw.linear_cross_entropy,
    "recompute": partial(xentw.linear_cross_entropy, recompute=True),
    "sampled": partial(xentw.linear_cross_entropy, gradient_samples=64),
    "unfused": lambda hidden, weight, target: xentw.cross_entropy(F.linear(hidden, weight), target),
    "plain torch": lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight).float(), target),
}


def in_parts(loss: Loss, parts: int) -> Loss:
    """Many small losses on one head, all made before the backward pass."""

    def whole(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        pieces = zip(hidden.chunk(parts), target.chunk(parts), strict=True)
        return torch.stack([loss(rows, weight, labels) for rows, labels in pieces]).sum()

    return whole


def tensors_in(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Counter(TorchDispatchMode):
    """`peak` live bytes, the `operations` of dense and sparse products, the bytes `moved` by the rest, and `waits`."""

    def __init__(self, inputs: list[Tensor], kept_rows: int) -> None:
        super().__init__()
        self.live = self.peak = self.operations = self.moved = self.waits = 0
        self.kept_rows = kept_rows
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in inputs)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            result = self._matmul(name, args, kwargs)
        elif name == "nonzero":  # The meta device has no values to count.
            self.waits += 1
            result = torch.empty(self.kept_rows, 1, dtype=torch.int64, device="meta")
        elif name.startswith("_embedding_bag"):
            table, entries, *_ = args
            self.operations += 2 * entries.numel() * table.shape[1]
            result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
            if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
                self.move(self._read_by(name, args, result), result)
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in self.known:
                self.known.add(storage)
                self.hold(storage.nbytes())
                weakref.finalize(storage, self.hold, -storage.nbytes())
        return result

    def _matmul(self, name: str, args: tuple, kwargs: dict) -> Tensor:
        """By hand, since not every torch has `out_dtype` on the meta device."""
        *_, left, right = tensors_in(args)
        self.operations += 2 * left.numel() * right.shape[1]
        result = args[0] if name == "addmm_" else kwargs.get("out")
        if result is not None:
            return result
        dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), left.dtype)
        return left.new_empty(len(left), right.shape[1], dtype=dtype)

    @staticmethod
    def _read_by(name: str, args: tuple, result: object) -> object:
        if name in ("gather", "index"):  # only what they pick
            return args[1:], result
        return args[1:] if name in ("copy_", "fill_", "zero_") else args

    def hold(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def move(self, *values: object, **_: object) -> None:
        self.moved += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors_in(values))


@contextlib.contextmanager
def as_on_a_gpu(counter: Counter) -> Iterator[None]:
    with (
        mock.patch("xentw.engine.route.choose_backend", return_value="triton"),
        mock.patch("xentw.engine.route.can_wait_for", return_value=True),
        mock.patch("xentw.engine.projection.products.can_widen", return_value=True),
        mock.patch("xentw.engine.projection.products.wants_alignment", return_value=True),
        mock.patch("xentw.kernels.cuda.launching.run", counter.move),  # A kernel reads or writes each tensor once.
        mock.patch("xentw._compat.torch._count_dispatch_modes", return_value=0),  # or it is one operator
        counter,
    ):
        yield


def _inputs(problem: Problem, device: str) -> tuple[Tensor, Tensor, Tensor]:
    hidden = torch.zeros(problem.rows, problem.width, dtype=problem.dtype, device=device, requires_grad=True)
    weight = torch.zeros(problem.classes, problem.width, dtype=problem.dtype, device=device, requires_grad=True)
    target = torch.zeros(problem.rows, dtype=torch.int64, device=device)
    target[problem.kept_rows() :] = -100
    return hidden, weight, target


def count(loss: Loss, problem: Problem) -> Counter:
    hidden, weight, target = _inputs(problem, "meta")
    counter = Counter([hidden, weight, target], problem.kept_rows())
    with as_on_a_gpu(counter):
        torch.autograd.grad(loss(hidden, weight, target), (hidden, weight))
    return counter


def real_peak_mib(loss: Loss, problem: Problem) -> float | None:
    """On this CPU, in a GPU's chunks. In float32 the two make the same tensors."""
    hidden, weight, target = _inputs(problem, "cpu")

    def step() -> object:
        return torch.autograd.grad(loss(hidden, weight, target), (hidden, weight))

    with mock.patch.object(plans, "CPU_BUDGET", plans.DEVICE_BUDGET):
        step()
        return observe(step, torch.device("cpu")).mib


def _row(label: str, problem: Problem, losses: dict[str, Loss]) -> dict[str, object]:
    counts = {name: count(loss, problem) for name, loss in losses.items()}
    one_matmul = 2 * problem.rows * problem.classes * problem.width
    row: dict[str, object] = {"name": label}
    for name, found in counts.items():
        row[name] = round(found.peak / MIB)
        row[f"{name}, moved"] = round(found.moved / MIB)
        row[f"{name}, matmuls"] = round(found.operations / one_matmul, 3)
    return row


def _check(problem: Problem, output: Path | None) -> None:
    rows: list[dict[str, object]] = []
    for name, loss in LOSSES.items():
        real = real_peak_mib(loss, problem)
        rows.append({"name": name, "counted": round(count(loss, problem).peak / MIB), "real": real and round(real)})
    save(output, "checked", rows, columns={"name": str(problem), "counted": "counted MiB", "real": "real MiB"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, metavar="SIZE", help="rows, classes and width")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--check", action="store_true", help="measure the same steps in float32 on this CPU")
    parser.add_argument("--output", type=Path, help="keep the tables in this JSON file")
    options = parser.parse_args()
    if len(options.sizes) not in (0, 3):
        parser.error("give rows, classes and width, or no size")
    if options.check:
        return _check(Problem(*options.sizes or (2048, 65536, 128), torch.float32), options.output)

    problems = [Problem(*options.sizes, getattr(torch, options.dtype))] if options.sizes else PROBLEMS
    rows = [_row(str(problem), problem, LOSSES) for problem in problems]
    if not options.sizes:
        many = Problem(50 * 16, 32768, 256)
        rows.append(_row(f"{many}, as 50 losses", many, {name: in_parts(loss, 50) for name, loss in LOSSES.items()}))
    sizes = {"name": "rows x classes x width"}
    peaks = sizes | {name: name for name in LOSSES}
    work = sizes | {f"{name}, matmuls": f"matmuls: {name}" for name in ("fused", "recompute", "sampled")}
    work |= {f"{name}, moved": f"MiB moved: {name}" for name in ("fused", "unfused", "plain torch")}
    for key, columns in (("peak MiB", peaks), ("work", work)):
        shown = [{column: row[column] for column in columns} for row in rows]
        save(options.output, key, shown, columns=columns, hardware="no device: counted, not measured")


if __name__ == "__main__":
    main()
