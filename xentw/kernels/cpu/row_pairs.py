"""The kernels for two rows of scores at a time. Lanes run along the classes."""

import math
from typing import Any

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Factors, Fields, Formula, Layout, PairShares, Scores
from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import LANES, broadcast, exp2, if_equal, load, multiply_add, prefetch, store, sum_of
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    Lanes,
    capped,
    factor_of,
    inlined,
    integers,
    line,
)
from xentw.kernels.cpu.rows import capped_number, clear, is_plain, out_row_of, own_gradient, peak_of, row_of, slopes_of
from xentw.kernels.cpu.threads import Worker, claim_task


@inlined
def _weigh(weight: float, loss: float) -> float:
    return weight * loss if weight or loss != loss else 0.0


@inlined
def _block_sums(
    u_row: Any,
    v_row: Any,
    start: int,
    length: int,
    u_top: float,
    v_top: float,
    u_cap: float,
    v_cap: float,
    pair: PairShares,
) -> tuple[Lanes, ...]:
    """Each row's exponentials, and those times the gap between the rows."""
    ss = ts = forwards = reverses = broadcast(0)
    for step in range(0, length, LANES):
        c, count = start + step, LANES if length == BLOCK else length - step
        prefetch(u_row, c + AHEAD)
        prefetch(v_row, c + AHEAD)
        u = capped(load(u_row, c, count, -math.inf), u_cap)[0] - u_top
        v = capped(load(v_row, c, count, -math.inf), v_cap)[0] - v_top
        s, t = exp2(u * (pair.scale * LOG2_E)), exp2(v * (pair.scale * LOG2_E))
        ss, ts = ss + s, ts + t
        forwards = multiply_add(t, if_equal(t, 0, 0, v - u), forwards)
        reverses = multiply_add(s, if_equal(s, 0, 0, v - u), reverses)
    return ss, ts, forwards, reverses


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
    layout, first, second, formula, pair = (
        Layout(*of_layout),
        Scores(*of_first),
        Scores(*of_second),
        Formula(*of_formula),
        PairShares(*of_pair),
    )
    classes, second_cap = layout.classes, formula.softcap if pair.symmetric else 0.0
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
            u_top, v_top = capped_number(LOWEST, formula.softcap), capped_number(LOWEST, second_cap)
            s_sum = t_sum = forward = reverse = 0.0
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                u_peak, v_peak = peak_of(u_row, block, end, u_peak), peak_of(v_row, block, end, v_peak)
                u_new, v_new = capped_number(u_peak, formula.softcap), capped_number(v_peak, second_cap)
                if u_new != u_top or v_new != v_top:
                    u_rise, v_rise = u_new - u_top, v_new - v_top
                    u_decay, v_decay = math.exp(-u_rise * pair.scale), math.exp(-v_rise * pair.scale)
                    forward = _weigh(v_decay, forward + t_sum * (u_rise - v_rise))
                    reverse = _weigh(u_decay, reverse + s_sum * (v_rise - u_rise))
                    s_sum, t_sum, u_top, v_top = s_sum * u_decay, t_sum * v_decay, u_new, v_new
                if end - block == BLOCK and not formula.softcap:  # as constants, these leave the loop no branch
                    ss, ts, forwards, reverses = _block_sums(u_row, v_row, block, BLOCK, u_top, v_top, 0.0, 0.0, pair)
                else:
                    sums = _block_sums(
                        u_row, v_row, block, end - block, u_top, v_top, formula.softcap, second_cap, pair
                    )
                    ss, ts, forwards, reverses = sums
                s_sum, t_sum = s_sum + sum_of(ss), t_sum + sum_of(ts)
                forward, reverse = forward + sum_of(forwards), reverse - sum_of(reverses)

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
            line(table, lines.FORWARD, layout)[index], line(table, lines.REVERSE, layout)[index] = forward, reverse
            line(table, lines.FIRST_MAXIMUM, layout)[index], line(table, lines.FIRST_LOG_SUM, layout)[index] = (
                u_top,
                math.log(s_sum),
            )
            line(table, lines.SECOND_MAXIMUM, layout)[index] = v_top
            line(table, lines.SECOND_LOG_SUM, layout)[index] = math.log(t_sum)


@inlined
def _pull(p: Lanes, q: Lanes, log_ratio: Lanes, towards: Lanes, away: Lanes, divergence: Lanes) -> Lanes:
    """The gradient of `towards * KL(q, p) + away * KL(p, q)` for the scores of `p`. `log_ratio` is in bits."""
    share = p * away
    return multiply_add(share, if_equal(share, 0, 0, log_ratio * math.log(2) - divergence), (p - q) * towards)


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
    classes, second_cap = layout.classes, formula.softcap if pair.symmetric else 0.0
    while True:
        group, start, stop = claim_task(worker, layout)
        if start == stop:
            return
        for position in range(start, stop):
            index = group * layout.positions + position
            y, u_out, v_out = (
                integers(factors.checked_target)[index],
                out_row_of(first, index),
                out_row_of(second, index),
            )
            if y == classes:
                clear(u_out, classes)
                clear(v_out, classes if pair.symmetric else 0)
                continue
            u_row, v_row = row_of(first, group, position), row_of(second, group, position)
            factor = math.nan if math.isnan(line(table, lines.LOSS, layout)[index]) else factor_of(index, factors)
            u_slopes = slopes_of(first.table, index, factor * pair.own_share, layout, formula)
            v_slopes = slopes_of(
                second.table if pair.symmetric else first.table, index, factor * pair.own_share, layout, formula
            )
            share = factor * pair.alpha * pair.scale * line(first.table, lines.WEIGHT, layout)[index]
            forward_share, reverse_share = broadcast(share * pair.forward), broadcast(share * pair.reverse)
            forward = broadcast(line(table, lines.FORWARD, layout)[index])
            reverse = broadcast(line(table, lines.REVERSE, layout)[index])
            u_top, u_shift = (
                line(table, lines.FIRST_MAXIMUM, layout)[index],
                line(table, lines.FIRST_LOG_SUM, layout)[index] * -LOG2_E,
            )
            v_top = line(table, lines.SECOND_MAXIMUM, layout)[index]
            v_shift = line(table, lines.SECOND_LOG_SUM, layout)[index] * -LOG2_E
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                # Most of a long row: the pair's softmaxes are the rows' own, and there is no target, pad or cap.
                if (
                    is_plain(block, end, formula)
                    and formula.normalize
                    and formula.scale == pair.scale
                    and not block <= y < end
                ):
                    u_base, v_base = u_slopes[3] * formula.share, v_slopes[3] * formula.share
                    for c in range(block, block + BLOCK, LANES):
                        prefetch(u_row, c + AHEAD)
                        prefetch(v_row, c + AHEAD)
                        log_s = multiply_add(load(u_row, c, LANES, 0) - u_top, pair.scale * LOG2_E, u_shift)
                        log_t = multiply_add(load(v_row, c, LANES, 0) - v_top, pair.scale * LOG2_E, v_shift)
                        s, t = exp2(log_s), exp2(log_t)
                        value = _pull(s, t, log_s - log_t, forward_share, reverse_share, reverse)
                        store(u_out, c, LANES, value + multiply_add(u_slopes[4], s, u_base))
                        if pair.symmetric:
                            value = _pull(t, s, log_t - log_s, reverse_share, forward_share, forward)
                            store(v_out, c, LANES, value + multiply_add(v_slopes[4], t, v_base))
                    continue
                for c in range(block, end, LANES):
                    prefetch(u_row, c + AHEAD)
                    prefetch(v_row, c + AHEAD)
                    u, u_slope = capped(load(u_row, c, classes - c, -math.inf), formula.softcap)
                    v, v_slope = capped(load(v_row, c, classes - c, -math.inf), second_cap)
                    log_s = multiply_add(u - u_top, pair.scale * LOG2_E, u_shift)
                    log_t = multiply_add(v - v_top, pair.scale * LOG2_E, v_shift)
                    s, t = exp2(log_s), exp2(log_t)
                    value = _pull(s, t, log_s - log_t, forward_share, reverse_share, reverse)
                    store(u_out, c, classes - c, (value + own_gradient(u, c, y, u_slopes, classes, formula)) * u_slope)
                    if pair.symmetric:
                        value = _pull(t, s, log_t - log_s, reverse_share, forward_share, forward)
                        store(
                            v_out, c, classes - c, (value + own_gradient(v, c, y, v_slopes, classes, formula)) * v_slope
                        )
