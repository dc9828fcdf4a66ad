"""The CPU kernels' work on one number a position. Lanes run along the positions."""

import math

import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import LANES, broadcast, if_equal, if_greater, load, multiply_add, store, sum_of
from xentw.kernels.cpu.launching import Formula, Layout, Positions
from xentw.kernels.cpu.pieces import BLOCK, floats, integers, line, weigh


@inlined
def look_up(first: int, last: int, table: int, layout: Layout, positions: Positions, formula: Formula) -> None:
    """Write each position's checked target, and leave its class weight in the table's line of weights."""
    checked_target = integers(positions.checked_target)
    weight = line(table, lines.WEIGHT, layout)
    for index in range(first, last):
        y = integers(positions.target)[index]
        if y == formula.ignore_index:
            checked_target[index] = layout.classes
            weight[index] = 0
        elif 0 <= y < layout.classes:
            checked_target[index] = y
            weight[index] = floats(formula.class_weight)[y] if formula.class_weight else 1.0
        else:
            checked_target[index] = layout.classes + 1
            weight[index] = 0


@inlined
def finish(first: int, last: int, table: int, layout: Layout, positions: Positions, formula: Formula) -> None:
    """Turn the table of a shard that covers every class into the rows' own, in place."""
    ignored = layout.classes
    for index in range(first, last, LANES):
        count = last - index
        y = load(integers(positions.checked_target), index, count, 0)
        maximum = load(line(table, lines.MAXIMUM, layout), index, count, 0)
        log_sum = load(line(table, lines.LOG_SUM, layout), index, count, 0)
        mass = load(line(table, lines.MASS, layout), index, count, 0)
        class_weight = load(line(table, lines.WEIGHT, layout), index, count, 0)
        position_weight = load(floats(positions.weight), index, count, 0) if positions.weight else broadcast(1)

        if not formula.normalize:
            log_sum = if_equal(log_sum, log_sum, 0 - maximum, log_sum)
        log_sum = if_greater(y, ignored, math.nan, log_sum)
        log_sum = if_greater(0, position_weight, math.nan, log_sum)
        log_sum = if_greater(0, class_weight, math.nan, log_sum)
        nll = load(line(table, lines.TARGET_DISTANCE, layout), index, count, 0) + log_sum
        smoothing = multiply_add(log_sum, mass, load(line(table, lines.MASS_DISTANCE, layout), index, count, 0))

        weight = position_weight * class_weight
        a = weight * formula.confidence
        b = weight if formula.weighs_smoothing else position_weight
        if formula.divides_by_mass:
            b = b * formula.share / if_equal(mass, 0, 1, mass)
        k = if_equal(nll, nll, multiply_add(b, mass, a), nll)
        loss = weigh(a, nll) + weigh(b, smoothing)

        store(line(table, lines.LOSS, layout), index, count, if_equal(y, ignored, 0, loss))
        store(line(table, lines.WEIGHT, layout), index, count, if_equal(y, ignored, 0, weight))
        store(line(table, lines.NLL, layout), index, count, if_equal(y, ignored, 0, nll))
        store(line(table, lines.MAXIMUM, layout), index, count, if_equal(y, ignored, 0, maximum))
        store(line(table, lines.LOG_SUM, layout), index, count, if_equal(y, ignored, 0, log_sum))
        store(line(table, lines.A, layout), index, count, if_equal(y, ignored, 0, a))
        store(line(table, lines.B, layout), index, count, if_equal(y, ignored, 0, b))
        store(line(table, lines.K, layout), index, count, if_equal(y, ignored, 0, k))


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
def mean(losses: int, rows: int, count: int, denominator: int, result: int) -> float:
    """Writes the mean to `result`, and returns the reciprocal of its divisor."""
    total = _total(losses + 4 * lines.LOSS * count, count)
    divisor = np.float64(floats(denominator)[0]) if denominator else _total(rows + 4 * lines.WEIGHT * count, count)
    floats(result)[0] = total / divisor if divisor or total != total else 0.0
    return 1 / divisor if divisor else 0.0


@compiled
def is_sound(address: int, length: int) -> bool:
    faults = broadcast(0)
    for index in range(0, length, LANES):
        x = load(floats(address), index, length - index, 0)
        faults = if_greater(math.inf, x, if_greater(0, x, 1, faults), 1)
    return not sum_of(faults)
