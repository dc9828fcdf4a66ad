"""What library.py times: for each case, forward plus backward of xentw and of its peers, the baseline first."""

import functools
import importlib.util
import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from measuring import Step
from torch import Tensor

import xentw

PAD, SMOOTHING, ALPHA = 1, 0.1, 0.5
COMPILE = "`torch.compile`"
Loss = Callable[..., Tensor]
Shape = tuple[int, ...]


def weighted_sum(losses: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    return (losses if weight is None else losses * weight[target]).masked_fill(target == PAD, 0).sum()


def smoothed(lp: Tensor, target: Tensor) -> Tensor:
    """fairseq's convention in plain torch, with the same passes over the log-probabilities as its criterion."""
    each = SMOOTHING / (lp.shape[-1] - 1)
    return -(1 - SMOOTHING - each) * lp.gather(-1, target[:, None]).squeeze(-1) - each * lp.sum(-1)


def log_softmax(logits: Tensor) -> Tensor:
    return F.log_softmax(logits, -1, dtype=torch.float32)


def plain_loss(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return weighted_sum(smoothed(log_softmax(logits), target), target, weight)


def stock_loss() -> tuple[str, Loss]:
    if importlib.util.find_spec("fairseq") is None:
        return "stock fairseq's formula", plain_loss
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
    from fairseq.utils import log_softmax

    logging.getLogger().setLevel(logging.WARNING)  # fairseq leaves it at DEBUG
    return "stock fairseq", lambda x, y: label_smoothed_nll_loss(log_softmax(x, -1), y, SMOOTHING, PAD)[0]


def compiled(function: Loss) -> Loss:
    """One static compilation for each shape: the peer at its best. A run that leaves this peer out compiles nothing."""

    @functools.cache
    def build() -> Loss:
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)

    return lambda *arguments: build()(*arguments)


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def labels(shape: Shape, classes: int, device: torch.device, reduction: str = "sum") -> tuple[Tensor, dict]:
    target = torch.randint(PAD + 1, classes, shape, device=device)
    target[torch.rand(shape, device=device) < 0.1] = PAD
    weight = torch.rand(classes, device=device) + 0.5
    return target, {"weight": weight, "ignore_index": PAD, "label_smoothing": SMOOTHING, "reduction": reduction}


def with_backward(losses: dict[str, Callable[[], Tensor]], *leaves: Tensor) -> dict[str, Step]:
    return {name: lambda loss=loss: torch.autograd.grad(loss(), leaves) for name, loss in losses.items()}


def projection(shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, classes, width = shape
    hidden = torch.randn(rows, width, dtype=dtype, device=device)
    weight = torch.randn(classes, width, dtype=dtype, device=device) * width**-0.5
    return hidden.requires_grad_(), weight.requires_grad_()


def bare_matmuls(hidden: Tensor, weight: Tensor, target: Tensor, forward: int, backward: int) -> dict[str, Step]:
    """So many projections' matmuls, on the rows that are not padding, into memory that has been touched already."""
    kept, matrix = hidden.detach()[target != PAD], weight.detach()
    logits, of_kept, of_matrix = (
        kept.new_zeros(len(kept), len(matrix)),
        torch.zeros_like(kept),
        torch.zeros_like(matrix),
    )

    def matmuls() -> None:
        for _ in range(forward):
            torch.mm(kept, matrix.T, out=logits)
        for _ in range(backward):
            torch.mm(logits, matrix, out=of_kept)
            torch.mm(logits.T, kept, out=of_matrix)

    return {f"limit: {forward + 2 * backward} bare matmuls": matmuls}


def loss(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    x = torch.randn(shape, dtype=dtype, device=device).requires_grad_()
    y, options = labels(shape[:1], shape[1], device)
    (stock_name, stock), fast = stock_loss(), compiled(plain_loss)
    losses = {
        stock_name: lambda: stock(x, y),
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), y, **options),
        COMPILE: lambda: fast(x, y, options["weight"]),
        "xentw": lambda: xentw.cross_entropy(x, y, **options),
    }
    steps = with_backward(losses, x)
    if has_liger(device):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger, scratch = LigerCrossEntropyLoss(**options), x.detach().clone().requires_grad_()  # it overwrites them
        steps |= with_backward({"Liger": lambda: liger(scratch, y)}, scratch)
    return steps | {"limit: one copy": x.detach().clone}


def sizes(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    x = torch.randn(shape, dtype=dtype, device=device).requires_grad_()
    y, options = labels(shape[:1], shape[1], device, "mean")
    module = xentw.CrossEntropyLoss(convention="torch", **options)
    losses = {
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), y, **options),
        "xentw": lambda: xentw.cross_entropy(x, y, convention="torch", **options),
        "xentw's module": lambda: module(x, y),
    }
    return with_backward(losses, x)


def images(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    x = torch.randn(shape, dtype=dtype, device=device).requires_grad_()
    y, options = labels((shape[0], *shape[2:]), shape[1], device, "mean")
    losses = {
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), y, **options),
        "xentw": lambda: xentw.cross_entropy(x, y, dim=1, convention="torch", **options),
    }
    return with_backward(losses, x) | {"limit: one copy": x.detach().clone}


def fused(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    h, w = projection(shape, dtype, device)
    y, options = labels(shape[:1], shape[1], device)
    stock_name, stock = stock_loss()
    fast = compiled(lambda h, w, y, weight: plain_loss(F.linear(h, w), y, weight))
    losses = {
        stock_name: lambda: stock(F.linear(h, w), y),
        COMPILE: lambda: fast(h, w, y, options["weight"]),
        "xentw, not fused": lambda: xentw.cross_entropy(F.linear(h, w), y, **options),
        "xentw": lambda: xentw.linear_cross_entropy(h, w, y, **options),
    }
    if has_liger(device):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(options["weight"], PAD, label_smoothing=SMOOTHING, reduction="sum")
        losses["Liger"] = lambda: liger(w, h, y)
    return with_backward(losses, h, w) | bare_matmuls(h, w, y, forward=1, backward=1)


def distillation(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    student = projection(shape, dtype, device)
    teacher = [tensor.detach() for tensor in projection(shape, dtype, device)]
    y, options = labels(shape[:1], shape[1], device)

    def plain() -> Tensor:
        ls, lt = log_softmax(F.linear(*student)), log_softmax(F.linear(*teacher))
        divergence = (lt.exp() * (lt - ls)).sum(-1)
        return weighted_sum((1 - ALPHA) * smoothed(ls, y) + ALPHA * divergence, y, options["weight"])

    def ours() -> Tensor:
        sides = xentw.Projection(*student), xentw.Projection(*teacher)
        return xentw.distillation_loss(*sides, y, alpha=ALPHA, convention="fairseq", **options)

    losses = {"plain torch": plain, COMPILE: compiled(plain), "xentw": ours}
    return with_backward(losses, *student) | bare_matmuls(*student, y, forward=2, backward=1)


def rdrop(shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Step]:
    """Two passes of one model, which share the output matrix."""
    first, w = projection(shape, dtype, device)
    second = (first.detach() + 0.3 * torch.randn_like(first)).requires_grad_()
    y, options = labels(shape[:1], shape[1], device)

    def plain() -> Tensor:
        lp, lq = log_softmax(F.linear(first, w)), log_softmax(F.linear(second, w))
        divergence = ((lp.exp() - lq.exp()) * (lp - lq)).sum(-1) / 2
        return weighted_sum(smoothed(lp, y) + smoothed(lq, y) + ALPHA * divergence, y, options["weight"])

    def ours() -> Tensor:
        sides = xentw.Projection(first, w), xentw.Projection(second, w)
        return xentw.rdrop_loss(*sides, y, alpha=ALPHA, convention="fairseq", **options)

    losses = {"plain torch": plain, COMPILE: compiled(plain), "xentw": ours}
    return with_backward(losses, first, second, w) | bare_matmuls(first, w, y, forward=2, backward=2)
