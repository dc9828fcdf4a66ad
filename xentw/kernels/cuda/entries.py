"""The Triton kernels for a few classes of each row, its entries: a saved teacher's, or those of `token_scores`.

A gradient takes three launches. One computes it at the entries, and the tables for the other classes. `tiles.gradient`
then writes all classes, perhaps over the scores, and `put` writes the entries over that.
"""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import (
    DIVERGENCE,
    ENTROPY,
    EXTRA_K,
    EXTRA_LOG_SUM,
    EXTRA_MAXIMUM,
    EXTRA_TILT,
    LOG_SUM,
    LOSS,
    MAXIMUM,
    OTHERS_LOG_SUM,
    OTHERS_MAXIMUM,
    OTHERS_SLOPE,
    ROW_LINES,
    SOFTMAX_LOG_SUM,
    SOFTMAX_MAXIMUM,
    WEIGHT,
    A,
    B,
    K,
)
from xentw.kernels.cuda.pieces import (
    capped,
    column,
    line,
    log_mixture,
    own_gradient,
    through_cap,
    times,
    upstream_of,
    weigh,
)

# Slices of a call's tensors start anywhere, so not even their alignment is specialised on.
_VARYING = ["scores", "stride", "count", "entries"]
_OF_A_BLOCK = ["classes", "first_class", "table", "grad_values"]


@triton.jit
def _tile(count: tl.tensor, ENTRIES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The positions, the entries' places in a row, which of the two exist, and where they lie in positions x K."""
    position = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place = tl.arange(0, BLOCK)[None, :]
    inside = position < count
    return position, place, inside, inside[:, None] & (place < ENTRIES), position[:, None] * ENTRIES + place


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _any(is_so: tl.tensor) -> tl.tensor:
    return tl.max(is_so.to(tl.int32), 1) > 0


@triton.jit(do_not_specialize=_VARYING)
def put(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    values: tl.tensor,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the values into the columns that `entries` names. A negative one stands for none."""
    position, _, _, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    c = tl.load(entries + at, mask=exists, other=-1)
    value = tl.load(values + at, mask=exists).to(scores.dtype.element_ty)
    tl.store(scores + position[:, None] * stride + c, value, mask=c >= 0)


@triton.jit(do_not_specialize=[*_VARYING, "log_probs"])
def hide(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    log_probs: tl.tensor,
    hidden: tl.tensor,
    CLASSES: tl.constexpr,
    PADDING: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Move the scores of a saved teacher's classes into `hidden`, and leave -inf in their place."""
    position, _, _, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    c = tl.load(entries + at, mask=exists, other=-1)
    present = (c >= 0) & (c < CLASSES) & ~(tl.load(log_probs + at, mask=exists, other=0.0) <= PADDING)
    of_scores = scores + position[:, None] * stride + c
    tl.store(hidden + at, tl.load(of_scores, mask=present, other=-float("inf")).to(tl.float32), mask=exists)
    tl.debug_barrier()  # Another thread may read a score than the one that writes it.
    tl.store(of_scores, tl.full((ROWS, BLOCK), -float("inf"), tl.float32).to(scores.dtype.element_ty), mask=present)


@triton.jit
def _parts(log_s: tl.tensor, log_t: tl.tensor, forward: tl.tensor, reverse: tl.tensor, mixture: tl.tensor) -> tuple:
    """Each outcome's part of a `PairFormula`'s divergence, and that part's slope along `log_s`."""
    s, t = tl.exp(log_s), tl.exp(log_t)
    if mixture is None:
        of_student = times(s * reverse, log_s - log_t)
        return of_student + times(t * forward, log_t - log_s), of_student - t * forward
    else:
        log_m = log_mixture(s, t, mixture)
        of_student = times(s * reverse, log_s - log_m)
        return of_student + times(t * forward, log_t - log_m), of_student


@triton.jit(do_not_specialize=[*_VARYING, "log_probs", "log_rest"])
def compare_with_top_k(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    log_probs: tl.tensor,
    log_rest: tl.tensor,
    hidden: tl.tensor,
    others: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    top_k_table: tl.tensor,
    per_entry: tl.tensor,
    softcap: tl.tensor,
    pair_scale: tl.tensor,
    forward_share: tl.tensor,
    reverse_share: tl.tensor,
    mixture: tl.tensor,
    own_share: tl.tensor,
    alpha: tl.tensor,
    CLASSES: tl.constexpr,
    PADDING: tl.constexpr,
    ROUNDING: tl.constexpr,
    REST_ROUNDING: tl.constexpr,
    EXCESS: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Undo `hide`, and compute the divergence. `others` is the `SoftmaxTable` of the scores that were not hidden."""
    position, place, inside, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    c = tl.load(entries + at, mask=exists, other=-1)
    log_t = tl.load(log_probs + at, mask=exists, other=-float("inf"))
    present, is_class = ~(log_t <= PADDING), (c >= 0) & (c < CLASSES)
    x = tl.load(hidden + at, mask=exists, other=-float("inf"))
    tl.store(scores + position[:, None] * stride + c, x.to(scores.dtype.element_ty), mask=present & is_class)

    is_wrong = ~is_class
    for other in range(ENTRIES):
        at_other = position * ENTRIES + other
        is_same = c == tl.load(entries + at_other, mask=inside, other=-1)[:, None]
        is_wrong |= is_same & (place != other) & (column(log_probs + at_other, inside) > PADDING)

    # The student's distribution over the K classes and one more outcome, all the others.
    others_maximum = tl.load(line(others + position, SOFTMAX_MAXIMUM, count), mask=inside, other=0.0)
    others_log_sum = tl.load(line(others + position, SOFTMAX_LOG_SUM, count), mask=inside, other=0.0)
    maximum = tl.load(line(table + position, MAXIMUM, count), mask=inside, other=0.0)
    log_s = (capped(x, softcap) - maximum[:, None]) * pair_scale
    last_log_s = (others_maximum - maximum) * pair_scale + others_log_sum
    log_sum = tl.log(tl.sum(tl.exp(log_s), 1) + tl.exp(last_log_s))
    log_s, last_log_s = log_s - log_sum[:, None], last_log_s - log_sum

    log_t = tl.where(present, log_t, -float("inf"))
    total = tl.sum(tl.exp(log_t), 1)
    log_t -= tl.log(tl.maximum(total, 1.0))[:, None]
    last_log_t = tl.log(tl.maximum(1 - total, 2.0**-24))
    if log_rest is not None:
        known = tl.load(log_rest + position, mask=inside, other=0.0)
        is_known = (known > PADDING) & (1 - total - tl.exp(known) <= REST_ROUNDING)
        last_log_t = tl.where(is_known, known, last_log_t)
    last_log_t = tl.where((last_log_s == -float("inf")) & (1 - total <= ROUNDING), -float("inf"), last_log_t)
    is_broken = _any(present & is_wrong) | ~(total <= 1 + EXCESS) | ~_is_finite(log_sum)

    values, slopes = _parts(log_s, log_t, forward_share, reverse_share, mixture)
    last_value, last_slope = _parts(last_log_s, last_log_t, forward_share, reverse_share, mixture)
    slope_sum = tl.sum(slopes, 1) + last_slope
    kept = tl.load(checked_target + position, mask=inside, other=CLASSES) != CLASSES
    weight = tl.load(line(table + position, WEIGHT, count), mask=inside, other=0.0)
    own = tl.load(line(table + position, LOSS, count), mask=inside, other=0.0)
    ones = tl.full((ROWS,), 1.0, tl.float32)
    divergence = tl.where(kept, weigh(weight, tl.where(is_broken, float("nan"), tl.sum(values, 1) + last_value)), 0.0)
    share = weight * alpha * pair_scale
    pull = times(share[:, None], slopes - tl.exp(log_s) * slope_sum[:, None])
    tl.store(per_entry + place * count.to(tl.int64) + position[:, None], pull, mask=exists)

    entry = top_k_table + position
    tl.store(line(entry, LOSS, count), weigh(ones * own_share, own) + weigh(ones * alpha, divergence), mask=inside)
    tl.store(line(entry, DIVERGENCE, count), divergence, mask=inside)
    tl.store(line(entry, OTHERS_MAXIMUM, count), others_maximum, mask=inside)
    others_log_sum = tl.where(others_log_sum == -float("inf"), 0.0, others_log_sum)
    tl.store(line(entry, OTHERS_LOG_SUM, count), others_log_sum, mask=inside)
    tl.store(line(entry, OTHERS_SLOPE, count), times(share, last_slope - tl.exp(last_log_s) * slope_sum), mask=inside)


@triton.jit
def _copy_for_gradient(
    source: tl.tensor, copy: tl.tensor, count: tl.tensor, inside: tl.tensor, a: tl.tensor, factor: tl.tensor
) -> None:
    """Copy what a gradient reads of a `RowTable`, with another `a`, and `b` and `k` times `factor`."""
    tl.store(line(copy, MAXIMUM, count), tl.load(line(source, MAXIMUM, count), mask=inside), mask=inside)
    tl.store(line(copy, LOG_SUM, count), tl.load(line(source, LOG_SUM, count), mask=inside), mask=inside)
    tl.store(line(copy, A, count), a, mask=inside)
    tl.store(line(copy, B, count), factor * tl.load(line(source, B, count), mask=inside), mask=inside)
    tl.store(line(copy, K, count), factor * tl.load(line(source, K, count), mask=inside), mask=inside)


@triton.jit
def _store_extra(
    entry: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    maximum: tl.tensor,
    log_sum: tl.tensor,
    k: tl.tensor,
    tilt: tl.tensor,
) -> None:
    tl.store(line(entry, EXTRA_MAXIMUM, count), maximum, mask=inside)
    tl.store(line(entry, EXTRA_LOG_SUM, count), log_sum, mask=inside)
    tl.store(line(entry, EXTRA_K, count), k, mask=inside)
    tl.store(line(entry, EXTRA_TILT, count), tilt, mask=inside)


@triton.jit(do_not_specialize=[*_VARYING, *_OF_A_BLOCK, "log_probs", "grad_values_stride", "pad"])
def top_k_gradient(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    entries: tl.tensor,
    log_probs: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    top_k_table: tl.tensor,
    per_entry: tl.tensor,
    own_share: tl.tensor,
    prior: tl.tensor,
    share: tl.tensor,
    pad: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    grad_values: tl.tensor,
    grad_values_stride: tl.tensor,
    factor: tl.tensor,
    scaled_table: tl.tensor,
    extra: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    NORMALIZE: tl.constexpr,
    PADDING: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position, place, inside, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    entry = top_k_table + position
    loss = tl.load(line(entry, LOSS, count), mask=inside)
    upstream = tl.where(loss == loss, upstream_of(position, inside, grad_values, grad_values_stride, factor), loss)
    a = upstream * own_share * tl.load(line(table + position, A, count), mask=inside)
    _copy_for_gradient(table + position, scaled_table + position, count, inside, a, upstream * own_share)
    maximum = tl.load(line(entry, OTHERS_MAXIMUM, count), mask=inside)
    log_sum = tl.load(line(entry, OTHERS_LOG_SUM, count), mask=inside)
    slope = tl.load(line(entry, OTHERS_SLOPE, count), mask=inside)
    _store_extra(extra + position, count, inside, maximum, log_sum, slope * upstream, 0.0)

    y = tl.load(checked_target + position, mask=inside, other=classes)[:, None]
    c = tl.load(entries + at, mask=exists, other=-1) - first_class
    present = (c >= 0) & (c < classes) & (y != classes) & ~(tl.load(log_probs + at, mask=exists, other=0.0) <= PADDING)
    x = capped(tl.load(scores + position[:, None] * stride + c, mask=present, other=0.0).to(tl.float32), softcap)
    mass = tl.where(c != pad, share, 0.0)
    if prior is not None:
        mass *= tl.load(prior + c, mask=present, other=0.0)
    upstream = upstream[:, None]
    value = own_gradient(x, c == y, mass, table + position, count, inside, upstream * own_share, scale, NORMALIZE)
    value += upstream * tl.load(per_entry + place * count.to(tl.int64) + position[:, None], mask=exists)
    tl.store(columns + at, tl.where(present, c, -1), mask=exists)
    tl.store(values + at, through_cap(value, x, softcap), mask=exists)


@triton.jit(do_not_specialize=[*_VARYING, "ignore_index"])
def score_chosen(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    softmax: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    per_entry: tl.tensor,
    entropy: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CLASSES: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the entries' log-probabilities, the entropy unless that is None, and the rows' table."""
    position, place, inside, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    c = tl.load(entries + at, mask=exists, other=0)
    wanted, is_class = exists & (c != ignore_index), (c >= 0) & (c < CLASSES)
    kept = _any(wanted)
    maximum = tl.load(line(softmax + position, SOFTMAX_MAXIMUM, count), mask=kept, other=0.0)
    log_sum = tl.load(line(softmax + position, SOFTMAX_LOG_SUM, count), mask=kept, other=0.0)
    sound = tl.where(_any(wanted & ~is_class) | ~_is_finite(log_sum), float("nan"), kept.to(tl.float32))

    x = tl.load(scores + position[:, None] * stride + c, mask=wanted & is_class, other=0.0).to(tl.float32)
    log_probs = ((capped(x, softcap) - maximum[:, None]) * scale - log_sum[:, None]) * sound[:, None]
    tl.store(per_entry + place * count.to(tl.int64) + position[:, None], tl.where(wanted, log_probs, 0.0), mask=exists)
    if entropy is not None:
        of_softmax = tl.load(line(softmax + position, ENTROPY, count), mask=kept, other=0.0)
        tl.store(entropy + position, of_softmax * sound, mask=inside)

    tl.store(checked_target + position, CLASSES + kept.to(tl.int64), mask=inside)  # No class is singled out.
    for number in tl.static_range(ROW_LINES):
        value = tl.where(number == LOSS, (maximum * scale + log_sum) * sound, 0.0)
        value = tl.where(number == MAXIMUM, maximum, value)
        value = tl.where(number == LOG_SUM, log_sum, value)
        tl.store(line(table + position, number, count), tl.where(number == K, sound, value), mask=inside)


@triton.jit(do_not_specialize=[*_VARYING, *_OF_A_BLOCK, "ignore_index"])
def chosen_gradient(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    entropy: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    grad_values: tl.tensor,
    scaled_table: tl.tensor,
    extra: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad_values` has a line for each entry, one for the logsumexp, and one for the entropy unless that is None.

    A lone entry is written as a cross entropy's target is, so `columns` is then a checked target, and `values` is None.
    """
    position, place, inside, exists, at = _tile(count, ENTRIES, ROWS, BLOCK)
    c = tl.load(entries + at, mask=exists, other=0)
    wanted, of_row = exists & (c != ignore_index), grad_values + position
    of_entries = tl.sum(tl.load(of_row[:, None] + place * count.to(tl.int64), mask=wanted, other=0.0), 1)
    k = tl.load(line(of_row, ENTRIES, count), mask=inside) - of_entries
    maximum = tl.load(line(table + position, MAXIMUM, count), mask=inside)
    log_sum = tl.load(line(table + position, LOG_SUM, count), mask=inside)
    tilt = tl.zeros((ROWS,), tl.float32)
    if entropy is not None:
        tilt = -tl.load(line(of_row, ENTRIES + 1, count), mask=inside)
        k += tilt * tl.load(entropy + position, mask=inside)
        _store_extra(extra + position, count, inside, maximum, log_sum, 0.0, tilt * scale)
    own_class = c - first_class
    present = wanted & (own_class >= 0) & (own_class < classes)
    if ENTRIES == 1:
        _copy_for_gradient(table + position, scaled_table + position, count, inside, -of_entries, k)
        tl.store(columns + at, tl.where(present, own_class, classes + wanted.to(tl.int64)), mask=exists)
    else:
        _copy_for_gradient(table + position, scaled_table + position, count, inside, 0.0, k)
        k *= tl.load(line(table + position, K, count), mask=inside)  # NaN in a row that is not sound
        value = tl.zeros((ROWS, BLOCK), tl.float32)
        for other in range(ENTRIES):  # Entries that name one class all get their sum, and in the same order.
            is_same = c == tl.load(entries + position * ENTRIES + other, mask=inside, other=0)[:, None]
            value += tl.where(is_same, column(of_row + other * count.to(tl.int64), inside), 0.0)
        x = tl.load(scores + position[:, None] * stride + own_class, mask=present, other=0.0)
        x = capped(x.to(tl.float32), softcap)
        log_p = (x - maximum[:, None]) * scale - log_sum[:, None]
        p = tl.exp(log_p)
        value += p * k[:, None] + times(p, tilt[:, None] * log_p)
        tl.store(columns + at, tl.where(present, own_class, -1), mask=exists)
        tl.store(values + at, through_cap(value * scale, x, softcap), mask=exists)
