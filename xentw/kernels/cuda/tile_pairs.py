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
    GRADIENT_SIZES,
    LN_2,
    LOG2_E,
    LOWEST,
    SIZES,
    by_thread,
    capped,
    column,
    is_in_vectors,
    line,
    load_block,
    locate,
    log2_softmax,
    log_mixture,
    mass_from,
    own_gradient,
    place,
    thread_sum,
    through_cap,
    times,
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
    mixture: tl.tensor,
    own_share: tl.tensor,
    alpha: tl.tensor,
    IGNORED: tl.constexpr,
    FINISHES: tl.constexpr,
    THREADS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    """The first's rows may have more than the `CLASSES` that are compared. Their number is the target `IGNORED`."""
    group, position = locate(tl.program_id(0), positions, ROWS)
    index, inside = group * positions + position, position < positions
    kept = tl.load(checked_target + index, mask=inside, other=IGNORED) != IGNORED
    u_rows = scores + place(group, position[:, None], 0, group_stride, stride, VECTOR, PLANAR)
    v_rows = second + place(group, position[:, None], 0, second_group_stride, second_stride, VECTOR, PLANAR)

    u_tops, v_tops = tl.full((ROWS, THREADS), LOWEST, tl.float32), tl.full((ROWS, THREADS), LOWEST, tl.float32)
    ss, ts = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((ROWS, THREADS), tl.float32)
    forwards, reverses = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((ROWS, THREADS), tl.float32)
    decay = -pair_scale * LOG2_E
    WHOLE: tl.constexpr = CLASSES // BLOCK * BLOCK
    for last in tl.static_range(2):  # The last block goes apart, so that the others need no mask.
        for start in range(last * WHOLE, CLASSES if last else WHOLE, BLOCK):
            c = start + tl.arange(0, BLOCK)[None, :]
            u = capped(load_block(u_rows + c, kept[:, None], c, CLASSES, not last, VECTOR), softcap)
            v = capped(load_block(v_rows + c, kept[:, None], c, CLASSES, not last, VECTOR), second_softcap)
            u, v = by_thread(u, THREADS, VECTOR), by_thread(v, THREADS, VECTOR)
            u_new, v_new = tl.maximum(u_tops, tl.max(tl.max(u, 3), 1)), tl.maximum(v_tops, tl.max(tl.max(v, 3), 1))
            ss, reverses = _lifted(ss, reverses, u_new - u_tops, v_new - v_tops, decay)
            ts, forwards = _lifted(ts, forwards, v_new - v_tops, u_new - u_tops, decay)
            u, v = u_new[:, None, :, None] - u, v_new[:, None, :, None] - v
            s, t = tl.exp2(u * decay), tl.exp2(v * decay)
            ss, ts, u_tops, v_tops = ss + thread_sum(s), ts + thread_sum(t), u_new, v_new
            if mixture is None:
                forwards += thread_sum(times(t, u - v))
                reverses += thread_sum(times(s, v - u))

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
        if mixture is not None:  # It needs both normalisers, and so a second walk.
            forwards, reverses = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((ROWS, THREADS), tl.float32)
            s_log_sum, t_log_sum = tl.log(s_sum)[:, None, None, None], tl.log(t_sum)[:, None, None, None]
            for last in tl.static_range(2):
                for start in range(last * WHOLE, CLASSES if last else WHOLE, BLOCK):
                    c = start + tl.arange(0, BLOCK)[None, :]
                    u = capped(load_block(u_rows + c, kept[:, None], c, CLASSES, not last, VECTOR), softcap)
                    v = capped(load_block(v_rows + c, kept[:, None], c, CLASSES, not last, VECTOR), second_softcap)
                    u, v = by_thread(u, THREADS, VECTOR), by_thread(v, THREADS, VECTOR)
                    log_s = (u - u_top[:, None, None, None]) * pair_scale - s_log_sum
                    log_t = (v - v_top[:, None, None, None]) * pair_scale - t_log_sum
                    s, t = tl.exp2(log_s * LOG2_E), tl.exp2(log_t * LOG2_E)
                    log_m = log_mixture(s, t, mixture)
                    forwards += thread_sum(times(t, log_t - log_m))
                    reverses += thread_sum(times(s, log_s - log_m))
            forward, reverse = tl.sum(forwards, 1), tl.sum(reverses, 1)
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
    return (p - q) * towards + times(p * away, log_ratio - divergence)


@triton.jit(do_not_specialize=[*_VARYING, *GRADIENT_SIZES, "compared", "second_out_stride"])
def gradients(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    compared: tl.tensor,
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
    mixture: tl.tensor,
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
    WHOLE_VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    """The second has only the first `compared` of the classes, unless that is None."""
    if WHOLE_VECTORS:
        classes = classes // VECTOR * VECTOR  # which proves it to the compiler
    blocks = tl.cdiv(classes, BLOCK)
    group, position = locate(tl.program_id(0) // blocks, positions, ROWS)
    index, inside = group * positions + position, position < positions
    y = tl.load(checked_target + index, mask=inside, other=classes).to(tl.int32)[:, None]
    start, position = tl.program_id(0) % blocks * BLOCK, position[:, None]
    c = start + tl.arange(0, BLOCK)[None, :]
    stored = inside[:, None] & is_in_vectors(c, classes, VECTOR)
    kept, entry, dense = y != classes, pair_table + index, positions.to(tl.int64) * classes

    # What is computed for the padding does not matter, and so needs no mask.
    u_at = place(group, position, c, group_stride, stride, VECTOR, PLANAR)
    u = capped(load_block(scores + u_at, kept, c, classes, True, VECTOR), softcap)
    v_at = place(group, position, c, second_group_stride, second_stride, VECTOR, PLANAR)
    v = load_block(second + v_at, kept, c, classes if compared is None else compared, True, VECTOR)
    v = capped(v, second_softcap) if second_table is None else capped(v, softcap)  # One cap takes fewer registers.
    log2_s = log2_softmax(u, line(entry, FIRST_MAXIMUM, count), line(entry, FIRST_LOG_SUM, count), inside, pair_scale)
    log2_t = log2_softmax(v, line(entry, SECOND_MAXIMUM, count), line(entry, SECOND_LOG_SUM, count), inside, pair_scale)
    s, t = tl.exp2(log2_s), tl.exp2(log2_t)

    loss = column(line(entry, LOSS, count), inside)
    upstream = upstream_of(index, inside, grad_values, grad_values_stride, factor)[:, None]
    upstream = tl.where(loss == loss, upstream, loss)
    weight = upstream * alpha * pair_scale * column(line(table + index, WEIGHT, count), inside)
    forward, reverse = weight * forward_share, weight * reverse_share
    divergence = column(line(entry, REVERSE, count), inside)
    if mixture is None:
        log_ratio = (log2_s - log2_t) * LN_2
        value = _pull(s, t, log_ratio, forward, reverse, divergence)
    else:
        value = times(s * reverse, log2_s * LN_2 - log_mixture(s, t, mixture) - divergence)
    if compared is not None:
        value = tl.where(c < compared, value, 0.0)
    mass = mass_from(start, prior, share, pad, classes, BLOCK, VECTOR)
    own = own_gradient(u, c == y, mass, table + index, count, inside, upstream * own_share, scale, NORMALIZE)
    value = tl.where(kept, through_cap(value + own, u, softcap), 0.0)
    # Both are computed before either is stored, or all that the second needs would have to stay in registers.
    if second_table is not None:
        other = _pull(t, s, -log_ratio, reverse, forward, column(line(entry, FORWARD, count), inside))
        own = own_gradient(v, c == y, mass, second_table + index, count, inside, upstream * own_share, scale, NORMALIZE)
        other = tl.where(kept, through_cap(other + own, v, softcap), 0.0)
        at = place(group, position, c, dense, second_out_stride, VECTOR, PLANAR)
        tl.store(second_out + at, other.to(second_out.dtype.element_ty), mask=stored)
    at = place(group, position, c, dense, out_stride, VECTOR, PLANAR)
    tl.store(out + at, value.to(out.dtype.element_ty), mask=stored)
