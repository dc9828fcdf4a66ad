"""The kernels for two rows at a time, `u` and `v`, with softmaxes `s` and `t`. Lanes run along the classes."""

import math
from typing import NamedTuple

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Lanes,
    Pointer,
    broadcast,
    exp2,
    if_equal,
    load,
    multiply_add,
    prefetch,
    store,
    sum_of,
)
from xentw.kernels.cpu.launching import Factors, Fields, Formula, Layout, PairShares, Scores, Worker, claim_task
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    capped,
    capped_number,
    clear,
    factor_of,
    integers,
    is_plain,
    line,
    log2_probability,
    out_row_of,
    own_gradient,
    peak_of,
    row_of,
    slopes_of,
    softmax_of,
)


class _Row(NamedTuple):
    scores: Pointer
    softcap: float
    top: float  # the highest capped score so far


class _Sums(NamedTuple):
    """Over a block: each row's exponentials, and those times the gap `v - u` between the shifted scores."""

    s: float
    t: float
    s_gap: float
    t_gap: float


class _Pull(NamedTuple):
    """Of the term `towards * KL(q, p) + away * KL(p, q)`, as the row of `p` sees it."""

    towards: Lanes
    away: Lanes
    away_kl: Lanes


@inlined
def _weigh(weight: float, loss: float) -> float:
    return weight * loss if weight or loss != loss else 0.0


@inlined
def _block_sums(first: _Row, second: _Row, start: int, length: int, scale: float) -> _Sums:
    ss = ts = s_gaps = t_gaps = broadcast(0)
    for step in range(0, length, LANES):
        c = start + step
        count = LANES if length == BLOCK else length - step
        prefetch(first.scores, c + AHEAD)
        prefetch(second.scores, c + AHEAD)
        u = capped(load(first.scores, c, count, -math.inf), first.softcap).value - first.top
        v = capped(load(second.scores, c, count, -math.inf), second.softcap).value - second.top
        s, t = exp2(u * (scale * LOG2_E)), exp2(v * (scale * LOG2_E))
        ss, ts = ss + s, ts + t
        t_gaps = multiply_add(t, if_equal(t, 0, 0, v - u), t_gaps)
        s_gaps = multiply_add(s, if_equal(s, 0, 0, v - u), s_gaps)
    return _Sums(s=sum_of(ss), t=sum_of(ts), s_gap=sum_of(s_gaps), t_gap=sum_of(t_gaps))


@compiled
def statistics(
    worker: Worker,
    of_layout: Fields,
    of_first: Fields,
    of_second: Fields,
    checked_target: int,
    table: int,
    of_formula: Fields,
    of_pair: Fields,
    finishes: bool,
) -> None:
    layout, first, second = Layout(*of_layout), Scores(*of_first), Scores(*of_second)
    formula, pair = Formula(*of_formula), PairShares(*of_pair)
    classes = layout.classes
    u_cap, v_cap = formula.softcap, pair.second_softcap
    while True:
        group, start, stop = claim_task(worker, layout)
        if start == stop:
            return
        for position in range(start, stop):
            index = group * layout.positions + position
            for number in range(lines.PAIR_HEIGHT):
                line(table, number, layout)[index] = 0
            if integers(checked_target)[index] == classes:
                continue
            u_row, v_row = row_of(first, group, position), row_of(second, group, position)
            u_peak = v_peak = LOWEST
            u_top, v_top = capped_number(LOWEST, u_cap), capped_number(LOWEST, v_cap)
            s_sum = t_sum = forward = reverse = 0.0
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                u_peak, v_peak = peak_of(u_row, block, end, u_peak), peak_of(v_row, block, end, v_peak)
                u_new, v_new = capped_number(u_peak, u_cap), capped_number(v_peak, v_cap)
                if u_new != u_top or v_new != v_top:
                    u_rise, v_rise = u_new - u_top, v_new - v_top
                    u_decay, v_decay = math.exp(-u_rise * pair.scale), math.exp(-v_rise * pair.scale)
                    forward = _weigh(v_decay, forward + t_sum * (u_rise - v_rise))
                    reverse = _weigh(u_decay, reverse + s_sum * (v_rise - u_rise))
                    s_sum, t_sum = s_sum * u_decay, t_sum * v_decay
                    u_top, v_top = u_new, v_new
                if end - block == BLOCK and not (u_cap or v_cap):  # as constants, these leave the loop no branch
                    u, v = _Row(scores=u_row, softcap=0.0, top=u_top), _Row(scores=v_row, softcap=0.0, top=v_top)
                    sums = _block_sums(u, v, block, BLOCK, pair.scale)
                else:
                    u, v = _Row(scores=u_row, softcap=u_cap, top=u_top), _Row(scores=v_row, softcap=v_cap, top=v_top)
                    sums = _block_sums(u, v, block, end - block, pair.scale)
                s_sum += sums.s
                t_sum += sums.t
                forward += sums.t_gap
                reverse -= sums.s_gap

            forward = forward * pair.scale / (t_sum if t_sum else 1.0)
            reverse = reverse * pair.scale / (s_sum if s_sum else 1.0)
            if finishes:
                gap = math.log(s_sum / t_sum) if s_sum and t_sum else math.nan
                forward, reverse = forward + gap, reverse - gap
                own = line(first.table, lines.LOSS, layout)[index]
                if pair.symmetric:
                    own += line(second.table, lines.LOSS, layout)[index]
                divergence = _weigh(pair.forward, forward) + _weigh(pair.reverse, reverse)
                divergence = _weigh(line(first.table, lines.WEIGHT, layout)[index], divergence)
                line(table, lines.DIVERGENCE, layout)[index] = divergence
                line(table, lines.LOSS, layout)[index] = _weigh(pair.own_share, own) + _weigh(pair.alpha, divergence)
            line(table, lines.FORWARD, layout)[index] = forward
            line(table, lines.REVERSE, layout)[index] = reverse
            line(table, lines.FIRST_MAXIMUM, layout)[index] = u_top
            line(table, lines.FIRST_LOG_SUM, layout)[index] = math.log(s_sum)
            line(table, lines.SECOND_MAXIMUM, layout)[index] = v_top
            line(table, lines.SECOND_LOG_SUM, layout)[index] = math.log(t_sum)


@inlined
def _pull_gradient(p: Lanes, q: Lanes, log2_ratio: Lanes, pull: _Pull) -> Lanes:
    share = p * pull.away
    surprise = if_equal(share, 0, 0, log2_ratio * math.log(2) - pull.away_kl)
    return multiply_add(share, surprise, (p - q) * pull.towards)


@compiled
def gradients(
    worker: Worker,
    of_layout: Fields,
    of_first: Fields,
    of_second: Fields,
    of_factors: Fields,
    table: int,
    of_formula: Fields,
    of_pair: Fields,
) -> None:
    layout, first, second = Layout(*of_layout), Scores(*of_first), Scores(*of_second)
    factors, formula, pair = Factors(*of_factors), Formula(*of_formula), PairShares(*of_pair)
    classes = layout.classes
    v_cap = pair.second_softcap
    v_table = second.table if pair.symmetric else first.table  # read, and then not used
    shares_softmaxes = formula.normalize and formula.scale == pair.scale and not v_cap
    while True:
        group, start, stop = claim_task(worker, layout)
        if start == stop:
            return
        for position in range(start, stop):
            index = group * layout.positions + position
            y = integers(factors.checked_target)[index]
            u_out, v_out = out_row_of(first, index), out_row_of(second, index)
            if y == classes:
                clear(u_out, classes)
                clear(v_out, classes if pair.symmetric else 0)
                continue
            u_row, v_row = row_of(first, group, position), row_of(second, group, position)
            factor = math.nan if math.isnan(line(table, lines.LOSS, layout)[index]) else factor_of(index, factors)

            u_softmax = softmax_of(first.table, lines.MAXIMUM, lines.LOG_SUM, index, layout, formula.scale)
            v_softmax = softmax_of(v_table, lines.MAXIMUM, lines.LOG_SUM, index, layout, formula.scale)
            u_slopes = slopes_of(first.table, index, factor * pair.own_share, layout, formula)
            v_slopes = slopes_of(v_table, index, factor * pair.own_share, layout, formula)

            s_softmax = softmax_of(table, lines.FIRST_MAXIMUM, lines.FIRST_LOG_SUM, index, layout, pair.scale)
            t_softmax = softmax_of(table, lines.SECOND_MAXIMUM, lines.SECOND_LOG_SUM, index, layout, pair.scale)
            share = factor * pair.alpha * pair.scale * line(first.table, lines.WEIGHT, layout)[index]
            forward, reverse = broadcast(share * pair.forward), broadcast(share * pair.reverse)
            u_pull = _Pull(towards=forward, away=reverse, away_kl=broadcast(line(table, lines.REVERSE, layout)[index]))
            v_pull = _Pull(towards=reverse, away=forward, away_kl=broadcast(line(table, lines.FORWARD, layout)[index]))

            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                # Most of a long row: the pair's softmaxes are the rows' own, and there is no target, pad or cap.
                if is_plain(block, end, formula) and shares_softmaxes and not block <= y < end:
                    u_smoothing, v_smoothing = u_slopes.minus_b * formula.share, v_slopes.minus_b * formula.share
                    for c in range(block, block + BLOCK, LANES):
                        prefetch(u_row, c + AHEAD)
                        prefetch(v_row, c + AHEAD)
                        log_s = log2_probability(load(u_row, c, LANES, 0), s_softmax)
                        log_t = log2_probability(load(v_row, c, LANES, 0), t_softmax)
                        s, t = exp2(log_s), exp2(log_t)
                        own = multiply_add(u_slopes.k, s, u_smoothing)
                        store(u_out, c, LANES, _pull_gradient(s, t, log_s - log_t, u_pull) + own)
                        if pair.symmetric:
                            own = multiply_add(v_slopes.k, t, v_smoothing)
                            store(v_out, c, LANES, _pull_gradient(t, s, log_t - log_s, v_pull) + own)
                    continue
                for c in range(block, end, LANES):
                    prefetch(u_row, c + AHEAD)
                    prefetch(v_row, c + AHEAD)
                    u = capped(load(u_row, c, classes - c, -math.inf), formula.softcap)
                    v = capped(load(v_row, c, classes - c, -math.inf), v_cap)
                    log_s, log_t = log2_probability(u.value, s_softmax), log2_probability(v.value, t_softmax)
                    s, t = exp2(log_s), exp2(log_t)
                    own = own_gradient(u.value, c, y, u_softmax, u_slopes, classes, formula)
                    store(u_out, c, classes - c, (_pull_gradient(s, t, log_s - log_t, u_pull) + own) * u.slope)
                    if pair.symmetric:
                        own = own_gradient(v.value, c, y, v_softmax, v_slopes, classes, formula)
                        store(v_out, c, classes - c, (_pull_gradient(t, s, log_t - log_s, v_pull) + own) * v.slope)
