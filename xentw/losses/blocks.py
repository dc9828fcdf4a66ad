"""The statistics and the gradient of one block of scores: a whole tensor, or a chunk of a projection."""

import torch
from torch import Tensor

from xentw.kernels import arithmetic, load_backend
from xentw.kernels.interface import Measures, Upstream, arithmetic_dtype
from xentw.losses import shards
from xentw.losses.formula import is_linear, with_terms
from xentw.losses.plan import Plan


def measure(
    plan: Plan, scores: list[Tensor], target: Tensor, position_weight: Tensor | None, predict: bool
) -> Measures:
    """`scores` holds [groups x] positions x classes for each side."""
    kernels, options, pair, classes = load_backend(plan.backend), plan.options, plan.pair, scores[0].shape[-1]
    if plan.shard is not None:
        measures = _over_shards(plan, plan.shard, scores, target, position_weight, predict)
    else:
        measures = _of_each_side(plan, scores, target, position_weight, predict)
    if not is_linear(options):
        weight = measures.table.new_ones(()) if position_weight is None else position_weight
        weight = torch.where(measures.slot == classes, 0, weight)
        second = None if measures.second_table is None else with_terms(options, measures.second_table, weight)
        measures = measures._replace(table=with_terms(options, measures.table, weight), second_table=second)
    if pair is None:
        return measures
    if measures.pair_table is None:
        return measures._replace(pair_table=kernels.pair_statistics(scores[0], scores[1], measures, plan.rule, pair))
    return measures._replace(
        pair_table=arithmetic.finish_pair(measures.pair_table, measures, measures.slot == classes, pair)
    )


def differentiate(
    plan: Plan, scores: list[Tensor], measures: Measures, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    """The gradient of each side that has one."""
    kernels, classes = load_backend(plan.backend), scores[0].shape[-1]
    rule = plan.rule if plan.shard is None else plan.shard.localise(plan.rule, classes)
    if not classes:
        return [torch.empty_like(side) for side in scores]
    if plan.pair is None:
        return [kernels.gradient(scores[0], measures, rule, upstream, overwrite)]
    return kernels.pair_gradients(scores[0], scores[1], measures, rule, plan.pair, upstream, overwrite)


def _of_each_side(plan: Plan, scores: list[Tensor], target: Tensor, weight: Tensor | None, predict: bool) -> Measures:
    kernels = load_backend(plan.backend)
    measures = kernels.statistics(scores[0], target, weight, plan.rule, predict)
    if plan.pair is None or not plan.pair.both:
        return measures
    return measures._replace(second_table=kernels.statistics(scores[1], target, weight, plan.rule, False).table)


def _over_shards(
    plan: Plan, shard: shards.Shard, scores: list[Tensor], target: Tensor, weight: Tensor | None, predict: bool
) -> Measures:
    rule, pair = shard.localise(plan.rule, scores[0].shape[-1]), plan.pair
    if scores[0].shape[-1]:
        partial = _of_each_side(plan._replace(rule=rule), scores, target - shard.first, None, predict)
        if pair is not None:
            table = load_backend(plan.backend).pair_statistics(scores[0], scores[1], partial, rule, pair)
            partial = partial._replace(pair_table=table)
    else:
        slot = arithmetic.slots(target, 0, plan.rule.ignore_index)
        own, of_pair = (shards.blank(slot, arithmetic_dtype(plan.dtypes[0]), paired) for paired in (False, True))
        partial = Measures(
            own, slot, slot if predict else None, own if pair and pair.both else None, of_pair if pair else None
        )
    return shards.combine(shard, plan.rule, pair.scale if pair else 1, scores[0], partial, target, weight)
