"""The kernels for scores whose classes lie side by side in memory. Lanes run along the classes."""

import math
from typing import Any

import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Factors, Fields, Formula, Layout, Positions, Scores
from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import (
    LANES,
    add_power,
    broadcast,
    exp2,
    if_equal,
    lane_numbers_from,
    larger,
    largest_of,
    load,
    multiply_add,
    pointer,
    prefetch,
    store,
    sum_of,
)
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    Lanes,
    capped,
    factor_of,
    finish,
    inlined,
    integers,
    line,
    look_up,
    mass_from,
)
from xentw.kernels.cpu.threads import Worker, claim_task


@inlined
def row_of(scores: Scores, group: int, position: int) -> Any:
    offset = group * scores.group_stride + position * scores.stride
    return pointer(scores.address + offset * scores.size, scores.kind)


@inlined
def out_row_of(scores: Scores, index: int) -> Any:
    return pointer(scores.out + index * scores.out_stride * scores.size, scores.kind)


@inlined
def peak_of(row: Any, start: int, end: int, least: float) -> float:
    """The highest score in a block. Two chains, because each maximum waits for the one before it."""
    evens = odds = broadcast(least)
    c = start
    while c + 2 * LANES <= end:
        evens, odds = larger(load(row, c, LANES, 0), evens), larger(load(row, c + LANES, LANES, 0), odds)
        c += 2 * LANES
    for rest in range(c, end, LANES):
        evens = larger(load(row, rest, end - rest, -math.inf), evens)
    return np.float64(largest_of(larger(evens, odds)))


@inlined
def capped_number(x: float, softcap: float) -> float:
    return np.float64(largest_of(capped(broadcast(x), softcap)[0])) if softcap else x


@inlined
def clear(out: Any, classes: int) -> None:
    for c in range(0, classes, LANES):
        store(out, c, classes - c, broadcast(0))


@inlined
def is_plain(start: int, end: int, formula: Formula) -> bool:
    """Whether a block is whole, uncapped and of even mass, as most of a long row is. Its loop then has no branch."""
    return not (formula.prior or formula.softcap or start <= formula.pad < end or end - start < BLOCK)


@inlined
def _block_sums(row: Any, start: int, end: int, top: float, formula: Formula) -> tuple[Any, Any, Any]:
    """The sums of exp(-distance * scale), of mass * distance and of mass, where distance is `top` less a score."""
    exps = distances = masses = broadcast(0)
    decay = broadcast(-formula.scale * LOG2_E)
    if is_plain(start, end, formula):
        for c in range(start, start + BLOCK, LANES):
            prefetch(row, c + AHEAD)
            distance = top - load(row, c, LANES, 0)
            exps, distances = add_power(exps, distance, decay), multiply_add(formula.share, distance, distances)
        return sum_of(exps), sum_of(distances) if formula.share else np.float32(0), np.float32(formula.share * BLOCK)
    for c in range(start, end, LANES):
        prefetch(row, c + AHEAD)
        distance = top - capped(load(row, c, end - c, -math.inf), formula.softcap)[0]
        exps = add_power(exps, distance, decay)
        if formula.share:
            mass = mass_from(c, end, formula)
            distances, masses = multiply_add(mass, if_equal(mass, 0, 0, distance), distances), masses + mass
    return sum_of(exps), sum_of(distances), sum_of(masses)


@compiled
def statistics(
    worker: Worker, of_layout: Fields, of_scores: Fields, of_positions: Fields, of_formula: Fields, finishes: bool
) -> None:
    layout, scores, positions, formula = (
        Layout(*of_layout),
        Scores(*of_scores),
        Positions(*of_positions),
        Formula(*of_formula),
    )
    classes, table = layout.classes, scores.table
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        before = group * layout.positions
        look_up(before + first, before + last, table, layout, positions, formula)
        for position in range(first, last):
            index, row = before + position, row_of(scores, group, position)
            y = integers(positions.checked_target)[index]
            # Sums are float64 across blocks, relative to the maximum so far. They show a NaN, which `larger` drops.
            peak = top = LOWEST
            peak_block = 0
            exp_sum = spread = mass = 0.0
            for block in range(0, 0 if y == classes else classes, BLOCK):
                end = min(classes, block + BLOCK)
                new_peak = peak_of(row, block, end, peak)
                if new_peak > peak or not block:
                    new_top = capped_number(new_peak, formula.softcap)
                    if block:
                        exp_sum *= math.exp((top - new_top) * formula.scale)
                        spread += (new_top - top) * mass
                    peak, top, peak_block = new_peak, new_top, block
                sums = _block_sums(row, block, end, top, formula)
                exp_sum, spread, mass = exp_sum + sums[0], spread + sums[1], mass + sums[2]

            picked = capped_number(np.float64(sum_of(load(row, y, 1, 0))), formula.softcap) if y < classes else top
            line(table, lines.MAXIMUM, layout)[index], line(table, lines.LOG_SUM, layout)[index] = (
                top,
                math.log(exp_sum),
            )
            line(table, lines.TARGET_DISTANCE, layout)[index] = (top - picked) * formula.scale
            line(table, lines.MASS_DISTANCE, layout)[index], line(table, lines.MASS, layout)[index] = (
                spread * formula.scale,
                mass,
            )
            if positions.prediction:
                nearest = broadcast(-math.inf)  # indices are negated, so that the largest is the first
                for c in range(peak_block, 0 if y == classes else min(classes, peak_block + BLOCK), LANES):
                    x = load(row, c, classes - c, -math.inf)
                    nearest = larger(if_equal(x, peak, 0 - lane_numbers_from(c), nearest), nearest)
                integers(positions.prediction)[index] = -largest_of(nearest) if largest_of(nearest) > -classes else 0
        if finishes:
            finish(before + first, before + last, table, layout, positions, formula)


@inlined
def slopes_of(table: int, index: int, factor: float, layout: Layout, formula: Formula) -> tuple[Lanes, ...]:
    """What `own_gradient` needs of one row."""
    factor *= formula.scale
    return (
        broadcast(line(table, lines.MAXIMUM, layout)[index]),
        broadcast(line(table, lines.LOG_SUM, layout)[index] * -LOG2_E),
        broadcast(line(table, lines.A, layout)[index] * -factor),
        broadcast(line(table, lines.B, layout)[index] * -factor),
        broadcast(line(table, lines.K, layout)[index] * factor),
    )


@inlined
def own_gradient(x: Lanes, c: int, y: int, slopes: tuple[Lanes, ...], classes: int, formula: Formula) -> Lanes:
    """The gradient of a row's own loss, with respect to its capped scores from class `c` on."""
    top, shift, minus_a, minus_b, k = slopes
    value = minus_b * mass_from(c, classes, formula)
    softmax = exp2(multiply_add(x - top, formula.scale * LOG2_E, shift)) if formula.normalize else broadcast(0)
    value = multiply_add(k, softmax, value)
    if np.uint64(y - c) < np.uint64(LANES):
        value = if_equal(lane_numbers_from(c), y, value + minus_a, value)
    return value


@compiled
def gradient(worker: Worker, of_layout: Fields, of_scores: Fields, of_factors: Fields, of_formula: Fields) -> None:
    layout, scores, factors, formula = (
        Layout(*of_layout),
        Scores(*of_scores),
        Factors(*of_factors),
        Formula(*of_formula),
    )
    classes = layout.classes
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for position in range(first, last):
            index = group * layout.positions + position
            row, out, y = (
                row_of(scores, group, position),
                out_row_of(scores, index),
                integers(factors.checked_target)[index],
            )
            if y == classes:
                clear(out, classes)
                continue
            slopes = slopes_of(scores.table, index, factor_of(index, factors), layout, formula)
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                if is_plain(block, end, formula) and formula.normalize and not block <= y < end:
                    top, shift, _, minus_b, k = slopes
                    base, scale = minus_b * formula.share, broadcast(formula.scale * LOG2_E)
                    for c in range(block, block + BLOCK, LANES):
                        prefetch(row, c + AHEAD)
                        softmax = exp2(multiply_add(load(row, c, LANES, 0) - top, scale, shift))
                        store(out, c, LANES, multiply_add(k, softmax, base))
                    continue
                for c in range(block, end, LANES):
                    x = slope = broadcast(1)
                    if formula.normalize:
                        prefetch(row, c + AHEAD)
                        x, slope = capped(load(row, c, classes - c, -math.inf), formula.softcap)
                    store(out, c, classes - c, own_gradient(x, c, y, slopes, classes, formula) * slope)
