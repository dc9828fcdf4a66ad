"""The forward and the backward pass on real tensors, below autograd."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from xentw.kernels import load_backend
from xentw.kernels.interface import LOSS, Measures, Upstream
from xentw.kernels.lean import is_compiled
from xentw.losses.blocks import differentiate, measure
from xentw.losses.chunks import run_chunks
from xentw.losses.inputs import Inputs, check_values
from xentw.losses.plan import Plan

Gradients = list[Tensor | None]


def forward(
    plan: Plan, inputs: Inputs, predict: bool, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | float | None, Measures, Gradients | None]:
    """The loss, the reciprocal of a mean's divisor, the measures, and any gradients that are made early.

    A sum's upstream gradient is one number, so a projection's gradients are made along with the loss, and scaled later.
    """
    reduction, early, reciprocal = plan.options.reduction, None, None
    if not inputs.fused():
        measures = measure(plan, as_groups(inputs), inputs.target, inputs.position_weight, predict)
    else:
        wanted = [want and reduction != "none" for want in wanted]
        with _no_autocast(inputs.target.device):
            measures, gradients = run_chunks(plan, inputs, wanted, predict, None, None)
        early = gradients if any(wanted) else None
    kernels: Any = load_backend(plan.backend)
    if reduction == "mean":
        loss, reciprocal = kernels.mean(measures, inputs.denominator)
    else:
        loss = measures.whole_table[LOSS].sum() if reduction == "sum" else measures.whole_table[LOSS].clone()
    quick = plan.backend == "cpu" and plan.options.smoothing_prior is None
    if plan.looks and not (quick and kernels.are_sound(loss, plan.rule.class_weight, inputs.position_weight)):
        check_values(plan.options, inputs, inputs.classes(), loss)
    return loss, reciprocal, measures, early


def backward(plan: Plan, inputs: Inputs, measures: Measures, upstream: Upstream, wanted: Sequence[bool]) -> Gradients:
    if not inputs.fused():
        gradients: Gradients = [None] * len(wanted)
        for side, gradient in enumerate(differentiate(plan, as_groups(inputs), measures, upstream, False)):
            if wanted[3 * side]:
                shape = inputs.sides[3 * side].shape
                gradients[3 * side] = gradient if gradient.shape == shape else gradient.reshape(shape)
        return gradients
    summed = plan.options.reduction != "none"  # made as in the forward pass, to give the same bits
    with _no_autocast(inputs.target.device):
        gradients = run_chunks(plan, inputs, wanted, False, measures, None if summed else upstream.each)[1]
    return scaled(gradients, inputs, upstream if summed else Upstream(None, None), True)


def dense(upstream: Tensor) -> Tensor:
    """An upstream gradient with memory that the kernels can read."""
    lazy = type(upstream) is not Tensor or upstream._is_zerotensor() or upstream.is_neg()
    return (upstream.clone() if lazy else upstream).contiguous()


def scaled(gradients: Gradients, inputs: Inputs, upstream: Upstream, in_place: bool) -> Gradients:
    """Apply a scalar upstream gradient, and only then round to each input's dtype."""
    each, reciprocal = upstream
    factor = each if each is None or reciprocal is None else each * reciprocal

    def apply(gradient: Tensor, dtype: torch.dtype) -> Tensor:
        if factor is None or not in_place or is_compiled(gradient):
            return (gradient if factor is None else gradient * factor).to(dtype)
        out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
        return torch.mul(gradient, factor, out=out)

    return [
        None if made is None else apply(made, side.dtype) for made, side in zip(gradients, inputs.sides, strict=True)
    ]


def as_groups(inputs: Inputs) -> list[Tensor]:
    """Each side's scores as [groups x] positions x classes: a view, unless a pair's classes are not side by side."""
    paired, results = len(inputs.sides) > 3, []
    for scores in inputs.sides[::3]:
        if (rank := scores.dim()) != 2 and (rank != 3 or (not paired and scores.is_contiguous())):
            scores = scores.reshape(inputs.target.shape[0], scores.shape[-1])
        unreadable = (paired and scores.stride(-1) != 1) or scores.is_neg()
        results.append(scores.clone(memory_format=torch.contiguous_format) if unreadable else scores)
    return results


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
