"""The forward and the backward pass on real tensors, and the autograd function that joins them.

Logits are one block of scores, which the call's objective measures and later differentiates. A `Projection` has its
blocks made by `projection/passes.py`, which also carries their gradient back to the hidden states and the weight.
Under the plan "accumulate" it does so at once, in the forward pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xentw._compat.torch import hides_values, in_memory, version_of
from xentw.engine import reference
from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives import objective_class
from xentw.engine.objectives.objective import Block, Objective, Statistics, row_formula
from xentw.engine.projection import passes
from xentw.engine.values import check_values
from xentw.kernels.interface import GradOutput

# A plain backward pass does not read these tensors of a call, so by then the caller may have reused them.
_REUSABLE = ("target", "position_weight", "divisor", "weight", "smoothing_prior")
_CALL_TENSORS = (*_REUSABLE, "chosen", "top_classes", "top_log_probs", "top_log_rest", "kept", "uniforms")
_NO_TENSORS = dict.fromkeys(_CALL_TENSORS)


class KernelLoss(torch.autograd.Function):
    """Takes a call, its sides, and their `tensors` once more for autograd. Gives the result and the statistics."""

    @staticmethod
    def forward(ctx: Any, call: Call, sides: list[Side], *tensors: Tensor | None) -> tuple[Tensor, Statistics]:
        objective = make_objective(call)
        result, statistics, reciprocal, carried = forward_pass(objective, sides)
        if call.wants_gradients:
            _save(ctx, objective, sides, statistics, reciprocal, carried)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        objective, sides, statistics, reciprocal, carried = _load(ctx)
        if type(upstream) is not Tensor:  # a subclass that a collective may still be filling
            upstream = upstream.clone()
        if torch.is_grad_enabled() or hides_values(upstream):
            _check_unchanged(objective.call)
            return None, None, *reference.gradients(objective.call, sides, upstream)

        if ctx.has_run_backward and objective.call.plan != "sample":  # The first one overwrote the logits or the sums.
            carried = []
        ctx.has_run_backward = True
        # Compiled autograd would follow the pass into the kernels, which read raw memory.
        run = torch.compiler.disable(backward_pass) if torch.compiler.is_compiling() else backward_pass
        return None, None, *run(objective, sides, statistics, carried, upstream, reciprocal)


def forward_pass(
    objective: Objective, sides: list[Side]
) -> tuple[Tensor, Statistics, Tensor | float | None, FlatTensors]:
    """The result, the statistics, the reciprocal of a mean's divisor, and what a plan carries to the backward pass."""
    call = objective.call
    carried: FlatTensors = ()
    if call.is_fused:
        statistics, carried = passes.forward(objective, sides)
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
        return passes.backward(objective, sides, statistics, carried, grad_output)

    gradients: list[Tensor | None] = [None] * (3 * len(sides))
    for number, gradient in enumerate(objective.gradients(whole_block(call, sides), statistics, grad_output)):
        side = sides[number]
        if side.wants_rows:
            gradients[3 * number] = gradient if gradient.shape == side.rows.shape else gradient.reshape(side.rows.shape)
    return gradients


def make_objective(call: Call) -> Objective:
    """The call's objective, once a kernel can read each of the call's tensors at its address."""
    for name in _CALL_TENSORS:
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
    return Block(scores[0], scores[1] if len(scores) > 1 else None)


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
    sides: list[Side],
    statistics: Statistics,
    reciprocal: Tensor | float | None,
    carried: FlatTensors,
) -> None:
    """Hand every tensor to autograd, so that `backward`, checkpoints and offloading free it. `ctx` keeps the rest.

    What may be changed in place meanwhile is saved as its `.data`, which escapes autograd's check for that.
    """
    call, formula = objective.call, objective.formula
    named = statistics.buffers()
    named["rows"] = named["rows"].data  # The caller gets views of it.
    named.pop("prediction", None)
    if formula.prior is not None:  # It may be the caller's `weight`.
        named["prior"] = formula.prior.clone()
    if isinstance(reciprocal, Tensor):
        named["reciprocal"], reciprocal = reciprocal, None
    settings = vars(call) | _NO_TENSORS
    for name in _CALL_TENSORS:
        tensor = getattr(call, name)
        if tensor is not None and name in _REUSABLE:
            named[name] = tensor.data
            vars(named[name])["origin"] = (tensor, version_of(tensor))  # for `_check_unchanged`
        elif tensor is not None:
            named[name] = tensor

    saved, ctx.dtypes = [*named.values(), *carried], []
    for side in sides:
        saved += [side.rows, side.weight, side.bias]
        ctx.dtypes.append(side.dtype)
    for place, tensor in enumerate(saved):
        if tensor is not None and tensor.is_inference():  # which autograd would refuse
            saved[place] = tensor.clone()
    ctx.save_for_backward(*saved)
    formula.class_weight = formula.prior = None
    ctx.names, ctx.settings, ctx.kind, ctx.formula = list(named), settings, type(objective), formula
    ctx.reciprocal, ctx.has_run_backward = reciprocal, False


def _load(ctx: Any) -> tuple[Objective, list[Side], Statistics, Tensor | float | None, FlatTensors]:
    """What `_save` was given."""
    saved, of_sides = ctx.saved_tensors, 3 * len(ctx.dtypes)
    named = dict(zip(ctx.names, saved, strict=False))
    call = Call(target=named["target"])
    vars(call).update(ctx.settings)
    for name in named.keys() & _NO_TENSORS.keys():
        setattr(call, name, named[name])
    formula = replace(ctx.formula, prior=named["prior"]) if "prior" in named else ctx.formula
    sides = sides_from(saved[-of_sides:], ctx.dtypes, ctx.needs_input_grad[2:])
    carried = []
    for tensor in saved[len(named) : -of_sides]:  # The backward pass overwrites them.
        carried.append(None if tensor is None else tensor.data)
    return (
        ctx.kind(call, formula),
        sides,
        Statistics.from_buffers(named),
        named.get("reciprocal", ctx.reciprocal),
        carried,
    )


def _check_unchanged(call: Call) -> None:
    """A double backward starts from the target and the weights again. A copy, as offloading makes, has no origin."""
    for name in _REUSABLE:
        tensor, version = getattr(getattr(call, name), "origin", (None, 0))
        if version_of(tensor) != version:
            raise RuntimeError("a target or a weight that a double backward needs was changed in place")


def _is_plainly_sound(objective: Objective, result: Tensor) -> bool:
    """A quick look by the CPU's kernels, which spares most calls `check_values`. A bad target makes the loss NaN."""
    call = objective.call
    if call.backend != "cpu" or call.smoothing_prior is not None:
        return False
    if call.weight is not None and call.weight.dtype == torch.float64:
        return False
    from xentw.kernels import cpu

    return cpu.are_sound(result, objective.formula.class_weight, call.position_weight)
