"""Where every public function enters the engine. `evaluate` arranges a call, routes it and runs it."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from xentw._compat.torch import is_traced
from xentw.engine import autograd, operators, reference
from xentw.engine.arranging import arrange, tensors_of
from xentw.engine.call import Call, Side
from xentw.engine.outcome import LossOutput, weighted_and_reduced, with_details
from xentw.engine.projection import plans, sample
from xentw.engine.route import Route, choose_route
from xentw.engine.sources import Second, Source
from xentw.engine.values import check_range, check_values
from xentw.kernels.interface import arithmetic_dtype
from xentw.kernels.tables import ComparisonTable


def evaluate(call: Call, input: Source, second: Second | None = None) -> LossOutput:
    """The result of a call on these scores. `second` is what `call.comparison` compares them with."""
    if has_dtensor(call, input, second):
        from xentw.engine.sharded import dtensors

        on_mesh = torch.compiler.disable(dtensors.evaluate) if torch.compiler.is_compiling() else dtensors.evaluate
        return on_mesh(call, input, second, run)
    position_weight = call.position_weight
    output = run(call, arrange(call, input, second))
    if position_weight is not None and call.may_read_values:
        check_range("position_weight", position_weight, arithmetic_dtype(call.dtype))
    return output


def run(call: Call, sides: list[Side]) -> LossOutput:
    """Run a call that is arranged, and give its results the shape of the caller's positions."""
    route = choose_route(call, sides)
    learns_weights = call.position_weight is not None and call.position_weight.requires_grad
    learns_divisor = call.divisor is not None and call.divisor.requires_grad
    if route is not Route.REFERENCE and not learns_weights and not learns_divisor:
        output = _through_kernels(call, sides, route)
    else:
        if route is Route.REFERENCE:
            output = reference.evaluate(call, sides)
        else:  # The kernels give those two no gradient, so autograd applies them.
            unweighted = replace(call, reduction="none", position_weight=None, divisor=None)
            ignored = torch.zeros_like(call.target, dtype=torch.bool)
            if call.ignore_index is not None:
                ignored = call.target == call.ignore_index
            output = weighted_and_reduced(_through_kernels(unweighted, sides, route), call, ignored)
        if call.may_read_values:
            check_values(call, output.loss)

    if len(call.positions) == 1 or call.gives_scores:
        return output
    loss = output.loss.view(call.positions) if call.reduction == "none" else output.loss
    return with_details(output, loss, lambda values: values.view(call.positions))


def describe_call(call: Call, input: Source, second: Second | None = None) -> str:
    """The backend and the plan that a call would take, in words for a log."""
    if has_dtensor(call, input, second):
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


def has_dtensor(call: Call, input: Source, second: Second | None = None) -> bool:
    values = [call.target, call.position_weight, call.denominator, call.weight, call.smoothing_prior]
    values += tensors_of(input) if second is None else tensors_of(input) + tensors_of(second)
    return any_dtensor(values)


def any_dtensor(values: list[Tensor | float | None]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None:  # Nothing has imported it, and that takes a second.
        return False
    for value in values:  # noqa: SIM110  (a generator would cost a tiny call more)
        if isinstance(value, dtensor):
            return True
    return False


def _through_kernels(call: Call, sides: list[Side], route: Route) -> LossOutput:
    if call.gradient_samples is not None and call.gradient_samples < call.classes and call.is_fused:
        # Also with no gradient: a reentrant checkpoint first runs so, and must move the generator as its replay does.
        call.uniforms = sample.new_uniforms(call)
    loss, statistics = autograd.run(call, sides) if route is Route.KERNELS else operators.run(call, sides)

    table, second_table = statistics.rows.table, statistics.second_rows
    cross_entropy = divergence = second_nll = None
    if call.comparison is not None:
        assert statistics.term is not None
        cross_entropy = table.loss if second_table is None else table.loss + second_table.loss
        divergence = ComparisonTable(statistics.term).divergence
        second_nll = None if second_table is None else second_table.nll
    prediction = statistics.rows.prediction
    return LossOutput(
        loss, table.nll, table.weight, prediction, statistics.entropy, cross_entropy, divergence, second_nll
    )
