"""Time forward plus backward beside the peers, in one run. Needs no install: torch, and Numba or Triton.

    python scripts/benchmark.py [loss] [fused] [rows] [spatial] [--device cuda] [--shape 4096x32768]

Every case has smoothing 0.1 and 10% padding. Every peer that takes class weights gets them; stock fairseq has none.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from measuring import Step, extra_peak_mib, median_seconds

import xentw
from xentw.kernels.memory import allocate

PAD, SMOOTHING = 1, 0.1
SHAPES = {
    "cpu": {
        "loss": ["256x1000", "512x4000", "1024x8192", "4096x32768"],
        "fused": ["4096x32768x512"],
        "rows": ["4096x32768x512"],
        "spatial": ["8x19x256x512"],
    },
    "cuda": {
        "loss": ["4096x8192", "8192x32768", "8192x131072"],
        "fused": ["8192x32768x512", "8192x32768x1024", "8192x131072x1024"],
        "rows": ["8192x32768x512"],
        "spatial": ["8x19x256x512"],
    },
}
Loss = Callable[..., Tensor]
Case = tuple[dict[str, Step], int]  # the steps, with the baseline first, and the bytes that an ideal kernel moves


def plain_formula(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """fairseq's convention in plain torch, with the same passes over the logits as its criterion."""
    lp = F.log_softmax(logits, -1, dtype=torch.float32)
    each = SMOOTHING / (lp.shape[-1] - 1)
    losses = -(1 - SMOOTHING - each) * lp.gather(-1, target[:, None]).squeeze(-1) - each * lp.sum(-1)
    return (losses if weight is None else losses * weight[target]).masked_fill(target == PAD, 0).sum()


def stock_loss() -> tuple[str, Loss]:
    if importlib.util.find_spec("fairseq") is None:
        return "stock fairseq's formula", plain_formula
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
    from fairseq.utils import log_softmax

    return "stock fairseq", lambda x, y: label_smoothed_nll_loss(log_softmax(x, -1), y, SMOOTHING, PAD)[0]


def compiled(function: Loss) -> Loss:
    torch.compiler.reset()  # one static compilation for each shape: the peer at its best
    return torch.compile(function, dynamic=False)


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def labels(shape: tuple[int, ...], classes: int, device: torch.device) -> tuple[Tensor, dict]:
    target = torch.randint(PAD + 1, classes, shape, device=device)
    target[torch.rand(shape, device=device) < 0.1] = PAD
    weight = torch.rand(classes, device=device) + 0.5
    return target, {"weight": weight, "ignore_index": PAD, "label_smoothing": SMOOTHING, "reduction": "sum"}


def with_backward(losses: dict[str, Callable[[], Tensor]], *leaves: Tensor) -> dict[str, Step]:
    return {name: lambda loss=loss: torch.autograd.grad(loss(), leaves) for name, loss in losses.items()}


def copies(x: Tensor) -> dict[str, Step]:
    """A fresh gradient cannot cost less than a copy. On a CPU, what a copy costs depends on the size of its pages."""
    steps: dict[str, Step] = {"copy (clone)": x.detach().clone}
    if x.device.type == "cpu":
        steps["copy to huge pages"] = lambda: allocate(x.shape, x.dtype, x.device).copy_(x.detach())
    return steps


def loss_case(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Case:
    x = torch.randn(shape, dtype=dtype, device=device).requires_grad_()
    y, options = labels(shape[:1], shape[1], device)
    (stock_name, stock), fast = stock_loss(), compiled(plain_formula)
    losses = {
        stock_name: lambda: stock(x, y),
        "F.cross_entropy": lambda: F.cross_entropy(x.float(), y, **options),
        "torch.compile": lambda: fast(x, y, options["weight"]),
        "xentw": lambda: xentw.cross_entropy(x, y, **options),
    }
    steps = with_backward(losses, x)
    if has_liger(device):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger, scratch = LigerCrossEntropyLoss(**options), x.detach().clone().requires_grad_()  # it overwrites them
        steps |= with_backward({"Liger": lambda: liger(scratch, y)}, scratch)
    return steps | copies(x), (2 * int((y != PAD).sum()) + len(y)) * shape[1] * dtype.itemsize


def projection(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, classes, width = shape
    hidden = torch.randn(rows, width, dtype=dtype, device=device)
    weight = torch.randn(classes, width, dtype=dtype, device=device) * width**-0.5
    return hidden.requires_grad_(), weight.requires_grad_()


def fused_case(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Case:
    rows, classes, _ = shape
    h, w = projection(shape, dtype, device)
    y, options = labels((rows,), classes, device)
    stock_name, stock = stock_loss()
    fast = compiled(lambda h, w, y, weight: plain_formula(F.linear(h, w), y, weight))
    losses = {
        stock_name: lambda: stock(F.linear(h, w), y),
        "torch.compile": lambda: fast(h, w, y, options["weight"]),
        "unfused xentw": lambda: xentw.cross_entropy(F.linear(h, w), y, **options),
        "xentw": lambda: xentw.linear_cross_entropy(h, w, y, **options),
    }
    if has_liger(device):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(options["weight"], PAD, label_smoothing=SMOOTHING, reduction="sum")
        losses["Liger"] = lambda: liger(w, h, y)
    kept, matrix = h.detach()[y != PAD], w.detach()
    logits, of_kept, of_matrix = kept.new_empty(len(kept), classes), torch.empty_like(kept), torch.empty_like(matrix)

    def matmuls() -> None:
        torch.mm(kept, matrix.T, out=logits)
        torch.mm(logits, matrix, out=of_kept)
        torch.mm(logits.T, kept, out=of_matrix)

    return with_backward(losses, h, w) | {"three bare matmuls": matmuls}, 0


def rows_case(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Case:
    """Ten small calls beside one large call: they take equally long if the fused loss's time is linear in the rows."""

    def step(rows: int, calls: int) -> Step:
        h, w = projection((rows, *shape[1:]), dtype, device)
        y, options = labels((rows,), shape[1], device)

        def run() -> None:
            for _ in range(calls):
                torch.autograd.grad(xentw.linear_cross_entropy(h, w, y, **options), (h, w))

        return run

    return {"ten calls": step(shape[0], 10), "ten times the rows": step(10 * shape[0], 1)}, 0


def spatial_case(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Case:
    x = torch.randn(shape, dtype=dtype, device=device).requires_grad_()
    y, options = labels((shape[0], *shape[2:]), shape[1], device)
    options["reduction"] = "mean"
    losses = {
        "F.cross_entropy": lambda: F.cross_entropy(x.float(), y, **options),
        "xentw": lambda: xentw.cross_entropy(x, y, dim=1, convention="torch", **options),
    }
    return with_backward(losses, x) | copies(x), 3 * x.nbytes


def report(case: Case, device: torch.device, rounds: int, only: list[str] | None) -> None:
    steps, ideal_bytes = case
    steps = {name: step for name, step in steps.items() if not only or name.startswith(tuple(only))}
    seconds = median_seconds(steps, device, rounds)
    baseline = next(iter(seconds.values()))
    print(f"  {'':26}{'ms':>10}{'speed-up':>10}{'GB/s':>9}{'extra MiB':>11}")
    for name, step in steps.items():
        moved = 2 * step().nbytes if name.startswith("copy") else ideal_bytes  # type: ignore[attr-defined]
        bandwidth = f"{moved / seconds[name] / 1e9:.1f}" if moved else "-"
        timing = f"{seconds[name] * 1e3:10.3f}{baseline / seconds[name]:9.2f}x"
        print(f"  {name:26}{timing}{bandwidth:>9}{extra_peak_mib(step, device):11.0f}", flush=True)


def main() -> None:
    cases = {"loss": loss_case, "fused": fused_case, "rows": rows_case, "spatial": spatial_case}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all but the slow rows")
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="float32; bfloat16 on CUDA")
    parser.add_argument("--shape", action="append", help="such as 4096x32768, in place of the usual shapes")
    parser.add_argument("--only", action="append", help="time only the rows whose name starts with this")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()}")
    device = torch.device(arguments.device)
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}, {dtype}")
    for name in arguments.cases or ("loss", "fused", "spatial"):
        for shape in arguments.shape or SHAPES[device.type][name]:
            print(f"\n{name} {shape}")
            torch.manual_seed(0)
            case = cases[name](tuple(map(int, shape.split("x"))), dtype, device)
            report(case, device, arguments.rounds, arguments.only)


if __name__ == "__main__":
    main()
