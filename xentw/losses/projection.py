"""The loss of an output projection whose logits are never all in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.kernels import choose_backend
from xentw.kernels.interface import arithmetic_dtype
from xentw.losses.chunks import Projection, empty_results, run_chunks
from xentw.losses.formula import Formula, weigh
from xentw.losses.options import LossOptions, check_tensor
from xentw.losses.positions import Outcome, check_same_device, is_soft, prepare_positions, reduce_positions, reduce_sum
from xentw.losses.scores import evaluate_scores, refuse_double_backward


def evaluate_projection(
    projection: Projection, target: Tensor, options: LossOptions, find_best: bool = False
) -> Outcome:
    """`projection.hidden` may have any leading axes. The outcome's `nll` has no gradient."""
    hidden, linear_weight, bias = projection
    dtype = _logits_dtype(projection)
    classes, width = linear_weight.shape
    soft = is_soft(target, (*hidden.shape[:-1], classes), hidden.dim() - 1)
    check_same_device(hidden=hidden, linear_weight=linear_weight, linear_bias=bias, target=target)
    if soft:  # the target is as large as the logits, so there is little to save
        return evaluate_scores(F.linear(hidden, linear_weight, bias), target, -1, options)

    backend = choose_backend(options.backend, hidden.device, dtype)
    index, formula, position_weight, weight = prepare_positions(target, classes, arithmetic_dtype(dtype), options)
    weight = weight.view(target.shape)
    # A sum's upstream gradient is one number, so the gradients can be made along with the loss and scaled afterwards.
    summed = options.reduction != "none" and (position_weight is None or not position_weight.requires_grad)
    shares = None if not summed else torch.ones_like(formula.a) if position_weight is None else position_weight
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in projection]
    loss, nll, best = _ProjectedLoss.apply(
        hidden.reshape(index.shape[0], width),
        linear_weight,
        bias,
        index,
        formula,
        shares,
        wanted,
        find_best,
        dtype,
        backend,
    )
    loss = reduce_sum(loss, weight, options) if summed else reduce_positions(loss, position_weight, weight, options)
    return Outcome(loss, nll.view(target.shape), weight, best.view(target.shape) if find_best else None)


class _ProjectedLoss(torch.autograd.Function):
    """With `shares`, the sum of `shares * loss`, in three matmuls. Without, each position's loss, in four."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        index: Tensor,
        formula: Formula,
        shares: Tensor | None,
        wanted: list[bool],
        find_best: bool,
        dtype: torch.dtype,
        backend: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Without shares no gradient is made yet, and `upstream` only sets the results' dtype.
        upstream, now = (formula.a, [False] * 3) if shares is None else (shares, wanted)
        projection = Projection(hidden, weight, bias)
        losses, nll, best, *gradients = _run(projection, index, formula, upstream, now, find_best, dtype, backend)
        ctx.save_for_backward(hidden, weight, bias, index, shares)
        ctx.gradients = None if shares is None else gradients
        ctx.formula, ctx.wanted, ctx.dtype, ctx.backend = formula, wanted, dtype, backend
        ctx.mark_non_differentiable(nll, best)
        return losses if shares is None else weigh(shares, losses).sum(), nll, best

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("use cross_entropy on the logits, with backend='reference'")
        hidden, weight, bias, index, shares = ctx.saved_tensors
        projection, of_loss, gradients = Projection(hidden, weight, bias), upstream[0], ctx.gradients
        if gradients is None:
            per_position = of_loss if shares is None else shares
            again = _run(projection, index, ctx.formula, per_position, ctx.wanted, False, ctx.dtype, ctx.backend)
            gradients = again[3:]
        if shares is not None and torch.compiler.is_compiling():
            gradients = [gradient * of_loss for gradient in gradients]
        elif shares is not None:
            # Handing the buffers over saves a copy the size of the weight. A second backward makes them anew.
            ctx.gradients = None
            if of_loss.device.type != "cpu" or of_loss != 1:
                gradients = [gradient.mul_(of_loss) for gradient in gradients]
        results = [
            gradient.to(tensor.dtype) if want and tensor is not None else None
            for gradient, tensor, want in zip(gradients, projection, ctx.wanted, strict=True)
        ]
        return (*results, *[None] * 7)


def _run(projection: Projection, index: Tensor, formula: Formula, *others: Any) -> list[Tensor]:
    if torch.compiler.is_compiling():  # the number of chunks depends on the data, so the compiler gets one operator
        return torch.ops.xentw.run_chunks.default(*projection, index, *formula, *others)
    with torch.autocast(index.device.type, enabled=False):
        return run_chunks(projection, index, formula, *others)


torch.library.define(
    "xentw::run_chunks",
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor index, Tensor a, Tensor b, Tensor? mass, float scale, "
    "bool normalize, float focal_gamma, float z_loss, Tensor upstream, bool[] wanted, bool find_best, "
    "ScalarType dtype, str backend) -> Tensor[]",
)


def _regroup(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    end = 4 + len(Formula._fields)
    return (Projection(*arguments[:3]), arguments[3], Formula(*arguments[4:end]), *arguments[end:])


@torch.library.impl("xentw::run_chunks", "default")
def _run_chunks(*arguments: Any) -> list[Tensor]:
    with torch.autocast(arguments[0].device.type, enabled=False):
        return run_chunks(*_regroup(arguments))


@torch.library.register_fake("xentw::run_chunks")
def _run_chunks_shapes(*arguments: Any) -> list[Tensor]:
    projection, index, _, upstream, wanted, find_best, _, _ = _regroup(arguments)
    return empty_results(projection, index, upstream, wanted, find_best)


def _logits_dtype(projection: Projection) -> torch.dtype:
    """The dtype that `F.linear` would give. Raise if the three tensors do not make a projection."""
    hidden, weight, bias = projection
    tensors = {"hidden": hidden, "linear_weight": weight} | ({} if bias is None else {"linear_bias": bias})
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    if (
        weight.dim() != 2
        or hidden.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"expected hidden (..., width), linear_weight (classes, width), linear_bias (classes,): {found}"
        )
    dtypes = [tensor.dtype for tensor in tensors.values()]
    if torch.is_autocast_enabled(hidden.device.type):
        lower = torch.get_autocast_dtype(hidden.device.type)
        dtypes = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in dtypes]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"expected one floating-point dtype, but {found}")
    return dtypes[0]
