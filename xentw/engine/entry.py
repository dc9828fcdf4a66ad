"""Where every public function enters the engine. `evaluate` arranges a call, routes it and runs it."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xentw._compat.torch import detached, is_traced
from xentw.engine import operators, reference
from xentw.engine.arranging import arrange, tensors_of
from xentw.engine.autograd import KernelLoss
from xentw.engine.call import Call, Side
from xentw.engine.objectives.objective import Statistics
from xentw.engine.outcome import LossOutput, weighted_and_reduced, with_details
from xentw.engine.projection import plans, sample
from xentw.engine.route import Route, choose_route
from xentw.engine.sources import Ensemble, Projection, Second, Source, TopK
from xentw.engine.values import check_range, check_values
from xentw.kernels.tables import ComparisonTable


def evaluate(call: Call, input: Source, second: Second | None = None) -> tuple[Tensor, LossOutput | None]:
    """The loss of these scores, and its details if the call asks. `call.comparison` compares them with `second`."""
    position_weight = call.position_weight
    if holds_dtensor(input, second, call.target, position_weight, call.denominator, call.weight, call.smoothing_prior):
        from xentw.engine.sharded import dtensors

        on_mesh = torch.compiler.disable(dtensors.evaluate) if torch.compiler.is_compiling() else dtensors.evaluate
        return on_mesh(call, input, second, run)
    result = run(call, arrange(call, input, second))
    if position_weight is not None and call.may_read_values:  # which is known only once the call is routed
        check_range("position_weight", position_weight, call.loss_dtype)
    return result


def run(call: Call, sides: list[Side]) -> tuple[Tensor, LossOutput | None]:
    """Run a call that is arranged, and give its results the shape of the caller's positions."""
    route = choose_route(call, sides)
    learns_weights = call.position_weight is not None and call.position_weight.requires_grad
    learns_divisor = call.divisor is not None and call.divisor.requires_grad
    shape = None if len(call.positions) == 1 else call.positions  # None if flat results have it already
    loss_shape = shape if call.reduction == "none" and not call.gives_scores else None
    if route is not Route.REFERENCE and not (learns_weights or learns_divisor):
        loss, statistics = _through_kernels(call, sides, route)
        loss = loss if loss_shape is None else loss.view(loss_shape)
        return loss, _details(call, loss, statistics, shape) if call.details else None

    output = reference.evaluate(call, sides) if route is Route.REFERENCE else _weighted_by_autograd(call, sides, route)
    if call.may_read_values:
        check_values(call, output.loss)
    loss = output.loss if loss_shape is None else output.loss.view(loss_shape)
    if not call.details:
        return loss, None

    def shaped(values: Tensor) -> Tensor:
        if call.shard is None:  # Otherwise a mean's divisor is yet to be summed over the ranks, with its gradient.
            values = detached(values)
        return values if shape is None else values.view(shape)

    return loss, with_details(output, loss, shaped)


def describe_call(call: Call, input: Source, second: Second | None = None) -> str:
    """The backend and the plan that a call would take, in words for a log."""
    if holds_dtensor(input, second, call.target):
        return "on each rank's piece"
    if is_traced():
        return "under a tracer"
    sides = arrange(call, input, second)
    if choose_route(call, sides) is Route.REFERENCE:
        return "on the reference backend"
    if call.is_fused:
        plans.choose(call, sides)
    backend = f"on the {call.backend} backend"
    return backend if call.plan == "measure" else f'{backend}, by the plan "{call.plan}"'


def holds_dtensor(*values: object) -> bool:
    """Whether any of these tensors or sources is or holds a DTensor."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None:  # Nothing has imported it, and that takes a second.
        return False
    for value in values:
        if isinstance(value, (Projection, Ensemble, TopK)):
            if holds_dtensor(*tensors_of(value)):
                return True
        elif isinstance(value, dtensor):
            return True
    return False


def _through_kernels(call: Call, sides: list[Side], route: Route) -> tuple[Tensor, Statistics]:
    if call.gradient_samples is not None and call.gradient_samples < call.classes and call.is_fused:
        # Also with no gradient: a reentrant checkpoint first runs so, and must move the generator as its replay does.
        call.uniforms = sample.new_uniforms(call)
    if route is Route.OPERATOR:
        return operators.run(call, sides)
    tensors: list[Tensor | None] = []
    for side in sides:
        tensors += [side.rows, side.weight, side.bias]
    return KernelLoss.apply(call, sides, *tensors)


def _weighted_by_autograd(call: Call, sides: list[Side], route: Route) -> LossOutput:
    """The kernels give a position weight or a denominator no gradient, so here they run without the two."""
    unweighted = replace(call, reduction="none", position_weight=None, divisor=None)
    loss, statistics = _through_kernels(unweighted, sides, route)
    ignored = statistics.rows.checked_target == call.classes
    return weighted_and_reduced(_details(call, loss, statistics), call, ignored)


def _details(call: Call, loss: Tensor, statistics: Statistics, shape: Sequence[int] | None = None) -> LossOutput:
    """`loss`, with each position's values: flat, or in `shape`."""
    table, second_table = statistics.rows.table, statistics.second_rows
    cross_entropy = divergence = second_nll = None
    if call.comparison is not None:
        assert statistics.term is not None
        cross_entropy = table.loss if second_table is None else table.loss + second_table.loss
        divergence = ComparisonTable(statistics.term).divergence
        second_nll = None if second_table is None else second_table.nll
    nll, weight = table.nll, table.weight
    others = [statistics.rows.prediction, statistics.entropy, cross_entropy, divergence, second_nll]
    if shape is not None:
        nll, weight = nll.view(shape), weight.view(shape)
        others = [None if values is None else values.view(shape) for values in others]
    return LossOutput(loss, nll, weight, *others)
