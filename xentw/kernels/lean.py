"""The kernels in plain torch, with a written backward: any device and dtype, static shapes and no host sync.

It makes four reductions, has no pass of its own for NaN, and saves only the scores and a few numbers a row.
"""

import torch
from torch import Tensor

from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import capped, class_mass, finish, finish_pair, poison, slots
from xentw.kernels.interface import (
    FORWARD,
    LOG_SUM,
    LOSS,
    MAXIMUM,
    REVERSE,
    SECOND_LOG_SUM,
    SECOND_MAXIMUM,
    WEIGHT,
    A,
    B,
    K,
    Measures,
    Pair,
    Rule,
    Upstream,
    arithmetic_dtype,
)


def is_compiled(scores: Tensor) -> bool:
    """Under XLA, element-wise work is free and indexing blocks a fusion. Run one by one, the opposite holds."""
    return scores.device.type == "xla"


def statistics(scores: Tensor, target: Tensor, position_weight: Tensor | None, rule: Rule, predict: bool) -> Measures:
    classes = scores.shape[-1]
    slot = slots(target, classes, rule.ignore_index)
    maximum, shifted = _below_maximum(scores, rule.softcap, rule.scale)
    mass = class_mass(rule, classes, shifted)
    if is_compiled(scores):
        picked = shifted.masked_fill(~_is_target(scores, slot), 0).sum(-1).flatten()
    else:
        picked = shifted.gather(-1, _column(slot.clamp(max=classes - 1), scores)).flatten()
        picked = picked.masked_fill(slot >= classes, 0)
    zeros = torch.zeros_like(picked)
    if not rule.share:
        spread = zeros
    elif is_compiled(scores) or rule.prior is not None:
        spread = shifted.masked_fill(mass == 0, 0).mul_(mass).sum(-1).flatten()
    else:
        parts = [shifted[..., : rule.pad], shifted[..., rule.pad + 1 :]] if rule.pad >= 0 else [shifted]
        spread = sum((part.sum(-1).flatten() for part in parts), zeros) * rule.share
    log_sum = shifted.exp_().sum(-1).log().flatten()
    table = torch.stack([zeros, zeros, -picked, maximum, log_sum, zeros, -spread, zeros + mass.sum()])
    if not rule.partial:
        table = finish(table, slot, position_weight, classes, rule)
    return Measures(table, slot, scores.argmax(-1).flatten().masked_fill(slot == classes, 0) if predict else None)


def gradient(scores: Tensor, measures: Measures, rule: Rule, upstream: Upstream, overwrite: bool) -> Tensor:
    factor = _factor(measures, upstream)
    result = _own_gradient(scores, measures.table, measures.slot, rule, factor)
    return _to_scores(result, scores, measures.slot, rule.softcap)


def pair_statistics(first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair) -> Tensor:
    first_maximum, u = _below_maximum(first, rule.softcap, pair.scale)
    second_maximum, v = _below_maximum(second, rule.softcap if pair.both else 0, pair.scale)
    gap = v - u
    s, t = u.exp_(), v.exp_()
    s_sum, t_sum = s.sum(-1).flatten(), t.sum(-1).flatten()
    forward = zeros = reverse = torch.zeros_like(s_sum)
    if pair.forward:
        forward = gap.masked_fill(t == 0, 0).mul_(t).sum(-1).flatten() / t_sum.masked_fill(t_sum == 0, 1)
    if pair.reverse:
        reverse = -gap.masked_fill(s == 0, 0).mul_(s).sum(-1).flatten() / s_sum.masked_fill(s_sum == 0, 1)
    table = torch.stack([zeros, zeros, forward, first_maximum, s_sum.log(), reverse, second_maximum, t_sum.log()])
    return table if rule.partial else finish_pair(table, measures, measures.slot == first.shape[-1], pair)


def pair_gradients(
    first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    table, slot = measures.pair_table, measures.slot
    assert table is not None
    factor = _factor(measures, upstream) * poison(table[LOSS] != table[LOSS], table.dtype)
    share = _column(factor * measures.table[WEIGHT] * (pair.alpha * pair.scale), first)
    log_s = _shifted(first, table[MAXIMUM], rule.softcap, pair.scale) - _column(table[LOG_SUM], first)
    log_t = _shifted(second, table[SECOND_MAXIMUM], rule.softcap if pair.both else 0, pair.scale)
    log_t = log_t - _column(table[SECOND_LOG_SUM], first)
    sides = [
        (first, measures.table, log_s, log_t, pair.forward, pair.reverse, table[REVERSE]),
        (second, measures.second_table, log_t, log_s, pair.reverse, pair.forward, table[FORWARD]),
    ]
    results = []
    for scores, own, log_p, log_q, towards, away, divergence in sides[: 1 + pair.both]:
        assert own is not None
        p = log_p.exp()
        result = _own_gradient(scores, own, slot, rule, factor * pair.gain)
        if towards:
            result += (p - log_q.exp()) * (share * towards)
        if away:
            p = p * (share * away)
            result += p * (log_p - log_q - _column(divergence, first)).masked_fill(p == 0, 0)
        results.append(_to_scores(result, scores, slot, rule.softcap))
    return results


def mean(measures: Measures, denominator: Tensor | None) -> tuple[Tensor, Tensor]:
    return arithmetic.mean(measures.whole_table[LOSS], measures.table[WEIGHT] if denominator is None else denominator)


def _column(vector: Tensor, scores: Tensor) -> Tensor:
    return vector.reshape(*scores.shape[:-1], 1)


def _is_target(scores: Tensor, slot: Tensor) -> Tensor:
    return torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device) == _column(slot.int(), scores)


def _shifted(scores: Tensor, maximum: Tensor, softcap: float, scale: float) -> Tensor:
    shifted = (capped(scores.to(maximum.dtype), softcap) if softcap else scores) - _column(maximum, scores)
    return shifted if scale == 1 else shifted.mul_(scale)


def _below_maximum(scores: Tensor, softcap: float, scale: float) -> tuple[Tensor, Tensor]:
    """The maximum is finite, so that a shard of nothing but -inf gives no inf - inf."""
    maximum = scores.amax(-1).flatten().to(arithmetic_dtype(scores.dtype))
    maximum = capped(maximum.masked_fill(maximum == -torch.inf, torch.finfo(torch.float32).min), softcap)
    return maximum, _shifted(scores, maximum, softcap, scale)


def _factor(measures: Measures, upstream: Upstream) -> Tensor:
    factor = measures.table.new_ones(measures.slot.shape)
    for part in upstream:
        factor = factor if part is None else factor * part
    return factor


def _own_gradient(scores: Tensor, table: Tensor, slot: Tensor, rule: Rule, factor: Tensor) -> Tensor:
    classes = scores.shape[-1]
    a, b, k = (_column(table[line] * factor * rule.scale, scores) for line in (A, B, K))
    log_sum = _column(table[LOG_SUM], scores)
    if not rule.normalize:
        result = scores.new_zeros(scores.shape, dtype=table.dtype)
    elif is_compiled(scores):  # with the forward pass's own exponential, the compiler would keep that in memory
        result = (_shifted(scores, table[MAXIMUM], rule.softcap, rule.scale) - log_sum).exp()
    else:
        result, k = _shifted(scores, table[MAXIMUM], rule.softcap, rule.scale).exp_(), k * (-log_sum).exp()
    if is_compiled(scores):
        result = result * k - b * class_mass(rule, classes, table) if rule.share else result * k
        return torch.where(_is_target(scores, slot), result - a, result)
    if rule.prior is not None:
        result.mul_(k).addcmul_(b, class_mass(rule, classes, table), value=-1)
    else:
        at_pad = result[..., rule.pad] * k[..., 0] if rule.pad >= 0 else None
        torch.addcmul(b * -rule.share, result, k, out=result)
        if at_pad is not None:
            result[..., rule.pad] = at_pad
    slot = _column(slot, scores)
    return result.scatter_add_(-1, slot.clamp(max=classes - 1), -a.masked_fill(slot >= classes, 0))


def _to_scores(result: Tensor, scores: Tensor, slot: Tensor, softcap: float) -> Tensor:
    """Carry a gradient through the cap, round it, and clear the ignored rows."""
    if softcap:
        result *= 1 - (scores.to(result.dtype) / softcap).tanh().square()
    return result.to(scores.dtype).masked_fill_(_column(slot == scores.shape[-1], scores), 0)
