"""The forward and the backward pass on real tensors, and the autograd function that joins them.

Logits are one block of scores, which the call's objective measures and later differentiates. A `Projection` has its
blocks made by `projection/passes.py`, which also carries their gradient back to the hidden states and the weight.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xentw._compat.torch import (
    in_memory,
    is_batched,
    is_recorded,
    is_traced,
    needs_plain_torch,
    version_counter,
    version_of,
)
from xentw.engine import reference
from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives import objective_class
from xentw.engine.objectives.objective import Block, Objective, Statistics, row_formula
from xentw.engine.projection import passes as projection
from xentw.engine.values import check_values
from xentw.kernels.interface import GradOutput

# Only a double backward reads these tensors of a call again. So a caller may reuse them before a plain backward.
_REUSABLE = ("target", "position_weight", "divisor", "weight", "smoothing_prior")
_READ_AGAIN = ("chosen", "top_classes", "top_log_probs", "top_log_rest", "kept")


def run(call: Call, sides: list[Side]) -> tuple[Tensor, Statistics]:
    """The call's result, which has a gradient, and the statistics of its positions."""
    tensors: list[Tensor | None] = []
    for side in sides:
        tensors += [side.rows, side.weight, side.bias]
    return _Loss.apply(call, sides, *tensors)


class _Loss(torch.autograd.Function):
    """Every tensor goes through `save_for_backward`, so that `backward`, checkpoints and offloading free it."""

    @staticmethod
    def forward(ctx: Any, call: Call, sides: list[Side], *tensors: Tensor | None) -> tuple[Tensor, Statistics]:
        objective = readable_objective(call)
        result, statistics, reciprocal, carried = forward_pass(objective, sides)
        if call.wants_gradients:
            ctx.dtypes = [side.dtype for side in sides]
            _save(ctx, objective, statistics, reciprocal, tensors, carried)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        objective, statistics, reciprocal, tensors, carried = _load(ctx)
        sides = sides_from(tensors, ctx.dtypes, ctx.needs_input_grad[2:])
        if type(upstream) is not Tensor:  # a subclass that a collective may still be filling
            upstream = upstream.clone()
        has_no_values = is_traced(upstream) and (is_recorded() or type(upstream) is not Tensor)
        if torch.is_grad_enabled() or is_batched(upstream) or needs_plain_torch() or has_no_values:
            if any(version_of(counter) != version for counter, version in ctx.versions):
                raise RuntimeError("a target or a weight that a double backward needs was changed in place")
            return None, None, *reference.gradients(objective.call, sides, upstream)

        # Kept logits and sums are overwritten, so a second backward pass has to make them again.
        is_used_up = ctx.has_run_backward and objective.call.plan != "sample"
        ctx.has_run_backward = True
        gradients = backward_pass(objective, sides, statistics, () if is_used_up else carried, upstream, reciprocal)
        return None, None, *gradients


def forward_pass(
    objective: Objective, sides: list[Side]
) -> tuple[Tensor, Statistics, Tensor | float | None, FlatTensors]:
    """The result, the statistics, the reciprocal of a mean's divisor, and what a plan carries to the backward pass."""
    call = objective.call
    carried: FlatTensors = ()
    if call.is_fused:
        statistics, carried = projection.forward(objective, sides)
    else:
        statistics = objective.measure(whole_block(call, sides))

    reciprocal = None
    if call.reduction == "mean":
        mean = objective.kernels.mean(statistics.losses(), statistics.rows.table, call.divisor)
        result, reciprocal = mean.value, mean.reciprocal
    elif call.reduction == "sum":
        result = statistics.losses().loss.sum()
    else:
        result = objective.position_values(statistics)
    if call.may_read_values and not _is_plainly_sound(objective, result):
        check_values(call, result)
    return result, statistics, reciprocal, carried


def backward_pass(
    objective: Objective,
    sides: list[Side],
    statistics: Statistics,
    carried: FlatTensors,
    upstream: Tensor,
    reciprocal: Tensor | float | None,
) -> FlatTensors:
    """The gradients of each side's rows, weight and bias."""
    call = objective.call
    grad_output = GradOutput(values=in_memory(upstream).contiguous(), factor=reciprocal)
    if call.is_fused:
        return projection.backward(objective, sides, statistics, carried, grad_output)

    gradients: list[Tensor | None] = [None] * (3 * len(sides))
    for number, gradient in enumerate(objective.gradients(whole_block(call, sides), statistics, grad_output)):
        side = sides[number]
        if side.wants_rows:
            gradients[3 * number] = gradient if gradient.shape == side.rows.shape else gradient.reshape(side.rows.shape)
    return gradients


def readable_objective(call: Call) -> Objective:
    """The call's objective, once a kernel can read each of the call's tensors at its address."""
    for name in (*_REUSABLE, *_READ_AGAIN):
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, in_memory(tensor))
    return objective_class(call)(call, row_formula(call))


def whole_block(call: Call, sides: list[Side], *, is_real: bool = True) -> Block:
    """Logits in a layout that the call's objective takes: views, wherever that can be."""
    scores = []
    for side in sides:
        rows = side.rows
        if rows.dim() != 2 or rows.stride(1) != 1:
            rows = _laid_out(call, rows, is_paired=len(sides) > 1)
        scores.append(in_memory(rows) if is_real else rows)
    return Block(*scores)


def sides_from(tensors: FlatTensors, dtypes: Sequence[torch.dtype], wanted: Sequence[bool]) -> list[Side]:
    """The sides, from the flat lists that autograd and operators have."""
    sides = []
    for number, dtype in enumerate(dtypes):
        own = slice(3 * number, 3 * number + 3)
        rows, weight, bias = tensors[own]
        assert rows is not None
        sides.append(Side(rows, weight, bias, dtype, *wanted[own]))
    return sides


def _laid_out(call: Call, scores: Tensor, *, is_paired: bool) -> Tensor:
    kind = objective_class(call)
    takes_groups = kind.most_axes == 3 and not call.entropy
    keeps_groups = takes_groups and scores.dim() == 3 and (is_paired or not scores.is_contiguous())
    if scores.dim() != 2 and not keeps_groups:
        scores = scores.reshape(call.target.shape[0], scores.shape[-1])
    if scores.stride(-1) != 1 and (call.entropy or not kind.takes_planes):
        return scores.clone(memory_format=torch.contiguous_format)
    return scores


def _save(
    ctx: Any,
    objective: Objective,
    statistics: Statistics,
    reciprocal: Tensor | float | None,
    tensors: FlatTensors,
    carried: FlatTensors,
) -> None:
    """Hand every tensor to autograd, and leave only plain values on `ctx`. Autograd does not watch a `.data`."""
    call, formula = objective.call, objective.formula
    ctx.settings = vars(call) | {"uniforms": None}
    ctx.versions = []
    of_call = {}
    for name in (*_REUSABLE, *_READ_AGAIN):
        tensor = ctx.settings.pop(name)
        if tensor is not None and name in _REUSABLE and not tensor.is_inference():
            ctx.versions.append((version_counter(tensor), version_of(tensor)))
            tensor = tensor.data
        of_call[name] = tensor

    buffers = statistics.buffers()
    buffers["rows"] = buffers["rows"].data  # The caller gets views of it, and may change them.
    buffers.pop("prediction", None)
    if formula.prior is not None:
        buffers["prior"] = formula.prior.clone()
    if isinstance(reciprocal, Tensor):
        buffers["reciprocal"], reciprocal = reciprocal, None
    formula.class_weight = formula.prior = None

    saved = [*tensors, *of_call.values(), *buffers.values(), *carried]
    ctx.save_for_backward(*[t.clone() if t is not None and t.is_inference() else t for t in saved])
    ctx.kind, ctx.formula, ctx.reciprocal, ctx.buffer_names = type(objective), formula, reciprocal, list(buffers)
    ctx.has_run_backward = False


def _load(ctx: Any) -> tuple[Objective, Statistics, Tensor | float | None, FlatTensors, FlatTensors]:
    """What `_save` was given."""
    saved = iter(ctx.saved_tensors)
    tensors = list(itertools.islice(saved, 3 * len(ctx.dtypes)))
    call = Call(**ctx.settings, **dict(zip((*_REUSABLE, *_READ_AGAIN), saved, strict=False)))
    buffers = dict(zip(ctx.buffer_names, saved, strict=False))
    # Through `.data`, or autograd would take their overwriting for a fault, and refuse a second backward pass.
    carried = [None if tensor is None else tensor.data for tensor in saved]
    formula = replace(ctx.formula, prior=buffers.pop("prior")) if "prior" in buffers else ctx.formula
    reciprocal = buffers.pop("reciprocal", ctx.reciprocal)
    return ctx.kind(call, formula), Statistics.from_buffers(buffers), reciprocal, tensors, carried


def _is_plainly_sound(objective: Objective, result: Tensor) -> bool:
    """A quick look by the CPU's kernels, which spares the common call all of `check_values`."""
    call = objective.call
    if call.backend != "cpu" or call.smoothing_prior is not None:
        return False
    if call.weight is not None and call.weight.dtype == torch.float64:
        return False
    from xentw.kernels import cpu

    return cpu.are_sound(result, objective.formula.class_weight, call.position_weight)
