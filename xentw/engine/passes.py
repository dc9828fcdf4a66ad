"""The forward and the backward pass on real tensors, below autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xentw._compat.torch import in_memory
from xentw.engine.call import Call, CallGradients, SourceGradients, Sources
from xentw.engine.objectives import objective_class
from xentw.engine.objectives.objective import Block, Objective, gradients_of
from xentw.engine.projection import passes as projection
from xentw.engine.route import Route
from xentw.engine.statistics import Statistics
from xentw.engine.values import check_values
from xentw.kernels.interface import GradOutput


@dataclass(kw_only=True)
class Forward:
    """What a forward pass leaves for the backward one."""

    objective: Objective
    statistics: Statistics
    reciprocal: Tensor | float | None  # of a mean's divisor
    carried: projection.Carried | None  # of a fused call


def forward(call: Call, sources: Sources, route: Route) -> tuple[Tensor, Forward]:
    """The call's result, and the rest."""
    _make_readable(call)
    objective = objective_class(call)(call, route.backend)
    carried = None
    if sources.is_fused():
        ignore_index = call.options.ignore_index
        carried = projection.prepare(
            objective, sources, route, None if ignore_index is None else call.target == ignore_index
        )
        statistics = projection.forward(objective, sources, carried)
    else:
        statistics = objective.measure(_readable(whole_block(call, sources)))

    reciprocal = None
    if call.options.reduction == "mean":
        mean = objective.kernels.mean(statistics.losses(), statistics.rows.table, call.denominator)
        result, reciprocal = mean.value, mean.reciprocal
    elif call.options.reduction == "sum":
        result = statistics.losses().loss.sum()
    else:
        result = objective.position_values(statistics)
    if route.may_read_values and not _is_plainly_sound(objective, route, result):
        check_values(call, result)
    return result, Forward(objective=objective, statistics=statistics, reciprocal=reciprocal, carried=carried)


def backward(done: Forward, sources: Sources, route: Route, upstream: Tensor) -> CallGradients:
    objective, call = done.objective, done.objective.call
    if type(upstream) is not Tensor:  # a subclass that a collective may still be filling
        upstream = upstream.clone()
    grad_output = GradOutput(values=in_memory(upstream).contiguous(), factor=done.reciprocal)
    if done.carried is not None:
        if route.may_read_values and call.options.reduction == "sum" and upstream == 1:
            grad_output = GradOutput()  # which saves a pass over the weight's gradient
        return projection.backward(objective, sources, done.carried, done.statistics, grad_output)

    gradients = gradients_of(objective, _readable(whole_block(call, sources)), done.statistics, grad_output)
    first = _as_gradient_of(sources.first, gradients.first) if call.wanted.rows else SourceGradients()
    second = _as_gradient_of(sources.second, gradients.second) if call.second_wanted.rows else None
    return CallGradients(first, second)


def whole_block(call: Call, sources: Sources) -> Block:
    """Scores that are all in memory, in a layout that the call's objective takes: views, wherever that can be."""
    first, second = sources.first, sources.second
    assert isinstance(first, Tensor)
    if first.dim() == 2 and second is None and first.stride(1) == 1:
        return Block(first=first)
    objective = objective_class(call)
    most_axes = 2 if call.entropy else objective.most_axes
    takes_planes = objective.takes_planes and not call.entropy

    def laid_out(scores: Tensor) -> Tensor:
        keeps_groups = scores.dim() == 3 and most_axes == 3 and (second is not None or not scores.is_contiguous())
        if scores.dim() != 2 and not keeps_groups:
            scores = scores.reshape(call.target.shape[0], scores.shape[-1])
        if scores.stride(-1) != 1 and not takes_planes:
            return scores.clone(memory_format=torch.contiguous_format)
        return scores

    assert second is None or isinstance(second, Tensor)
    return Block(first=laid_out(first), second=None if second is None else laid_out(second))


def _make_readable(call: Call) -> None:
    options = call.options
    call.target = in_memory(call.target)
    if call.position_weight is not None:
        call.position_weight = in_memory(call.position_weight)
    if call.denominator is not None:
        call.denominator = in_memory(call.denominator)
    if options.weight is not None:
        options.weight = in_memory(options.weight)
    if options.smoothing_prior is not None:
        options.smoothing_prior = in_memory(options.smoothing_prior)


def _readable(block: Block) -> Block:
    block.first = in_memory(block.first)
    if block.second is not None:
        block.second = in_memory(block.second)
    return block


def _as_gradient_of(scores: object, gradient: Tensor | None) -> SourceGradients:
    assert isinstance(scores, Tensor)
    assert gradient is not None
    return SourceGradients(rows=gradient if gradient.shape == scores.shape else gradient.reshape(scores.shape))


def _is_plainly_sound(objective: Objective, route: Route, result: Tensor) -> bool:
    """A quick look by the CPU's kernels, which spares the common call all of `check_values`."""
    options = objective.call.options
    if route.backend != "cpu" or options.smoothing_prior is not None:
        return False
    if options.weight is not None and options.weight.dtype == torch.float64:
        return False
    from xentw.kernels import cpu

    return cpu.are_sound(result, objective.formula.class_weight, objective.call.position_weight)
