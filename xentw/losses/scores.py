"""The loss of scores that are in memory: logits, log-probabilities or probabilities."""

import math
from typing import Any

import torch
from torch import Tensor

from xentw.kernels import Rows, Statistics, choose_backend, operators, reference
from xentw.kernels.interface import arithmetic_dtype
from xentw.losses.formula import (
    Formula,
    build_formula,
    floored_log,
    gradient_coefficients,
    position_loss,
    position_slopes,
    weigh,
    without_pad,
)
from xentw.losses.options import LossOptions, check_tensor
from xentw.losses.positions import (
    Outcome,
    check_same_device,
    class_weight_vector,
    flat_position_weight,
    is_soft,
    prepare_positions,
    reduce_positions,
)


def evaluate_scores(
    input: Tensor, target: Tensor, dim: int | None, options: LossOptions, find_best: bool = False
) -> Outcome:
    dim = _class_axis(input, target, dim)
    soft = is_soft(target, tuple(input.shape), dim)
    check_same_device(input=input, target=target)
    dtype = arithmetic_dtype(input.dtype)
    if options.input_kind == "probs":
        input = floored_log(input.to(dtype))
    scores = _classes_last(input, dim)
    if soft:
        return _evaluate_soft(scores, target.movedim(dim, -1).to(dtype), options)

    backend = choose_backend(options.backend, scores.device, scores.dtype)
    index, formula, position_weight, weight = prepare_positions(target, scores.shape[2], dtype, options)
    if backend == "reference":
        statistics = reference.statistics(rows_of(scores, index, formula), find_best)
        losses, nll, best = position_loss(formula, statistics), statistics.nll, statistics.best
    else:
        losses, nll, best = _KernelLoss.apply(scores, index, formula, backend, find_best)
    weight = weight.view(target.shape)
    loss = reduce_positions(losses, position_weight, weight, options)
    return Outcome(loss, nll.view(target.shape), weight, best.view(target.shape) if find_best else None)


def rows_of(scores: Tensor, index: Tensor, formula: Formula) -> Rows:
    return Rows(scores, index, formula.mass, formula.scale, formula.normalize)


def refuse_double_backward(advice: str) -> None:
    # `once_differentiable` is not enough: it stays silent when the upstream gradient is a constant.
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"this loss has no double backward (create_graph=True): {advice}")


class _KernelLoss(torch.autograd.Function):
    """Each position's loss, nll and best class, through a compiled backend."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, index: Tensor, formula: Formula, backend: str, find_best: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        statistics = operators.statistics(backend, rows_of(scores, index, formula), find_best)
        slopes = position_slopes(formula, statistics)
        ctx.save_for_backward(scores, index, formula.mass, statistics.maximum, statistics.log_sum, *slopes)
        ctx.backend, ctx.scale, ctx.normalize = backend, formula.scale, formula.normalize
        ctx.mark_non_differentiable(statistics.best)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # making zeros for the unused results shows in a small input's time
        return position_loss(formula, statistics), statistics.nll, statistics.best

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("use backend='reference'")
        scores, index, mass, maximum, log_sum, a, b, z = ctx.saved_tensors
        of_loss, of_nll, _ = upstream
        rows = Rows(scores, index, mass, ctx.scale, ctx.normalize)
        of_loss = torch.zeros_like(a) if of_loss is None else of_loss
        a = of_loss * a if of_nll is None else of_nll.addcmul(of_loss, a)
        coefficients = gradient_coefficients(rows, a, of_loss * b, None if z is None else of_loss * z)
        return operators.gradient(ctx.backend, rows, maximum, log_sum, coefficients), None, None, None, None


def _evaluate_soft(scores: Tensor, target: Tensor, options: LossOptions) -> Outcome:
    """Weigh the loss that each class would have as the target by its share of `target`."""
    if options.backend not in ("auto", "reference"):
        raise ValueError(f"backend {options.backend!r} cannot serve this call: soft targets need the reference")
    shape, classes = tuple(target.shape[:-1]), target.shape[-1]
    shares = without_pad(target.reshape(-1, classes), options.ignore_index)
    ignored = (shares == 0).all(1)
    class_weight = class_weight_vector(options, classes, target.dtype, target.device)
    formula = build_formula(options, class_weight, class_weight)
    lp, maximum, log_sum = reference.log_probabilities(rows_of(scores, ignored * classes, formula))
    smooth = reference.smoothing_term(lp, formula.mass)
    statistics = Statistics(maximum[:, None], log_sum[:, None], -lp, smooth[:, None], best=ignored)
    losses = weigh(shares, position_loss(formula, statistics)).sum(1)
    weight, position_weight = (shares * class_weight).sum(1), None
    if options.position_weight is not None:
        position_weight = flat_position_weight(options, shape, ignored, target.dtype)
        weight = weight * position_weight
    weight = weight.view(shape)
    loss = reduce_positions(losses, position_weight, weight, options)
    return Outcome(loss, weigh(shares, -lp).sum(1).view(shape), weight, None)


def _class_axis(input: Tensor, target: Tensor, dim: int | None) -> int:
    check_tensor("input", input)
    check_tensor("target", target)
    shape = tuple(input.shape)
    if not input.is_floating_point():
        raise TypeError(f"input must be floating-point, not {input.dtype}")
    if not shape:
        raise ValueError(f"input of shape () has no class axis for a target of shape {tuple(target.shape)}")
    if dim is None:
        if len(shape) > 2:
            raise ValueError(f"input of shape {shape} needs dim: -1 for classes last, 1 for N x C x ...")
        return len(shape) - 1
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be in [{-len(shape)}, {len(shape)}) for input of shape {shape}, not {dim}")
    return dim % len(shape)


def _classes_last(input: Tensor, dim: int) -> Tensor:
    """As groups x positions x classes: a view, for contiguous and channels-last input and most slices."""
    before, classes, after = math.prod(input.shape[:dim]), input.shape[dim], math.prod(input.shape[dim + 1 :])
    if after == 1:
        return input.reshape(1, before, classes)
    return input.movedim(dim, -1).reshape(before, after, classes)
