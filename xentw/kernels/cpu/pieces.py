"""What the CPU kernels share: the formulas on lanes, and the work on one number a position."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Factors, Formula, Layout, Positions
from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import (
    LANES,
    broadcast,
    exp2,
    if_equal,
    if_greater,
    lane_numbers_from,
    larger,
    load,
    multiply_add,
    pointer,
    store,
    sum_of,
)

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)  # a finite first maximum, so that blocks of -inf give no inf - inf
BLOCK = 1024  # classes that are summed in float32, and that stay in the first-level cache for a second reading
AHEAD = 3 * BLOCK  # how far ahead of the arithmetic scores are fetched

Lanes = Any
inlined = register_jitable(forceinline=True, _nrt=False, error_model="numpy")


@inlined
def floats(address: int) -> Any:
    return pointer(address, np.float32(0))


@inlined
def integers(address: int) -> Any:
    return pointer(address, np.int64(0))


@inlined
def line(table: int, number: int, layout: Layout) -> Any:
    return floats(table + 4 * number * layout.groups * layout.positions)


@inlined
def weigh(weight: Lanes, loss: Lanes) -> Lanes:
    return if_equal(weight, 0, if_equal(loss, loss, 0, loss), weight * loss)


@inlined
def capped(x: Lanes, softcap: float) -> tuple[Lanes, Lanes]:
    """The capped scores, and the cap's slope."""
    if not softcap:
        return x, broadcast(1)
    z = x * (1 / softcap)
    size = larger(0 - z, z)
    decay, square = exp2(size * (-2 * LOG2_E)), z * z
    # Near 0, where 1 - decay cancels, Lambert's continued fraction takes over.
    near_top = z * multiply_add(square + 105, square, 945)
    near_bottom = multiply_add(multiply_add(square, 15, 420), square, 945)
    top = if_greater(size, 0.625, if_greater(z, 0, 1 - decay, decay - 1), near_top)
    tanh = top / if_greater(size, 0.625, 1 + decay, near_bottom)
    return if_equal(x, -math.inf, x, if_equal(x, math.inf, math.nan, tanh * softcap)), 1 - tanh * tanh


@inlined
def mass_from(c: int, classes: int, formula: Formula) -> Lanes:
    """The mass of the classes from `c` on."""
    mass = broadcast(formula.share)
    if formula.prior:
        mass = mass * load(floats(formula.prior), c, classes - c, 0)
    elif classes - c < LANES:
        mass = if_greater(classes, lane_numbers_from(c), mass, 0)
    if np.uint64(formula.pad - c) < np.uint64(LANES):
        mass = if_equal(lane_numbers_from(c), formula.pad, 0, mass)
    return mass


@inlined
def mass_of(c: int, formula: Formula) -> np.float32:
    return np.float32(0.0 if c == formula.pad else formula.share * (floats(formula.prior)[c] if formula.prior else 1.0))


@inlined
def factor_of(index: int, factors: Factors) -> float:
    return factors.common * (floats(factors.values)[index] if factors.values else 1.0)


@inlined
def look_up(first: int, last: int, table: int, layout: Layout, positions: Positions, formula: Formula) -> None:
    """Write each position's checked_target, and leave its class weight in the line WEIGHT."""
    target, checked_target, weight = (
        integers(positions.target),
        integers(positions.checked_target),
        line(table, lines.WEIGHT, layout),
    )
    for index in range(first, last):
        y = target[index]
        known = 0 <= y < layout.classes
        checked_target[index] = layout.classes if y == formula.ignore_index else y if known else layout.classes + 1
        weight[index] = (floats(formula.class_weight)[y] if formula.class_weight else 1.0) if known else 0.0


@inlined
def finish(first: int, last: int, table: int, layout: Layout, positions: Positions, formula: Formula) -> None:
    """Turn a partial table into the whole one."""
    for index in range(first, last, LANES):
        count = last - index
        y = load(integers(positions.checked_target), index, count, 0)
        maximum = load(line(table, lines.MAXIMUM, layout), index, count, 0)
        log_sum = load(line(table, lines.LOG_SUM, layout), index, count, 0)
        mass = load(line(table, lines.MASS, layout), index, count, 0)
        if not formula.normalize:
            log_sum = if_equal(log_sum, log_sum, 0 - maximum, log_sum)
        position_weight = load(floats(positions.weight), index, count, 0) if positions.weight else broadcast(1)
        class_weight = load(line(table, lines.WEIGHT, layout), index, count, 0)
        log_sum = if_greater(y, layout.classes, math.nan, log_sum)
        log_sum = if_greater(0, position_weight, math.nan, if_greater(0, class_weight, math.nan, log_sum))
        nll = load(line(table, lines.TARGET_DISTANCE, layout), index, count, 0) + log_sum
        smooth = multiply_add(log_sum, mass, load(line(table, lines.MASS_DISTANCE, layout), index, count, 0))
        weight = position_weight * class_weight
        a, b = weight * formula.confidence, weight if formula.weighs_smoothing else position_weight
        if formula.divides_by_mass:
            b = b * formula.share / if_equal(mass, 0, 1, mass)
        loss, k = weigh(a, nll) + weigh(b, smooth), if_equal(nll, nll, multiply_add(b, mass, a), nll)
        store(line(table, lines.LOSS, layout), index, count, if_equal(y, layout.classes, 0, loss))
        store(line(table, lines.WEIGHT, layout), index, count, if_equal(y, layout.classes, 0, weight))
        store(line(table, lines.NLL, layout), index, count, if_equal(y, layout.classes, 0, nll))
        store(line(table, lines.MAXIMUM, layout), index, count, if_equal(y, layout.classes, 0, maximum))
        store(line(table, lines.LOG_SUM, layout), index, count, if_equal(y, layout.classes, 0, log_sum))
        store(line(table, lines.A, layout), index, count, if_equal(y, layout.classes, 0, a))
        store(line(table, lines.B, layout), index, count, if_equal(y, layout.classes, 0, b))
        store(line(table, lines.K, layout), index, count, if_equal(y, layout.classes, 0, k))


@inlined
def _total(address: int, length: int) -> float:
    total = 0.0
    for block in range(0, length, BLOCK):
        sums = broadcast(0)
        for index in range(block, min(length, block + BLOCK), LANES):
            sums = sums + load(floats(address), index, min(length - index, LANES), 0)
        total += sum_of(sums)
    return total


@compiled
def mean(whole_table: int, table: int, count: int, denominator: int, result: int) -> float:
    total = _total(whole_table + 4 * lines.LOSS * count, count)
    divisor = np.float64(floats(denominator)[0]) if denominator else _total(table + 4 * lines.WEIGHT * count, count)
    floats(result)[0] = total / divisor if divisor or total != total else 0.0
    return 1 / divisor if divisor else 0.0


@compiled
def is_sound(address: int, length: int) -> bool:
    faults = broadcast(0)
    for index in range(0, length, LANES):
        x = load(floats(address), index, length - index, 0)
        faults = if_greater(math.inf, x, if_greater(0, x, 1, faults), 1)
    return not sum_of(faults)
