"""The formulas on lanes, and the walks along a row, that the CPU kernels share."""

import math
from typing import NamedTuple

import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Lanes,
    Pointer,
    broadcast,
    exp2,
    if_equal,
    if_greater,
    lane_numbers_from,
    larger,
    largest_of,
    load,
    multiply_add,
    pointer,
    store,
)
from xentw.kernels.cpu.launching import Factors, Formula, Layout, Scores

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)  # a finite first maximum, so that blocks of -inf give no inf - inf
BLOCK = 1024  # classes that are summed in float32, and that stay in the first-level cache for a second reading
AHEAD = 3 * BLOCK  # how far ahead of the arithmetic scores are fetched


class Capped(NamedTuple):
    value: Lanes
    slope: Lanes


class Softmax(NamedTuple):
    """Of one row. The base-2 logarithm of a probability is `(capped score - top) * scale + shift`."""

    top: Lanes
    scale: Lanes
    shift: Lanes


class Slopes(NamedTuple):
    """A row's `a`, `b` and `k`, each times the upstream gradient and the scale."""

    minus_a: Lanes
    minus_b: Lanes
    k: Lanes


@inlined
def floats(address: int) -> Pointer:
    return pointer(address, np.float32(0))


@inlined
def integers(address: int) -> Pointer:
    return pointer(address, np.int64(0))


@inlined
def line(table: int, number: int, layout: Layout) -> Pointer:
    return floats(table + 4 * number * layout.groups * layout.positions)


@inlined
def row_of(scores: Scores, group: int, position: int) -> Pointer:
    offset = group * scores.group_stride + position * scores.stride
    return pointer(scores.address + offset * scores.size, scores.kind)


@inlined
def out_row_of(scores: Scores, index: int) -> Pointer:
    return pointer(scores.out + index * scores.out_stride * scores.size, scores.kind)


@inlined
def clear(out: Pointer, classes: int) -> None:
    for c in range(0, classes, LANES):
        store(out, c, classes - c, broadcast(0))


@inlined
def weigh(weight: Lanes, loss: Lanes) -> Lanes:
    return if_equal(weight, 0, if_equal(loss, loss, 0, loss), weight * loss)


@inlined
def capped(x: Lanes, softcap: float) -> Capped:
    if not softcap:
        return Capped(value=x, slope=broadcast(1))
    z = x * (1 / softcap)
    size = larger(0 - z, z)
    decay, square = exp2(size * (-2 * LOG2_E)), z * z
    # Near 0, where 1 - decay cancels, Lambert's continued fraction takes over.
    near_top = z * multiply_add(square + 105, square, 945)
    near_bottom = multiply_add(multiply_add(square, 15, 420), square, 945)
    top = if_greater(size, 0.625, if_greater(z, 0, 1 - decay, decay - 1), near_top)
    tanh = top / if_greater(size, 0.625, 1 + decay, near_bottom)
    value = if_equal(x, -math.inf, x, if_equal(x, math.inf, math.nan, tanh * softcap))
    return Capped(value=value, slope=1 - tanh * tanh)


@inlined
def capped_number(x: float, softcap: float) -> float:
    return np.float64(largest_of(capped(broadcast(x), softcap).value)) if softcap else x


@inlined
def peak_of(row: Pointer, start: int, end: int, least: float) -> float:
    """The highest score in a block. Two chains, because each maximum waits for the one before it."""
    evens = odds = broadcast(least)
    c = start
    while c + 2 * LANES <= end:
        evens = larger(load(row, c, LANES, 0), evens)
        odds = larger(load(row, c + LANES, LANES, 0), odds)
        c += 2 * LANES
    for rest in range(c, end, LANES):
        evens = larger(load(row, rest, end - rest, -math.inf), evens)
    return np.float64(largest_of(larger(evens, odds)))


@inlined
def is_plain(start: int, end: int, formula: Formula) -> bool:
    """Whether a block is whole, uncapped and of even mass, as most of a long row is. Its loop then has no branch."""
    return not (formula.prior or formula.softcap or start <= formula.pad < end or end - start < BLOCK)


@inlined
def is_in_lanes(chosen: int, c: int) -> bool:
    """Whether a class is among those that the lanes hold from `c` on."""
    return bool(np.uint64(chosen - c) < np.uint64(LANES))


@inlined
def mass_from(c: int, classes: int, formula: Formula) -> Lanes:
    """The mass of the classes from `c` on."""
    mass = broadcast(formula.share)
    if formula.prior:
        mass = mass * load(floats(formula.prior), c, classes - c, 0)
    elif classes - c < LANES:
        mass = if_greater(classes, lane_numbers_from(c), mass, 0)
    if is_in_lanes(formula.pad, c):
        mass = if_equal(lane_numbers_from(c), formula.pad, 0, mass)
    return mass


@inlined
def factor_of(index: int, factors: Factors) -> float:
    return factors.common * (floats(factors.values)[index] if factors.values else 1.0)


@inlined
def softmax_of(table: int, maximum_line: int, log_sum_line: int, index: int, layout: Layout, scale: float) -> Softmax:
    return Softmax(
        top=broadcast(line(table, maximum_line, layout)[index]),
        scale=broadcast(scale * LOG2_E),
        shift=broadcast(line(table, log_sum_line, layout)[index] * -LOG2_E),
    )


@inlined
def log2_probability(x: Lanes, softmax: Softmax) -> Lanes:
    return multiply_add(x - softmax.top, softmax.scale, softmax.shift)


@inlined
def slopes_of(table: int, index: int, factor: float, layout: Layout, formula: Formula) -> Slopes:
    factor *= formula.scale
    return Slopes(
        minus_a=broadcast(line(table, lines.A, layout)[index] * -factor),
        minus_b=broadcast(line(table, lines.B, layout)[index] * -factor),
        k=broadcast(line(table, lines.K, layout)[index] * factor),
    )


@inlined
def own_gradient(x: Lanes, c: int, y: int, softmax: Softmax, slopes: Slopes, classes: int, formula: Formula) -> Lanes:
    """The gradient of a row's own loss, with respect to its capped scores from class `c` on."""
    probability = exp2(log2_probability(x, softmax)) if formula.normalize else broadcast(0)
    value = multiply_add(slopes.k, probability, slopes.minus_b * mass_from(c, classes, formula))
    if is_in_lanes(y, c):
        value = if_equal(lane_numbers_from(c), y, value + slopes.minus_a, value)
    return value
