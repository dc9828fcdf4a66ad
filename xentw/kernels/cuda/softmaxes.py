"""The Triton kernel for a softmax apart from the loss's, and its entropy."""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import ENTROPY, SOFTMAX_LOG_SUM, SOFTMAX_MAXIMUM
from xentw.kernels.cuda.pieces import (
    LOG2_E,
    LOWEST,
    SIZES,
    by_thread,
    capped,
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
