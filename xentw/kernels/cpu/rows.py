"""The kernels for scores whose classes lie side by side in memory. Lanes run along the classes."""

import math
from typing import NamedTuple

import numba
import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Lanes,
    Pointer,
    add_power,
    broadcast,
    exp2,
    if_equal,
    lane_numbers_from,
    larger,
    largest_of,
    load,
    multiply_add,
    prefetch,
    store,
    sum_of,
)
from xentw.kernels.cpu.launching import Factors, Fields, Formula, Layout, Positions, Scores, Worker, claim_task
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    Softmax,
    capped,
    capped_number,
    clear,
    factor_of,
    integers,
    is_plain,
    line,
    log2_probability,
    mass_from,
    out_row_of,
    own_gradient,
    peak_of,
    row_of,
    slopes_of,
    softmax_of,
)
from xentw.kernels.cpu.positions import finish, look_up


class _Sums(NamedTuple):
    """Over a block of classes. A distance is the maximum so far less a capped score."""

    exp: float  # of exp(-distance * scale)
    mass_distance: float
    mass: float


@inlined
def _block_sums(row: Pointer, start: int, end: int, top: float, formula: Formula) -> _Sums:
    exps = distances = masses = broadcast(0)
    decay = broadcast(-formula.scale * LOG2_E)
    if is_plain(start, end, formula):
        for c in range(start, start + BLOCK, LANES):
            prefetch(row, c + AHEAD)
            distance = top - load(row, c, LANES, 0)
            exps = add_power(exps, distance, decay)
            distances = multiply_add(formula.share, distance, distances)
        mass_distance = sum_of(distances if formula.share else broadcast(0))
        return _Sums(exp=sum_of(exps), mass_distance=mass_distance, mass=numba.float32(formula.share * BLOCK))
    for c in range(start, end, LANES):
        prefetch(row, c + AHEAD)
        distance = top - capped(load(row, c, end - c, -math.inf), formula.softcap).value
        exps = add_power(exps, distance, decay)
        if formula.share:
            mass = mass_from(c, end, formula)
            distances = multiply_add(mass, if_equal(mass, 0, 0, distance), distances)
            masses = masses + mass
    return _Sums(exp=sum_of(exps), mass_distance=sum_of(distances), mass=sum_of(masses))


@inlined
def _first_class_with(score: float, row: Pointer, start: int, end: int) -> int:
    """0 if no class in that range has it."""
    nearest = broadcast(-math.inf)  # classes are negated, so that the largest is the first
    for c in range(start, end, LANES):
        x = load(row, c, end - c, -math.inf)
        nearest = larger(if_equal(x, score, 0 - lane_numbers_from(c), nearest), nearest)
    first = -largest_of(nearest)
    return int(first) if first < end else 0


@compiled
def statistics(
    worker: Worker, of_layout: Fields, of_scores: Fields, of_positions: Fields, of_formula: Fields, finishes: bool
) -> None:
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    positions, formula = Positions(*of_positions), Formula(*of_formula)
    classes, table = layout.classes, scores.table
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        before = group * layout.positions
        look_up(before + first, before + last, table, layout, positions, formula)
        for position in range(first, last):
            index = before + position
            row = row_of(scores, group, position)
            y = integers(positions.checked_target)[index]
            length = 0 if y == classes else classes  # an ignored row is not read

            # Sums are float64 across blocks, relative to the maximum so far. They show a NaN, which `larger` drops.
            peak = top = LOWEST
            peak_block = 0
            exp_sum = mass_distance = mass = 0.0
            for block in range(0, length, BLOCK):
                end = min(classes, block + BLOCK)
                new_peak = peak_of(row, block, end, peak)
                if new_peak > peak or not block:
                    new_top = capped_number(new_peak, formula.softcap)
                    if block:
                        exp_sum *= math.exp((top - new_top) * formula.scale)
                        mass_distance += (new_top - top) * mass
                    peak, top, peak_block = new_peak, new_top, block
                sums = _block_sums(row, block, end, top, formula)
                exp_sum += sums.exp
                mass_distance += sums.mass_distance
                mass += sums.mass

            picked = capped_number(np.float64(sum_of(load(row, y, 1, 0))), formula.softcap) if y < classes else top
            line(table, lines.MAXIMUM, layout)[index] = top
            line(table, lines.LOG_SUM, layout)[index] = math.log(exp_sum)
            line(table, lines.TARGET_DISTANCE, layout)[index] = (top - picked) * formula.scale
            line(table, lines.MASS_DISTANCE, layout)[index] = mass_distance * formula.scale
            line(table, lines.MASS, layout)[index] = mass
            if positions.prediction:
                end = min(length, peak_block + BLOCK)
                integers(positions.prediction)[index] = _first_class_with(peak, row, peak_block, end)
        if finishes:
            finish(before + first, before + last, table, layout, positions, formula)


class _Extra(NamedTuple):
    """One row of an `ExtraGradientTable`."""

    softmax: Softmax
    k: Lanes
    tilt_per_bit: Lanes


@inlined
def _extra_of(table: int | None, index: int, layout: Layout, scale: float) -> _Extra | None:
    if table is None:
        return None
    return _Extra(
        softmax=softmax_of(table, lines.EXTRA_MAXIMUM, lines.EXTRA_LOG_SUM, index, layout, scale),
        k=broadcast(line(table, lines.EXTRA_K, layout)[index]),
        tilt_per_bit=broadcast(line(table, lines.EXTRA_TILT, layout)[index] / LOG2_E),
    )


@inlined
def _with_extra(own: Lanes, x: Lanes, extra: _Extra | None) -> Lanes:
    if extra is None:
        return own
    log2_q = log2_probability(x, extra.softmax)
    q = exp2(log2_q)
    return own + if_equal(q, 0, 0, q * multiply_add(extra.tilt_per_bit, log2_q, extra.k))


@compiled
def gradient(
    worker: Worker,
    of_layout: Fields,
    of_scores: Fields,
    of_factors: Fields,
    of_formula: Fields,
    extra_table: int | None,
    extra_scale: float,
) -> None:
    """Numba compiles one variant with an `ExtraGradientTable`, and one without."""
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    factors, formula = Factors(*of_factors), Formula(*of_formula)
    classes = layout.classes
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for position in range(first, last):
            index = group * layout.positions + position
            row, out = row_of(scores, group, position), out_row_of(scores, index)
            y = integers(factors.checked_target)[index]
            if y == classes:
                clear(out, classes)
                continue
            softmax = softmax_of(scores.table, lines.MAXIMUM, lines.LOG_SUM, index, layout, formula.scale)
            slopes = slopes_of(scores.table, index, factor_of(index, factors), layout, formula)
            extra = _extra_of(extra_table, index, layout, extra_scale)
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                if is_plain(block, end, formula) and formula.normalize and not block <= y < end:
                    smoothing = slopes.minus_b * formula.share
                    for c in range(block, block + BLOCK, LANES):
                        prefetch(row, c + AHEAD)
                        x = load(row, c, LANES, 0)
                        own = multiply_add(slopes.k, exp2(log2_probability(x, softmax)), smoothing)
                        store(out, c, LANES, _with_extra(own, x, extra))
                    continue
                for c in range(block, end, LANES):
                    x = slope = broadcast(1)
                    if formula.normalize or extra_table is not None:
                        prefetch(row, c + AHEAD)
                        x, slope = capped(load(row, c, classes - c, -math.inf), formula.softcap)
                    own = own_gradient(x, c, y, softmax, slopes, classes, formula)
                    store(out, c, classes - c, _with_extra(own, x, extra) * slope)
