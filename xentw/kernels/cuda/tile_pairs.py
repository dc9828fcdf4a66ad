"""The Triton kernels for two tensors of scores, each with its classes side by side."""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import (
    DIVERGENCE,
    FIRST_LOG_SUM,
    FIRST_MAXIMUM,
    FORWARD,
    LOSS,
    REVERSE,
    SECOND_LOG_SUM,
    SECOND_MAXIMUM,
    WEIGHT,
)
from xentw.kernels.cuda.pieces import (
    LOG2_E,
    LOWEST,
    SIZES,
    by_thread,
    clear_padding,
    column,
    is_in_vectors,
    line,
    load_block,
    locate,
    mass_from,
    own_gradient,
    place,
    thread_sum,
    through_cap,
    upstream_of,
    weigh,
)

_VARYING = [*SIZES, "second_group_stride", "second_stride", "table", "second_table", "pair_table", "checked_target"]


@triton.jit
def _lifted(total: tl.tensor, gaps: tl.tensor, rise: tl.tensor, other_rise: tl.tensor, decay: tl.tensor) -> tuple:
    """One row's sum of exponentials, and its sum of them times the rows' gap, after the two maxima have risen."""
    shrink = tl.exp2(rise * decay)
    moved = gaps + total * tl.where(total * shrink == 0, 0.0, other_rise - rise)
    return total * shrink, weigh(shrink, moved)


@triton.jit(do_not_specialize=_VARYING)
def statistics(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    softcap: tl.tensor,
    second: tl.tensor,
    second_group_stride: tl.tensor,
    second_stride: tl.tensor,
    second_table: tl.tensor,
    second_softcap: tl.tensor,
    pair_table: tl.tensor,
    pair_scale: tl.tensor,
    forward_share: tl.tensor,
    reverse_share: tl.tensor,
    own_share: tl.tensor,
    alpha: tl.tensor,
    FINISHES: tl.constexpr,
    THREADS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    group, position = locate(tl.program_id(0), positions, ROWS)
    index, inside = group * positions + position, position < positions
    kept = tl.load(checked_target + index, mask=inside, other=CLASSES) != CLASSES

    u_tops, v_tops = tl.full((ROWS, THREADS), LOWEST, tl.float32), tl.full((ROWS, THREADS), LOWEST, tl.float32)
    ss, ts = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((ROWS, THREADS), tl.float32)
    forwards, reverses = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((ROWS, THREADS), tl.float32)
    decay = -pair_scale * LOG2_E
    for start in range(0, CLASSES, BLOCK):
        c = start + tl.arange(0, BLOCK)[None, :]
        u_at = place(group, position[:, None], c, group_stride, stride, VECTOR, PLANAR)
        v_at = place(group, position[:, None], c, second_group_stride, second_stride, VECTOR, PLANAR)
        u = by_thread(load_block(scores + u_at, kept[:, None], c, softcap, CLASSES, VECTOR), THREADS, VECTOR)
        v = by_thread(load_block(second + v_at, kept[:, None], c, second_softcap, CLASSES, VECTOR), THREADS, VECTOR)
        u_new, v_new = tl.maximum(u_tops, tl.max(tl.max(u, 3), 1)), tl.maximum(v_tops, tl.max(tl.max(v, 3), 1))
        ss, reverses = _lifted(ss, reverses, u_new - u_tops, v_new - v_tops, decay)
        ts, forwards = _lifted(ts, forwards, v_new - v_tops, u_new - u_tops, decay)
        u, v = u_new[:, None, :, None] - u, v_new[:, None, :, None] - v
        s, t = tl.exp2(u * decay), tl.exp2(v * decay)
        ss, ts, u_tops, v_tops = ss + thread_sum(s), ts + thread_sum(t), u_new, v_new
        forwards += thread_sum(t * tl.where(t == 0, 0.0, u - v))
        reverses += thread_sum(s * tl.where(s == 0, 0.0, v - u))

    u_top, v_top = tl.max(u_tops, 1), tl.max(v_tops, 1)
    ss, reverses = _lifted(ss, reverses, u_top[:, None] - u_tops, v_top[:, None] - v_tops, decay)
    ts, forwards = _lifted(ts, forwards, v_top[:, None] - v_tops, u_top[:, None] - u_tops, decay)
    s_sum, t_sum = tl.sum(ss, 1), tl.sum(ts, 1)
    forward = tl.sum(forwards, 1) * pair_scale / tl.where(t_sum == 0, 1.0, t_sum)
    reverse = tl.sum(reverses, 1) * pair_scale / tl.where(s_sum == 0, 1.0, s_sum)
    entry = pair_table + index
    if FINISHES:
        gap = tl.where(s_sum * t_sum == 0, float("nan"), tl.log(s_sum) - tl.log(t_sum))
        forward, reverse = forward + gap, reverse - gap
        own = tl.load(line(table + index, LOSS, count), mask=inside, other=0.0)
        if second_table is not None:
            own += tl.load(line(second_table + index, LOSS, count), mask=inside, other=0.0)
        weight = tl.load(line(table + index, WEIGHT, count), mask=inside, other=0.0)
        ones = tl.full((ROWS,), 1.0, tl.float32)
        divergence = weigh(weight, weigh(ones * forward_share, forward) + weigh(ones * reverse_share, reverse))
        loss = weigh(ones * own_share, own) + weigh(ones * alpha, divergence)
        tl.store(line(entry, DIVERGENCE, count), tl.where(kept, divergence, 0.0), mask=inside)
        tl.store(line(entry, LOSS, count), tl.where(kept, loss, 0.0), mask=inside)
    tl.store(line(entry, FORWARD, count), tl.where(kept, forward, 0.0), mask=inside)
    tl.store(line(entry, REVERSE, count), tl.where(kept, reverse, 0.0), mask=inside)
    tl.store(line(entry, FIRST_MAXIMUM, count), tl.where(kept, u_top, 0.0), mask=inside)
    tl.store(line(entry, FIRST_LOG_SUM, count), tl.where(kept, tl.log(s_sum), 0.0), mask=inside)
    tl.store(line(entry, SECOND_MAXIMUM, count), tl.where(kept, v_top, 0.0), mask=inside)
    tl.store(line(entry, SECOND_LOG_SUM, count), tl.where(kept, tl.log(t_sum), 0.0), mask=inside)


@triton.jit
def _pull(
    p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, towards: tl.tensor, away: tl.tensor, divergence: tl.tensor
) -> tl.tensor:
    """The gradient of `towards * KL(q, p) + away * KL(p, q)` for the scores of `p`."""
    return (p - q) * towards + p * away * tl.where(p * away == 0, 0.0, log_ratio - divergence)


@triton.jit(
    do_not_specialize=[*_VARYING, "pad", "grad_values", "grad_values_stride", "out_stride", "second_out_stride"]
)
def gradients(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    prior: tl.tensor,
    share: tl.tensor,
    pad: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    second: tl.tensor,
    second_group_stride: tl.tensor,
    second_stride: tl.tensor,
    second_table: tl.tensor,
    second_softcap: tl.tensor,
    pair_table: tl.tensor,
    pair_scale: tl.tensor,
    forward_share: tl.tensor,
    reverse_share: tl.tensor,
    own_share: tl.tensor,
    alpha: tl.tensor,
    grad_values: tl.tensor,
    grad_values_stride: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    second_out: tl.tensor,
    second_out_stride: tl.tensor,
    NORMALIZE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    group, position = locate(tl.program_id(0) // blocks, positions, ROWS)
    index, inside = group * positions + position, position < positions
    y = tl.load(checked_target + index, mask=inside, other=CLASSES).to(tl.int32)[:, None]
    start, position = tl.program_id(0) % blocks * BLOCK, position[:, None]
    c = start + tl.arange(0, BLOCK)[None, :]
    stored = inside[:, None] & is_in_vectors(c, CLASSES, VECTOR)
    kept, entry, dense = y != CLASSES, pair_table + index, positions.to(tl.int64) * CLASSES

    u_at = place(group, position, c, group_stride, stride, VECTOR, PLANAR)
    u = load_block(scores + u_at, kept, c, softcap, CLASSES, VECTOR)
    v_at = place(group, position, c, second_group_stride, second_stride, VECTOR, PLANAR)
    v = load_block(second + v_at, kept, c, second_softcap, CLASSES, VECTOR)
    log_s = (u - column(line(entry, FIRST_MAXIMUM, count), inside)) * pair_scale
    log_s -= column(line(entry, FIRST_LOG_SUM, count), inside)
    log_t = (v - column(line(entry, SECOND_MAXIMUM, count), inside)) * pair_scale
    log_t -= column(line(entry, SECOND_LOG_SUM, count), inside)
    s, t = tl.exp2(log_s * LOG2_E), tl.exp2(log_t * LOG2_E)

    loss = column(line(entry, LOSS, count), inside)
    upstream = upstream_of(index, inside, grad_values, grad_values_stride, factor)[:, None]
    upstream = tl.where(loss == loss, upstream, loss)
    weight = upstream * alpha * pair_scale * column(line(table + index, WEIGHT, count), inside)
    mass = mass_from(start, prior, share, pad, CLASSES, BLOCK, VECTOR)
    divergence = column(line(entry, REVERSE, count), inside)
    value = _pull(s, t, log_s - log_t, weight * forward_share, weight * reverse_share, divergence)
    value += own_gradient(u, c == y, mass, table + index, count, inside, upstream * own_share, scale, NORMALIZE)
    value = clear_padding(tl.where(kept, through_cap(value, u, softcap), 0.0), c, CLASSES, VECTOR).to(
        out.dtype.element_ty
    )
    tl.store(out + place(group, position, c, dense, out_stride, VECTOR, PLANAR), value, mask=stored)
    if second_table is not None:
        divergence = column(line(entry, FORWARD, count), inside)
        other = _pull(t, s, log_t - log_s, weight * reverse_share, weight * forward_share, divergence)
        other += own_gradient(
            v, c == y, mass, second_table + index, count, inside, upstream * own_share, scale, NORMALIZE
        )
        other = clear_padding(tl.where(kept, through_cap(other, v, softcap), 0.0), c, CLASSES, VECTOR).to(
            second_out.dtype.element_ty
        )
        at = place(group, position, c, dense, second_out_stride, VECTOR, PLANAR)
        tl.store(second_out + at, other, mask=stored)
