"""What the CPU kernels share: their arguments, and the formulas on lanes. Tensors come as addresses, 0 for None."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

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
from xentw.kernels.cpu.threads import Layout
from xentw.kernels.interface import DISTANCE, LOG_SUM, LOSS, MASS, MAXIMUM, NLL, SPREAD, WEIGHT, A, B, K

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)  # a finite first maximum, so that blocks of -inf give no inf - inf
BLOCK = 1024  # classes that are summed in float32, and that stay in the first-level cache for a second reading
AHEAD = 3 * BLOCK  # how far ahead of the arithmetic scores are fetched

Lanes = Any
Fields = Any  # of one of the named tuples, as a plain one
Addressed = Any  # a `Rule` with addresses in place of its tensors
inlined = register_jitable(forceinline=True, _nrt=False, error_model="numpy")


class Scores(NamedTuple):
    kind: Any  # a number of the type that carries them
    size: int  # its bytes
    address: int
    group_stride: int
    stride: int  # between rows, or between planes
    table: int
    out: int
    out_stride: int


class Positions(NamedTuple):
    target: int
    weight: int
    slot: int
    best: int


class Factors(NamedTuple):
    slot: int
    each: int  # the upstream gradient of each position
    common: float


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
def mass_from(c: int, classes: int, rule: Addressed) -> Lanes:
    """The mass of the classes from `c` on."""
    mass = broadcast(rule.share)
    if rule.prior:
        mass = mass * load(floats(rule.prior), c, classes - c, 0)
    elif classes - c < LANES:
        mass = if_greater(classes, lane_numbers_from(c), mass, 0)
    if np.uint64(rule.pad - c) < np.uint64(LANES):
        mass = if_equal(lane_numbers_from(c), rule.pad, 0, mass)
    return mass


@inlined
def mass_of(c: int, rule: Addressed) -> np.float32:
    return np.float32(0.0 if c == rule.pad else rule.share * (floats(rule.prior)[c] if rule.prior else 1.0))


@inlined
def factor_of(index: int, factors: Factors) -> float:
    return factors.common * (floats(factors.each)[index] if factors.each else 1.0)


@inlined
def look_up(first: int, last: int, table: int, layout: Layout, positions: Positions, rule: Addressed) -> None:
    """Write each position's slot, and leave its class weight in the line WEIGHT."""
    target, slot, weight = integers(positions.target), integers(positions.slot), line(table, WEIGHT, layout)
    for index in range(first, last):
        y = target[index]
        known = 0 <= y < layout.classes
        slot[index] = layout.classes if y == rule.ignore_index else y if known else layout.classes + 1
        weight[index] = (floats(rule.class_weight)[y] if rule.class_weight else 1.0) if known else 0.0


@inlined
def finish(first: int, last: int, table: int, layout: Layout, positions: Positions, rule: Addressed) -> None:
    """Turn a partial table into the whole one."""
    for index in range(first, last, LANES):
        count = last - index
        y = load(integers(positions.slot), index, count, 0)
        maximum = load(line(table, MAXIMUM, layout), index, count, 0)
        log_sum = load(line(table, LOG_SUM, layout), index, count, 0)
        mass = load(line(table, MASS, layout), index, count, 0)
        if not rule.normalize:
            log_sum = if_equal(log_sum, log_sum, 0 - maximum, log_sum)
        log_sum = if_greater(y, layout.classes, math.nan, log_sum)
        nll = load(line(table, DISTANCE, layout), index, count, 0) + log_sum
        smooth = multiply_add(log_sum, mass, load(line(table, SPREAD, layout), index, count, 0))
        position_weight = load(floats(positions.weight), index, count, 0) if positions.weight else broadcast(1)
        weight = position_weight * load(line(table, WEIGHT, layout), index, count, 0)
        a, b = weight * rule.confidence, weight if rule.weighted else position_weight
        if rule.relative:
            b = b * rule.share / if_equal(mass, 0, 1, mass)
        loss, k = weigh(a, nll) + weigh(b, smooth), if_equal(nll, nll, multiply_add(b, mass, a), nll)
        store(line(table, LOSS, layout), index, count, if_equal(y, layout.classes, 0, loss))
        store(line(table, WEIGHT, layout), index, count, if_equal(y, layout.classes, 0, weight))
        store(line(table, NLL, layout), index, count, if_equal(y, layout.classes, 0, nll))
        store(line(table, MAXIMUM, layout), index, count, if_equal(y, layout.classes, 0, maximum))
        store(line(table, LOG_SUM, layout), index, count, if_equal(y, layout.classes, 0, log_sum))
        store(line(table, A, layout), index, count, if_equal(y, layout.classes, 0, a))
        store(line(table, B, layout), index, count, if_equal(y, layout.classes, 0, b))
        store(line(table, K, layout), index, count, if_equal(y, layout.classes, 0, k))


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
    total = _total(whole_table + 4 * LOSS * count, count)
    divisor = np.float64(floats(denominator)[0]) if denominator else _total(table + 4 * WEIGHT * count, count)
    floats(result)[0] = total / divisor if divisor or total != total else 0.0
    return 1 / divisor if divisor else 0.0


@compiled
def is_sound(address: int, length: int) -> bool:
    faults = broadcast(0)
    for index in range(0, length, LANES):
        x = load(floats(address), index, length - index, 0)
        faults = if_greater(math.inf, x, if_greater(0, x, 1, faults), 1)
    return not sum_of(faults)
