"""The kernels in plain torch, with a written backward: any device and dtype, static shapes and no host sync.

It makes four reductions, has no pass of its own for NaN, and saves only the scores and a few numbers a row.
"""

import math

import torch
from torch import Tensor

from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import cap_slope, capped, check_targets, class_mass, finish, finish_pair, poison
from xentw.kernels.interface import (
    GradOutput,
    Mean,
    Pair,
    RowFormula,
    RowStatistics,
    ShardStatistics,
    arithmetic_dtype,
)
from xentw.kernels.sample import draw_entries as draw_entries
from xentw.kernels.sample import sample_product as sample_product
from xentw.kernels.sample import take_entries as take_entries
from xentw.kernels.sample import transposed_sample_products as transposed_sample_products
from xentw.kernels.tables import (
    ExtraGradientTable,
    LossTable,
    PairTable,
    RowTable,
    ShardPairTable,
    ShardTable,
    SoftmaxTable,
)


def is_on_xla(scores: Tensor) -> bool:
    """Under XLA, element-wise work is free and indexing blocks a fusion. Run one by one, the opposite holds."""
    return scores.device.type == "xla"


def row_statistics(
    scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, *, predict: bool
) -> RowStatistics:
    whole = shard_statistics(scores, target, formula, predict=predict)
    table = finish(whole.table, whole.checked_target, position_weight, scores.shape[-1], formula)
    return RowStatistics(table=table, checked_target=whole.checked_target, prediction=whole.prediction)


def shard_statistics(scores: Tensor, target: Tensor, formula: RowFormula, *, predict: bool) -> ShardStatistics:
    classes = scores.shape[-1]
    checked_target = check_targets(target, classes, formula.ignore_index)
    maximum, shifted = _below_maximum(scores, formula.softcap, formula.scale)
    mass = class_mass(formula, classes, shifted)
    at_target = _at_target(shifted, checked_target)
    zeros = torch.zeros_like(at_target)
    by_mass = _sum_by_mass(shifted, mass, formula, zeros)
    table = ShardTable.of(
        target_distance=-at_target,
        maximum=maximum,
        log_sum=shifted.exp_().sum(-1).log().flatten(),
        mass_distance=-by_mass,
        mass=zeros + mass.sum(),
    )
    prediction = scores.argmax(-1).flatten().masked_fill(checked_target == classes, 0) if predict else None
    return ShardStatistics(table=table, checked_target=checked_target, prediction=prediction)


def row_gradient(
    scores: Tensor, rows: RowStatistics, formula: RowFormula, grad_output: GradOutput, *, overwrite: bool
) -> Tensor:
    gradient = _own_gradient(scores, rows.table, rows.checked_target, formula, _factor(rows, grad_output))
    return _to_scores(gradient, scores, rows.checked_target, formula.softcap)


def pair_statistics(pair: Pair, rows: RowStatistics, second_rows: RowTable | None, formula: RowFormula) -> PairTable:
    whole = shard_pair_statistics(pair, rows.checked_target, formula)
    if pair.formula.mixture:  # `finish_pair` adds the gap between the two logs of sums
        log_s, log_t = _log_softmaxes(pair, PairTable(whole.buffer), formula)
        log_m, gap = _log_mixture(log_s, log_t, pair.formula.mixture), whole.first_log_sum - whole.second_log_sum
        forward_kl, reverse_kl = (_mean_under(p.exp(), torch.ones_like(gap), p - log_m) for p in (log_t, log_s))
        whole = whole.replace(forward_gap=forward_kl - gap, reverse_gap=reverse_kl + gap)
    ignored = rows.checked_target == pair.first.shape[-1]
    return finish_pair(whole, rows.table, second_rows, ignored, pair.formula)


def shard_pair_statistics(pair: Pair, checked_target: Tensor, formula: RowFormula) -> ShardPairTable:
    first_maximum, first_shifted = _below_maximum(pair.compared(), formula.softcap, pair.formula.scale)
    second_maximum, second_shifted = _below_maximum(pair.second, pair.second_softcap(formula), pair.formula.scale)
    gap = second_shifted - first_shifted
    s, t = first_shifted.exp_(), second_shifted.exp_()
    s_sum, t_sum = s.sum(-1).flatten(), t.sum(-1).flatten()
    zeros = torch.zeros_like(s_sum)
    return ShardPairTable.of(
        forward_gap=_mean_under(t, t_sum, gap) if pair.formula.forward else zeros,
        reverse_gap=-_mean_under(s, s_sum, gap) if pair.formula.reverse else zeros,
        first_maximum=first_maximum,
        first_log_sum=s_sum.log(),
        second_maximum=second_maximum,
        second_log_sum=t_sum.log(),
    )


def pair_gradients(
    pair: Pair,
    rows: RowStatistics,
    second_rows: RowTable | None,
    table: PairTable,
    formula: RowFormula,
    grad_output: GradOutput,
    *,
    overwrite: bool,
) -> list[Tensor]:
    forward, reverse, scale = pair.formula.forward, pair.formula.reverse, pair.formula.scale
    factor = _factor(rows, grad_output) * poison(table.loss != table.loss, table.buffer.dtype)
    share = _column(factor * rows.table.weight * (pair.formula.alpha * scale), pair.first)
    log_s, log_t = _log_softmaxes(pair, table, formula)
    if pair.formula.mixture:  # The slopes through the mixture cancel.
        forward, log_t = 0.0, _log_mixture(log_s, log_t, pair.formula.mixture)

    def gradient_of(
        scores: Tensor, own: RowTable, log_p: Tensor, log_q: Tensor, *, towards: float, away: float, away_kl: Tensor
    ) -> Tensor:
        """Of the row's own loss and `towards * KL(q, p) + away * KL(p, q)`, for the scores of `p`."""
        p = log_p.exp()
        gradient = _own_gradient(scores, own, rows.checked_target, formula, factor * pair.formula.own_share)
        compared = gradient if p.shape == gradient.shape else gradient[..., : p.shape[-1]]
        if towards:
            compared += (p - log_q.exp()) * (share * towards)
        if away:
            p = p * (share * away)
            compared += p * (log_p - log_q - _column(away_kl, scores)).masked_fill(p == 0, 0)
        return _to_scores(gradient, scores, rows.checked_target, formula.softcap)

    first = gradient_of(pair.first, rows.table, log_s, log_t, towards=forward, away=reverse, away_kl=table.reverse_kl)
    if second_rows is None:
        return [first]
    second = gradient_of(
        pair.second, second_rows, log_t, log_s, towards=reverse, away=forward, away_kl=table.forward_kl
    )
    return [first, second]


def softmax_statistics(scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float) -> SoftmaxTable:
    maximum, shifted = _below_maximum(scores, softcap, scale)
    powers = shifted.exp()
    total = powers.sum(-1)
    mean_shifted = shifted.masked_fill_(powers == 0, 0).mul_(powers).sum(-1) / total
    log_sum = total.log()
    entropy = (log_sum - mean_shifted).masked_fill(total == 0, 0)
    table = SoftmaxTable.of(maximum=maximum, log_sum=log_sum, entropy=entropy)
    return SoftmaxTable(table.buffer.masked_fill(checked_target == scores.shape[-1], 0))


def extended_gradient(
    scores: Tensor,
    rows: RowStatistics,
    formula: RowFormula,
    extra: ExtraGradientTable,
    *,
    extra_scale: float,
    overwrite: bool,
) -> Tensor:
    log_q = _log_softmax(scores, extra.maximum, extra.log_sum, formula.softcap, extra_scale)
    q = log_q.exp()
    extra_part = log_q.mul_(_column(extra.tilt, scores)).add_(_column(extra.k, scores)).mul_(q).masked_fill_(q == 0, 0)
    del q  # before the next tensor of its size is made
    gradient = _own_gradient(scores, rows.table, rows.checked_target, formula, _factor(rows, GradOutput()))
    return _to_scores(gradient.add_(extra_part), scores, rows.checked_target, formula.softcap)


def mean(losses: LossTable, rows: RowTable, denominator: Tensor | None) -> Mean:
    return arithmetic.mean(losses.loss, rows.weight if denominator is None else denominator)


def _column(vector: Tensor, scores: Tensor) -> Tensor:
    return vector.reshape(*scores.shape[:-1], 1)


def _is_target(scores: Tensor, checked_target: Tensor) -> Tensor:
    class_numbers = torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device)
    return class_numbers == _column(checked_target.int(), scores)


def _shifted(scores: Tensor, maximum: Tensor, softcap: float, scale: float) -> Tensor:
    """`(capped scores - maximum) * scale`, in a new tensor."""
    if softcap:
        scores = capped(scores.to(maximum.dtype), softcap)
    shifted = scores - _column(maximum, scores)
    return shifted if scale == 1 else shifted.mul_(scale)


def _log_softmax(scores: Tensor, maximum: Tensor, log_sum: Tensor, softcap: float, scale: float) -> Tensor:
    return _shifted(scores, maximum, softcap, scale).sub_(_column(log_sum, scores))


def _log_softmaxes(pair: Pair, table: PairTable, formula: RowFormula) -> tuple[Tensor, Tensor]:
    scale = pair.formula.scale
    log_s = _log_softmax(pair.compared(), table.first_maximum, table.first_log_sum, formula.softcap, scale)
    log_t = _log_softmax(pair.second, table.second_maximum, table.second_log_sum, pair.second_softcap(formula), scale)
    return log_s, log_t


def _log_mixture(log_s: Tensor, log_t: Tensor, share: float) -> Tensor:
    return torch.logaddexp(log_s + math.log1p(-share), log_t + math.log(share))


def _below_maximum(scores: Tensor, softcap: float, scale: float) -> tuple[Tensor, Tensor]:
    """The maximum is finite, so that a shard of nothing but -inf gives no inf - inf."""
    maximum = scores.amax(-1).flatten().to(arithmetic_dtype(scores.dtype))
    maximum = capped(maximum.masked_fill(maximum == -torch.inf, torch.finfo(torch.float32).min), softcap)
    return maximum, _shifted(scores, maximum, softcap, scale)


def _at_target(shifted: Tensor, checked_target: Tensor) -> Tensor:
    """0 where the target is not among the classes."""
    if is_on_xla(shifted):
        return shifted.masked_fill(~_is_target(shifted, checked_target), 0).sum(-1).flatten()
    classes = shifted.shape[-1]
    picked = shifted.gather(-1, _column(checked_target.clamp(max=classes - 1), shifted)).flatten()
    return picked.masked_fill(checked_target >= classes, 0)


def _sum_by_mass(shifted: Tensor, mass: Tensor, formula: RowFormula, zeros: Tensor) -> Tensor:
    if not formula.share:
        return zeros
    if is_on_xla(shifted) or formula.prior is not None:
        return shifted.masked_fill(mass == 0, 0).mul_(mass).sum(-1).flatten()
    parts = [shifted[..., : formula.pad], shifted[..., formula.pad + 1 :]] if formula.pad >= 0 else [shifted]
    return sum((part.sum(-1).flatten() for part in parts), zeros) * formula.share


def _mean_under(powers: Tensor, total: Tensor, values: Tensor) -> Tensor:
    """The mean of `values` under the distribution `powers / total`. It is 0 if there is none."""
    return values.masked_fill(powers == 0, 0).mul_(powers).sum(-1).flatten() / total.masked_fill(total == 0, 1)


def _factor(rows: RowStatistics, grad_output: GradOutput) -> Tensor:
    factor = rows.table.buffer.new_ones(rows.checked_target.shape)
    if grad_output.values is not None:
        factor = factor * grad_output.values
    if grad_output.factor is not None:
        factor = factor * grad_output.factor
    return factor


def _own_gradient(
    scores: Tensor, table: RowTable, checked_target: Tensor, formula: RowFormula, factor: Tensor
) -> Tensor:
    """The gradient of the rows' own losses times `factor`, with respect to the capped scores."""
    classes = scores.shape[-1]
    a, b, k = (_column(line * factor * formula.scale, scores) for line in (table.a, table.b, table.k))
    log_sum = _column(table.log_sum, scores)
    if not formula.normalize:
        result = scores.new_zeros(scores.shape, dtype=a.dtype)
    elif is_on_xla(scores):  # with the forward pass's own exponential, the compiler would keep that in memory
        result = (_shifted(scores, table.maximum, formula.softcap, formula.scale) - log_sum).exp()
    else:
        result = _shifted(scores, table.maximum, formula.softcap, formula.scale).exp_()
        k = k * (-log_sum).exp()

    if is_on_xla(scores):
        result = result * k - b * class_mass(formula, classes, a) if formula.share else result * k
        return torch.where(_is_target(scores, checked_target), result - a, result)
    if formula.prior is not None:
        result.mul_(k).addcmul_(b, class_mass(formula, classes, a), value=-1)
    else:
        at_pad = result[..., formula.pad] * k[..., 0] if formula.pad >= 0 else None
        torch.addcmul(b * -formula.share, result, k, out=result)
        if at_pad is not None:
            result[..., formula.pad] = at_pad
    target = _column(checked_target, scores)
    return result.scatter_add_(-1, target.clamp(max=classes - 1), -a.masked_fill(target >= classes, 0))


def _to_scores(gradient: Tensor, scores: Tensor, checked_target: Tensor, softcap: float) -> Tensor:
    """Carry a gradient through the cap, round it, and clear the ignored rows."""
    if softcap:
        gradient *= cap_slope(scores.to(gradient.dtype), softcap)
    return gradient.to(scores.dtype).masked_fill_(_column(checked_target == scores.shape[-1], scores), 0)
