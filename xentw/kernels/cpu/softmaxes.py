"""The kernels for a softmax apart from the loss's: its statistics, and its part in a gradient."""

import math
from typing import NamedTuple

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Fields, Formula, Layout, Scores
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
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    Softmax,
    capped,
    capped_number,
    clear,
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
from xentw.kernels.cpu.threads import Worker, claim_task


class _Sums(NamedTuple):
    """Over a block of classes. A distance is the maximum so far less a capped score."""

    exp: float  # of exp(-distance * scale)
    exp_distance: float  # of that times the distance


@inlined
def _block_sums(row: Pointer, start: int, length: int, top: float, softcap: float, scale: float) -> _Sums:
    exps = exp_distances = broadcast(0)
    for step in range(0, length, LANES):
        c = start + step
        count = LANES if length == BLOCK else length - step
        prefetch(row, c + AHEAD)
        distance = top - capped(load(row, c, count, -math.inf), softcap).value
        power = exp2(distance * (-scale * LOG2_E))
        exps = exps + power
        exp_distances = multiply_add(power, if_equal(power, 0, 0, distance), exp_distances)
    return _Sums(exp=sum_of(exps), exp_distance=sum_of(exp_distances))


@compiled
def statistics(
    worker: Worker, of_layout: Fields, of_scores: Fields, checked_target: int, softcap: float, scale: float
) -> None:
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    classes, table = layout.classes, scores.table
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for index in range(first, last):
            if integers(checked_target)[index] == classes:
                for number in range(lines.SOFTMAX_HEIGHT):
                    line(table, number, layout)[index] = 0
                continue
            row = row_of(scores, group, index)
            peak, top = LOWEST, capped_number(LOWEST, softcap)
            exp_sum = exp_distance = 0.0
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                new_peak = peak_of(row, block, end, peak)
                if new_peak > peak:
                    new_top = capped_number(new_peak, softcap)
                    decay = math.exp((top - new_top) * scale)
                    exp_distance = (exp_distance + exp_sum * (new_top - top)) * decay
                    exp_sum *= decay
                    peak, top = new_peak, new_top
                if end - block == BLOCK and not softcap:  # as constants, these leave the loop no branch
                    sums = _block_sums(row, block, BLOCK, top, 0.0, scale)
                else:
                    sums = _block_sums(row, block, end - block, top, softcap, scale)
                exp_sum += sums.exp
                exp_distance += sums.exp_distance

            log_sum = math.log(exp_sum)
            line(table, lines.SOFTMAX_MAXIMUM, layout)[index] = top
            line(table, lines.SOFTMAX_LOG_SUM, layout)[index] = log_sum
            line(table, lines.ENTROPY, layout)[index] = log_sum + scale * exp_distance / exp_sum if exp_sum else 0.0


@inlined
def _extra_part(x: Lanes, softmax: Softmax, k: Lanes, tilt_per_bit: Lanes) -> Lanes:
    log2_q = log2_probability(x, softmax)
    q = exp2(log2_q)
    return if_equal(q, 0, 0, q * multiply_add(tilt_per_bit, log2_q, k))


@compiled
def extended_gradient(
    worker: Worker,
    of_layout: Fields,
    of_scores: Fields,
    checked_target: int,
    of_formula: Fields,
    extra: int,
    extra_scale: float,
) -> None:
    layout, scores, formula = Layout(*of_layout), Scores(*of_scores), Formula(*of_formula)
    classes = layout.classes
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for index in range(first, last):
            row, out = row_of(scores, group, index), out_row_of(scores, index)
            y = integers(checked_target)[index]
            if y == classes:
                clear(out, classes)
                continue
            softmax = softmax_of(scores.table, lines.MAXIMUM, lines.LOG_SUM, index, layout, formula.scale)
            slopes = slopes_of(scores.table, index, 1.0, layout, formula)
            extra_softmax = softmax_of(extra, lines.EXTRA_MAXIMUM, lines.EXTRA_LOG_SUM, index, layout, extra_scale)
            k = broadcast(line(extra, lines.EXTRA_K, layout)[index])
            tilt_per_bit = broadcast(line(extra, lines.EXTRA_TILT, layout)[index] / LOG2_E)
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                if is_plain(block, end, formula) and formula.normalize and not block <= y < end:
                    smoothing = slopes.minus_b * formula.share
                    for c in range(block, block + BLOCK, LANES):
                        prefetch(row, c + AHEAD)
                        x = load(row, c, LANES, 0)
                        own = multiply_add(slopes.k, exp2(log2_probability(x, softmax)), smoothing)
                        store(out, c, LANES, own + _extra_part(x, extra_softmax, k, tilt_per_bit))
                    continue
                for c in range(block, end, LANES):
                    prefetch(row, c + AHEAD)
                    x, slope = capped(load(row, c, classes - c, -math.inf), formula.softcap)
                    own = own_gradient(x, c, y, softmax, slopes, classes, formula)
                    store(out, c, classes - c, (own + _extra_part(x, extra_softmax, k, tilt_per_bit)) * slope)
