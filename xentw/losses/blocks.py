"""The statistics and the gradient of one block of scores: a whole tensor, or a chunk of a projection."""

import torch
from torch import Tensor

from xentw.kernels import load_backend
from xentw.kernels.interface import Measures, Upstream
from xentw.losses.formula import with_terms
from xentw.losses.plan import Plan


def measure(
    plan: Plan, scores: list[Tensor], target: Tensor, position_weight: Tensor | None, predict: bool
) -> Measures:
    """`scores` holds groups x positions x classes for each side."""
    kernels, options, rule, pair = load_backend(plan.backend), plan.options, plan.rule, plan.pair
    measures = kernels.statistics(scores[0], target, position_weight, rule, predict)
    if pair is not None and pair.both:
        measures = measures._replace(
            second_table=kernels.statistics(scores[1], target, position_weight, rule, False)[0]
        )
    if options.focal_gamma or options.z_loss:
        table, slot, best, second_table, _ = measures
        weight = table.new_ones(()) if position_weight is None else position_weight
        weight = torch.where(slot == scores[0].shape[2], 0, weight) if options.z_loss else weight
        second_table = None if second_table is None else with_terms(options, second_table, weight)
        measures = Measures(with_terms(options, table, weight), slot, best, second_table)
    if pair is not None:
        measures = measures._replace(pair_table=kernels.pair_statistics(scores[0], scores[1], measures, rule, pair))
    return measures


def differentiate(
    plan: Plan, scores: list[Tensor], measures: Measures, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    """The gradient of each side that has one."""
    kernels = load_backend(plan.backend)
    if plan.pair is None:
        return [kernels.gradient(scores[0], measures, plan.rule, upstream, overwrite)]
    return kernels.pair_gradients(scores[0], scores[1], measures, plan.rule, plan.pair, upstream, overwrite)
