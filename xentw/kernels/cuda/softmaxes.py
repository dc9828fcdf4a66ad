"""The Triton kernels for a softmax apart from the loss's: its statistics, and a sample from it."""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import ENTROPY, SOFTMAX_LOG_SUM, SOFTMAX_MAXIMUM
from xentw.kernels.cuda.pieces import (
    LOG2_E,
    LOWEST,
    SIZES,
    by_thread,
    capped,
    column,
    line,
    load_block,
    locate,
    place,
    thread_sum,
    times,
    weigh,
)


@triton.jit
def _lifted(exps: tl.tensor, exp_distances: tl.tensor, rise: tl.tensor, decay: tl.tensor) -> tuple:
    """The sum of exponentials, and the sum of them times their distances, after the maximum has risen."""
    shrink = tl.exp2(rise * decay)
    exps *= shrink
    return exps, exp_distances * shrink + weigh(exps, rise)


@triton.jit(do_not_specialize=[*SIZES, "target", "ignore_index"])
def statistics(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    THREADS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    group, position = locate(tl.program_id(0), positions, ROWS)
    inside = position < positions
    kept = inside
    if target is not None:
        kept &= tl.load(target + position, mask=inside, other=0) != ignore_index

    # An online softmax in each thread: its sums are relative to its own maximum so far.
    tops = tl.full((ROWS, THREADS), LOWEST, tl.float32)
    exps = tl.zeros((ROWS, THREADS), tl.float32)
    exp_distances = tl.zeros((ROWS, THREADS), tl.float32)
    decay = -scale * LOG2_E
    WHOLE: tl.constexpr = CLASSES // BLOCK * BLOCK
    for last in tl.static_range(2):  # The last block goes apart, so that the others need no mask.
        for start in range(last * WHOLE, CLASSES if last else WHOLE, BLOCK):
            c = start + tl.arange(0, BLOCK)[None, :]
            at = scores + place(group, position[:, None], c, group_stride, stride, VECTOR, PLANAR)
            x = load_block(at, kept[:, None], c, CLASSES, not last, VECTOR)
            x = by_thread(capped(x, softcap), THREADS, VECTOR)
            new_tops = tl.maximum(tops, tl.max(tl.max(x, 3), 1))
            exps, exp_distances = _lifted(exps, exp_distances, new_tops - tops, decay)
            distance = new_tops[:, None, :, None] - x
            power = tl.exp2(distance * decay)
            exps += thread_sum(power)
            exp_distances += thread_sum(times(power, distance))
            tops = new_tops

    top = tl.max(tops, 1)
    exps, exp_distances = _lifted(exps, exp_distances, top[:, None] - tops, decay)
    exp_sum = tl.sum(exps, 1)  # a NaN, which `max` may drop, shows here
    log_sum = tl.log(exp_sum)
    entropy = tl.where(exp_sum == 0, 0.0, log_sum + scale * tl.sum(exp_distances, 1) / exp_sum)
    entry = table + position
    tl.store(line(entry, SOFTMAX_MAXIMUM, count), tl.where(kept, top, 0.0), mask=inside)
    tl.store(line(entry, SOFTMAX_LOG_SUM, count), tl.where(kept, log_sum, 0.0), mask=inside)
    tl.store(line(entry, ENTROPY, count), tl.where(kept, entropy, 0.0), mask=inside)


@triton.jit
def _scatter(
    out: tl.tensor,
    places: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Write each class of a block to its place in its row of `out`, unless that is negative.

    A thread writes its classes one at a time. For a single store, Triton would pass them all through shared memory.
    """
    places = by_thread(places, THREADS, VECTOR)
    steps = tl.arange(0, BLOCK // (THREADS * VECTOR))[None, :, None]
    firsts = start + (steps * THREADS + tl.arange(0, THREADS)[None, None, :]) * VECTOR
    lanes = tl.arange(0, VECTOR)[None, None, None, :]
    for lane in tl.static_range(VECTOR):
        at = tl.sum(tl.where(lanes == lane, places, 0), 3)
        tl.store(out[:, :, None] + at, (firsts + lane).to(tl.int64), mask=at >= 0)


@triton.jit(do_not_specialize=[*SIZES, "table", "checked_target", "uniform"])
def draw(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    uniform: tl.tensor,
    drawn: tl.tensor,
    SAMPLES: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    THREADS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    """Chances are integers, in which `UNIT = 2 ** BITS` stands for 1. Their sums are then exact in any order."""
    group, position = locate(tl.program_id(0), positions, ROWS)
    inside = position < positions
    y = tl.load(checked_target + position, mask=inside, other=CLASSES).to(tl.int32)[:, None]
    kept = y != CLASSES
    top = column(line(table + position, SOFTMAX_MAXIMUM, count), inside)
    shift = column(line(table + position, SOFTMAX_LOG_SUM, count), inside) * -LOG2_E
    running = (column(uniform + position, inside) * UNIT).to(tl.int64)
    out = drawn + position[:, None] * SAMPLES

    for start in range(0, CLASSES, BLOCK):
        c = start + tl.arange(0, BLOCK)[None, :]
        at = scores + place(group, position[:, None], c, group_stride, stride, VECTOR, PLANAR)
        x = capped(load_block(at, kept, c, CLASSES, CLASSES % VECTOR == 0, VECTOR), softcap)
        expected = tl.exp2((x - top) * (scale * LOG2_E) + shift) * SAMPLES
        # `expected > 0` is false for a NaN, which has no integer.
        chances = tl.where(kept & (c != y) & (expected > 0), tl.minimum(expected, 1.0) * UNIT, 0.0).to(tl.int64)
        after = running + tl.cumsum(chances, 1)
        found = ((after - chances) >> BITS).to(tl.int32)  # before each class
        passes = ((after >> BITS).to(tl.int32) > found) & (found < SAMPLES)
        _scatter(out, tl.where(passes, found, -1), start, BLOCK, THREADS, VECTOR)
        running += tl.sum(chances, 1)[:, None]

    for start in range(0, SAMPLES, BLOCK):
        left_over = start + tl.arange(0, BLOCK)[None, :]
        is_empty = inside[:, None] & (left_over >= (running >> BITS)) & (left_over < SAMPLES)
        tl.store(out + left_over, CLASSES, mask=is_empty)
