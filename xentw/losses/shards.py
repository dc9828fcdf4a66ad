"""Statistics of scores whose classes are spread over ranks. They combine exactly: maxima first, then rescaled sums."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import weigh
from xentw.kernels.interface import LINES, LOG_SUM, MAXIMUM, SECOND_LOG_SUM, SECOND_MAXIMUM, Measures, Rule


class Shard(NamedTuple):
    """One rank's part of a call."""

    groups: list[Any]  # the process groups over which the classes are spread; perhaps none
    first: int  # this rank's first class
    classes: int  # of all ranks
    widest: int  # the most that any rank has

    def localise(self, rule: Rule, count: int) -> Rule:
        """The rule for the kernels, which see this rank's `count` classes as all there are."""
        prior = None if rule.prior is None else rule.prior[self.first : self.first + count].clone()
        pad = rule.pad - self.first if 0 <= rule.pad - self.first < count else -1
        return Rule(None, prior, rule.ignore_index - self.first, pad, *rule[4:-1], partial=True)


def gathered(tensor: Tensor, groups: list[Any]) -> Tensor:
    """Every rank's `tensor`, stacked."""
    stacked = tensor[None].contiguous()
    for group in groups:
        parts = stacked.new_empty((dist.get_world_size(group) * len(stacked), *tensor.shape))
        dist.all_gather(list(parts.split(len(stacked))), stacked, group)
        stacked = parts
    return stacked


def blank(slot: Tensor, dtype: torch.dtype, paired: bool = False) -> Tensor:
    """The partial table of a rank that has no class."""
    table = slot.new_zeros((LINES, len(slot)), dtype=dtype)
    for maximum, log_sum in [(MAXIMUM, LOG_SUM), (SECOND_MAXIMUM, SECOND_LOG_SUM)][: 1 + paired]:
        table[maximum], table[log_sum] = torch.finfo(torch.float32).min, -math.inf
    return table


def combine(
    shard: Shard, rule: Rule, pair_scale: float, scores: Tensor, partial: Measures, target: Tensor, position_weight: Any
) -> Measures:
    """The whole tables, and a pair's partial one over all classes, in one collective.

    Ranks also compare their targets and weights: a position on which they differ is NaN on all of them.
    """
    count, dtype = scores.shape[-1], partial.table.dtype
    bits = torch.int64 if dtype == torch.float64 else torch.int32  # indices travel unchanged among the floats
    slot = arithmetic.slots(target, shard.classes, rule.ignore_index)
    weight = arithmetic.target_weight(slot, shard.classes, rule, dtype)
    weight = weight if position_weight is None else weight * position_weight.masked_fill(slot == shard.classes, 0)
    parts = [torch.stack([(slot + 3 * shard.classes).to(bits).view(dtype), weight, (partial.slot < count).to(dtype)])]
    parts += [table[2:] for table in (partial.table, partial.second_table, partial.pair_table) if table is not None]
    if partial.best is not None:
        index = partial.best.view(*scores.shape[:-1], 1)
        peak = scores.gather(-1, index).flatten().to(dtype) if count else torch.full_like(weight, -math.inf)
        parts.append(torch.stack([peak, (partial.best + shard.first).to(bits).view(dtype)]))
    shared = gathered(torch.cat(parts), shard.groups).transpose(0, 1)  # lines x ranks x positions
    (marks, weights, holds), *rest = shared.split([len(part) for part in parts])

    marks = marks.view(bits)
    differ = ((marks != marks[0]) | ~torch.isclose(weights, weights[0], rtol=1e-4, atol=0)).any(0)
    slot = slot.masked_fill(differ, shard.classes + 1)

    def whole(lines: Tensor) -> Tensor:
        distance, maximum, log_sum, unused, spread, mass = lines
        top, rise, _, log_sum = _rescaled(maximum, log_sum, rule.scale)
        distance, spread = (distance + rise).masked_fill(holds == 0, 0).sum(0), (spread + weigh(mass, rise)).sum(0)
        table = torch.stack([unused[0], unused[0], distance, top, log_sum, unused[0], spread, mass.sum(0)])
        return arithmetic.finish(table, slot, position_weight, shard.classes, rule)

    table, best = whole(rest.pop(0)), None
    second_table = None if partial.second_table is None else whole(rest.pop(0))
    pair_table = None if partial.pair_table is None else _whole_pair(rest.pop(0), pair_scale)
    if partial.best is not None:
        peaks, indices = rest.pop(0)
        best = indices.view(bits).masked_fill(peaks < peaks.amax(0), shard.classes).amin(0).long()
        best = best.masked_fill(slot == shard.classes, 0)
    local = partial.slot.masked_fill(differ, count + 1)
    return Measures(table, local, best, second_table, pair_table)


def _rescaled(maximum: Tensor, log_sum: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The maximum of all, each rank's distance below it, each rank's share of the softmax, and the whole log-sum."""
    top = maximum.amax(0)
    rise = (top - maximum) * scale
    sums = (log_sum - rise).exp()
    return top, rise, sums / sums.sum(0), sums.sum(0).log()


def _whole_pair(lines: Tensor, scale: float) -> Tensor:
    forward, first_maximum, first_log_sum, reverse, second_maximum, second_log_sum = lines
    first_top, first_rise, s, first_log_sum = _rescaled(first_maximum, first_log_sum, scale)
    second_top, second_rise, t, second_log_sum = _rescaled(second_maximum, second_log_sum, scale)
    gap = first_rise - second_rise
    forward = (t * (forward + gap).masked_fill(t == 0, 0)).sum(0)
    reverse = (s * (reverse - gap).masked_fill(s == 0, 0)).sum(0)
    return torch.stack([forward, forward, forward, first_top, first_log_sum, reverse, second_top, second_log_sum])
