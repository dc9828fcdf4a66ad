"""The interface's formulas on vectors of one number a position, in plain torch that autograd can follow."""

import math

import torch
from torch import Tensor

from xentw.kernels.interface import Mean, PairFormula, RowFormula
from xentw.kernels.tables import PairTable, RowTable, ShardPairTable, ShardTable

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


def cap_slope(scores: Tensor, softcap: float) -> Tensor:
    """The derivative of `capped`, at scores that are not capped yet. It is 0 at -inf; with no cap, 1 everywhere."""
    if not softcap:
        return torch.ones_like(scores)
    return 1 - (scores / softcap).tanh().square()


def floored_log(probabilities: Tensor) -> Tensor:
    """A finite log, with no gradient below the floor. Not by `clamp`, which on XLA turns NaN into its bound."""
    return probabilities.masked_fill(probabilities < _PROBABILITY_FLOOR, _PROBABILITY_FLOOR).log()


def check_targets(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The target if that is a class, `classes` if it is ignored, and `classes + 1` otherwise."""
    checked_target = target.masked_fill((target < 0) | (target >= classes), classes + 1)
    if ignore_index < -(2**62):  # a TPU compares 32 bits, and would take `NO_INDEX` for 0
        return checked_target
    return checked_target.masked_fill(target == ignore_index, classes)


def class_mass(formula: RowFormula, classes: int, like: Tensor) -> Tensor:
    """The mass of each class, on the device of `like`."""
    mass = like.new_full((classes,), formula.share) if formula.prior is None else formula.share * formula.prior
    return mass.masked_fill(torch.arange(classes, device=like.device) == formula.pad, 0)


def target_weight(checked_target: Tensor, classes: int, formula: RowFormula, dtype: torch.dtype) -> Tensor:
    """`class_weight[y]`, and 0 where there is no such class."""
    if formula.class_weight is None:
        return torch.ones_like(checked_target, dtype=dtype).masked_fill(checked_target >= classes, 0)
    return torch.cat([formula.class_weight, formula.class_weight.new_zeros(2)]).index_select(0, checked_target)


def coefficients(weight: Tensor, position_weight: Tensor, mass: Tensor, formula: RowFormula) -> tuple[Tensor, Tensor]:
    """`a` and `b`. `weight` includes the position weight, and `mass` is a sum over the classes."""
    a = formula.confidence * weight
    b = weight if formula.weighs_smoothing else position_weight
    if formula.divides_by_mass:
        b = b * formula.share / mass.masked_fill(mass == 0, 1)
    return a, b


def finish(
    whole: ShardTable, checked_target: Tensor, position_weight: Tensor | None, classes: int, formula: RowFormula
) -> RowTable:
    """The rows' table, from that of a shard which covers every class."""
    maximum, log_sum, mass = whole.maximum, whole.log_sum, whole.mass
    class_weight = target_weight(checked_target, classes, formula, mass.dtype)
    broken = checked_target > classes
    if formula.class_weight is not None:
        broken = broken | (class_weight < 0)
    if position_weight is None:
        position_weight = torch.ones_like(mass)
    else:
        broken = broken | (position_weight < 0)

    if not formula.normalize:
        log_sum = -maximum * poison(log_sum != log_sum, mass.dtype)
    log_sum = log_sum * poison(broken, mass.dtype)
    nll = whole.target_distance + log_sum
    smoothing = whole.mass_distance + log_sum * mass

    weight = position_weight * class_weight
    a, b = coefficients(weight, position_weight, mass, formula)
    k = (a + b * mass) * poison(nll != nll, mass.dtype)
    loss = weigh(a, nll) + weigh(b, smoothing)
    table = RowTable.of(loss=loss, weight=weight, nll=nll, maximum=maximum, log_sum=log_sum, a=a, b=b, k=k)
    return RowTable(table.buffer.masked_fill(checked_target == classes, 0))


def finish_pair(
    whole: ShardPairTable, rows: RowTable, second_rows: RowTable | None, ignored: Tensor, formula: PairFormula
) -> PairTable:
    """A pair's table, from that of a shard which covers every class."""
    gap = whole.first_log_sum - whole.second_log_sum
    gap = gap * poison(gap.abs() == math.inf, gap.dtype)  # a row of nothing but -inf has no softmax
    forward_kl = whole.forward_gap + gap
    reverse_kl = whole.reverse_gap - gap
    divergence = weigh(rows.weight, weigh(formula.forward, forward_kl) + weigh(formula.reverse, reverse_kl))
    own_loss = rows.loss if second_rows is None else rows.loss + second_rows.loss
    table = PairTable.of(
        loss=weigh(formula.own_share, own_loss) + weigh(formula.alpha, divergence),
        divergence=divergence,
        forward_kl=forward_kl,
        reverse_kl=reverse_kl,
        first_maximum=whole.first_maximum,
        first_log_sum=whole.first_log_sum,
        second_maximum=whole.second_maximum,
        second_log_sum=whole.second_log_sum,
    )
    return PairTable(table.buffer.masked_fill(ignored, 0))


def mean(losses: Tensor, divisors: Tensor) -> Mean:
    """The sum of `losses` over the sum of `divisors`. Over 0, both results are 0, or NaN."""
    divisor = divisors.sum()
    # Not `divisor != 0`: XLA turns a product with a boolean into a choice, which would swallow a NaN.
    present = divisor.detach().sign().abs()
    divisor = divisor.masked_fill(divisor == 0, 1)
    return Mean(value=weigh(present, losses.sum()) / divisor, reciprocal=present / divisor)
