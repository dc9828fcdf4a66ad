"""The forward and the backward pass of a call whose scores have yet to be computed."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xentw.engine.call import CallGradients, Sources
from xentw.engine.objectives.objective import Objective
from xentw.engine.projection import float16, sample
from xentw.engine.projection.accumulate import Accumulator, Sums, scaled
from xentw.engine.projection.blocks import backward_by_blocks
from xentw.engine.projection.chunks import chunks_of
from xentw.engine.projection.kept_rows import KeptRows, find_kept_rows
from xentw.engine.projection.plans import Plan, choose_plan, classes_in_a_block, rows_in_a_chunk
from xentw.engine.projection.sides import Side, sides_of
from xentw.engine.route import Path, Route
from xentw.engine.sources import Ensemble
from xentw.engine.statistics import Rows, Statistics, among_ignored, joined
from xentw.kernels.interface import GradOutput


@dataclass(kw_only=True)
class Carried:
    """From the forward pass to the backward one, which uses up the sums and the logits."""

    plan: Plan
    kept: KeptRows
    weight_unit: Tensor | None = None
    sums: Sums | None = None
    logits: list[Tensor | None] = field(default_factory=list)  # each side's buffer


def prepare(objective: Objective, sources: Sources, route: Route, ignored: Tensor | None) -> Carried:
    """Find the rows, and choose the plan. An operator cannot keep logits, since it may not overwrite them later."""
    call = objective.call
    kept = find_kept_rows(call, sources, route, ignored)
    plan = choose_plan(call, sides_of(call, sources), kept.count(), may_keep=route.path is not Path.OPERATOR)
    return Carried(plan=plan, kept=kept)


def forward(objective: Objective, sources: Sources, carried: Carried) -> Statistics:
    """The statistics of all positions. What the plan makes for the backward pass is added to `carried`."""
    call, plan, kept = objective.call, carried.plan, carried.kept
    sides = sides_of(call, sources)
    uniforms = sample.new_uniforms(call) if plan is Plan.SAMPLE else None
    accumulator = None
    if plan is Plan.ACCUMULATE:
        carried.weight_unit = float16.unit_of_a_call(objective) if float16.needs_a_unit(call) else None
        accumulator = Accumulator(objective, sides, kept, carried.weight_unit)

    parts = []
    step = rows_in_a_chunk(call, sides, kept.count(), plan)
    with no_autocast(call.target.device):
        for chunk in chunks_of(call, sides, kept, step, blank_ignored=accumulator is not None):
            statistics = objective.measure(chunk.block) if accumulator is None else accumulator.measure_and_add(chunk)
            parts.append(statistics)
            if uniforms is not None:
                sample.draw(objective, chunk.block, statistics, uniforms)
            if plan is Plan.KEEP:
                carried.logits = chunk.buffers
    if accumulator is not None:
        carried.sums = accumulator.sums()
    return joined(parts) if kept.index is None else among_ignored(joined(parts), kept.index, kept.total, call.classes)


def backward(
    objective: Objective, sources: Sources, carried: Carried, statistics: Statistics, grad_output: GradOutput
) -> CallGradients:
    """A second backward pass finds the sums or the logits used up, and makes them as before, to the same bits."""
    call, plan, kept = objective.call, carried.plan, carried.kept
    sides = sides_of(call, sources)
    sums, logits = carried.sums, carried.logits
    carried.sums, carried.logits = None, []
    with no_autocast(call.target.device):
        if plan is Plan.ACCUMULATE:
            sums = sums or _accumulate(objective, sides, carried, statistics, GradOutput())
            return scaled(sums, sources, grad_output, in_place=True)
        if plan is Plan.RECOMPUTE and isinstance(sources.second, Ensemble):  # whose members need whole rows
            sums = _accumulate(objective, sides, carried, statistics, grad_output)
            return scaled(sums, sources, GradOutput(), in_place=True)

        statistics, grad_output = statistics.select(kept.index), _select(grad_output, kept.index)
        if plan is Plan.SAMPLE:
            (side,) = sides
            return sample.backward_from_sample(objective, side, kept, statistics, grad_output)
        if plan is Plan.KEEP:
            step = max(call.classes, 1)
        elif plan is Plan.RECOMPUTE:
            step = classes_in_a_block(call, sides, kept.count())
        else:
            raise RuntimeError(f"the plan {plan.value} has no backward pass")
        return backward_by_blocks(objective, sides, kept, statistics, grad_output, step=step, kept_logits=logits)


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _accumulate(
    objective: Objective, sides: list[Side], carried: Carried, statistics: Statistics, grad_output: GradOutput
) -> Sums:
    call, kept = objective.call, carried.kept
    accumulator = Accumulator(objective, sides, kept, carried.weight_unit)
    step = rows_in_a_chunk(call, sides, kept.count(), carried.plan)
    for chunk in chunks_of(call, sides, kept, step, blank_ignored=True):
        accumulator.add(chunk, statistics.select(chunk.rows), _select(grad_output, chunk.rows))
    return accumulator.sums()


def _select(grad_output: GradOutput, rows: Rows | None) -> GradOutput:
    values = grad_output.values
    if rows is None or values is None or values.dim() == 0:
        return grad_output
    return GradOutput(values=values[..., rows].contiguous(), factor=grad_output.factor)
