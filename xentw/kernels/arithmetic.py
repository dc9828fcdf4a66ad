"""The interface's formulas on vectors of one number a position, in plain torch that autograd can follow."""

import math

import torch
from torch import Tensor

from xentw.kernels.interface import (
    DISTANCE,
    FORWARD,
    LOG_SUM,
    LOSS,
    MASS,
    MAXIMUM,
    REVERSE,
    SECOND_LOG_SUM,
    SECOND_MAXIMUM,
    SPREAD,
    WEIGHT,
    Measures,
    Pair,
    Rule,
)

_PROBABILITY_FLOOR = 1e-20


def weigh(weight: Tensor | float, loss: Tensor) -> Tensor:
    """`weight * loss`, except that a weight of 0 cancels an infinite loss. NaN stays NaN."""
    if not isinstance(weight, Tensor) and weight != 0:
        return weight * loss
    return weight * loss.masked_fill((loss.abs() == math.inf) & (weight == 0), 0)


def poison(broken: Tensor, dtype: torch.dtype) -> Tensor:
    """NaN where `broken`, and 1 elsewhere. A product with it, unlike a `where`, carries the NaN into the gradient."""
    return torch.ones_like(broken, dtype=dtype).masked_fill(broken, math.nan)


def capped(scores: Tensor, softcap: float) -> Tensor:
    """-inf is a mask, and stays. +inf is an overflow, and becomes NaN."""
    if not softcap:
        return scores
    bounded = softcap * (scores / softcap).tanh() * poison(scores == math.inf, scores.dtype)
    return bounded.masked_fill(scores == -math.inf, -math.inf)


def floored_log(probabilities: Tensor) -> Tensor:
    """A finite log, with no gradient below the floor. Not by `clamp`, which on XLA turns NaN into its bound."""
    return probabilities.masked_fill(probabilities < _PROBABILITY_FLOOR, _PROBABILITY_FLOOR).log()


def slots(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """`Measures.slot`."""
    slot = target.masked_fill((target < 0) | (target >= classes), classes + 1)
    # A TPU compares 32 bits, and would take `NO_INDEX` for 0.
    return slot if ignore_index < -(2**62) else slot.masked_fill(target == ignore_index, classes)


def class_mass(rule: Rule, classes: int, like: Tensor) -> Tensor:
    mass = like.new_full((classes,), rule.share) if rule.prior is None else rule.share * rule.prior
    return mass.masked_fill(torch.arange(classes, device=like.device) == rule.pad, 0)


def target_weight(slot: Tensor, classes: int, rule: Rule, dtype: torch.dtype) -> Tensor:
    """`class_weight[y]`, and 0 where there is no such class."""
    if rule.class_weight is None:
        return torch.ones_like(slot, dtype=dtype).masked_fill(slot >= classes, 0)
    return torch.cat([rule.class_weight, rule.class_weight.new_zeros(2)]).index_select(0, slot)


def coefficients(weight: Tensor, position_weight: Tensor, mass: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """`a` and `b`. `weight` includes the position weight, and `mass` is a sum over the classes."""
    b = weight if rule.weighted else position_weight
    return rule.confidence * weight, b * rule.share / mass.masked_fill(mass == 0, 1) if rule.relative else b


def finish(partial: Tensor, slot: Tensor, position_weight: Tensor | None, classes: int, rule: Rule) -> Tensor:
    """The table, from a partial one that covers every class."""
    maximum, log_sum, mass = partial[MAXIMUM], partial[LOG_SUM], partial[MASS]
    if not rule.normalize:
        log_sum = -maximum * poison(log_sum != log_sum, mass.dtype)
    log_sum = log_sum * poison(slot > classes, mass.dtype)
    nll, smooth = partial[DISTANCE] + log_sum, partial[SPREAD] + log_sum * mass
    position_weight = torch.ones_like(nll) if position_weight is None else position_weight
    weight = position_weight * target_weight(slot, classes, rule, mass.dtype)
    a, b = coefficients(weight, position_weight, mass, rule)
    k = (a + b * mass) * poison(nll != nll, mass.dtype)
    table = torch.stack([weigh(a, nll) + weigh(b, smooth), weight, nll, maximum, log_sum, a, b, k])
    return table.masked_fill(slot == classes, 0)


def pair_losses(own: Tensor, weight: Tensor, forward: Tensor, reverse: Tensor, pair: Pair) -> tuple[Tensor, Tensor]:
    """LOSS and DIVERGENCE, from the rows' own losses and the two KLs."""
    divergence = weigh(weight, weigh(pair.forward, forward) + weigh(pair.reverse, reverse))
    return weigh(pair.gain, own) + weigh(pair.alpha, divergence), divergence


def finish_pair(partial: Tensor, measures: Measures, ignored: Tensor, pair: Pair) -> Tensor:
    """A pair's table, from a partial one that covers every class."""
    gap = partial[LOG_SUM] - partial[SECOND_LOG_SUM]
    gap = gap * poison(gap.abs() == math.inf, gap.dtype)  # a row of nothing but -inf has no softmax
    forward, reverse = partial[FORWARD] + gap, partial[REVERSE] - gap
    own = measures.table[LOSS] if measures.second_table is None else measures.table[LOSS] + measures.second_table[LOSS]
    loss, divergence = pair_losses(own, measures.table[WEIGHT], forward, reverse, pair)
    firsts, seconds = (partial[MAXIMUM], partial[LOG_SUM]), (partial[SECOND_MAXIMUM], partial[SECOND_LOG_SUM])
    return torch.stack([loss, divergence, forward, *firsts, reverse, *seconds]).masked_fill(ignored, 0)


def mean(losses: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    divisor = divisors.sum()
    # Not `divisor != 0`: XLA turns a product with a boolean into a choice, which would swallow a NaN.
    present, divisor = divisor.detach().sign().abs(), divisor.masked_fill(divisor == 0, 1)
    return weigh(present, losses.sum()) / divisor, present / divisor
