"""The Triton kernels for one tensor of scores. Nothing that changes with the number of rows is specialised on."""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import (
    LOG_SUM,
    LOSS,
    MASS,
    MASS_DISTANCE,
    MAXIMUM,
    NLL,
    TARGET_DISTANCE,
    WEIGHT,
    A,
    B,
    K,
)
from xentw.kernels.cuda.pieces import (
    GRADIENT_SIZES,
    LOG2_E,
    LOWEST,
    SIZES,
    TINY,
    by_thread,
    capped,
    classes_by_thread,
    extra_gradient,
    is_in_vectors,
    line,
    load_block,
    locate,
    mass_from,
    own_gradient,
    place,
    thread_sum,
    through_cap,
    times,
    upstream_of,
    weigh,
)


@triton.jit(do_not_specialize=[*SIZES, "pad", "target", "position_weight", "ignore_index"])
def statistics(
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
    target: tl.tensor,
    position_weight: tl.tensor,
    prediction: tl.tensor,
    class_weight: tl.tensor,
    ignore_index: tl.tensor,
    confidence: tl.tensor,
    SMOOTH: tl.constexpr,
    DIVIDES_BY_MASS: tl.constexpr,
    WEIGHS_SMOOTHING: tl.constexpr,
    FINISHES: tl.constexpr,
    THREADS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    group, position = locate(tl.program_id(0), positions, ROWS)
    inside = position < positions
    kept = inside & (tl.load(target + group * positions + position, mask=inside, other=0) != ignore_index)
    wanted = inside if PLANAR else kept  # skipping single positions of a plane would only break up the loads

    # An online softmax in each thread: its sums are relative to its own maximum so far.
    tops = tl.full((ROWS, THREADS), LOWEST, tl.float32)
    exps = tl.zeros((ROWS, THREADS), tl.float32)
    spreads = tl.zeros((ROWS, THREADS), tl.float32)
    masses = tl.zeros((1, THREADS), tl.float32)
    peaks = tl.full((ROWS, THREADS), -float("inf"), tl.float32)
    winners = tl.zeros((ROWS, THREADS), tl.int32)
    steps = tl.arange(0, BLOCK // (THREADS * VECTOR))[None, :, None]
    vector_starts = (steps * THREADS + tl.arange(0, THREADS)[None, None, :]) * VECTOR
    decay = -scale * LOG2_E
    WHOLE: tl.constexpr = CLASSES // BLOCK * BLOCK
    for last in tl.static_range(2):  # The last block goes apart, so that the others need no mask.
        for start in range(last * WHOLE, CLASSES if last else WHOLE, BLOCK):
            c = start + tl.arange(0, BLOCK)[None, :]
            at = place(group, position[:, None], c, group_stride, stride, VECTOR, PLANAR)
            x = load_block(scores + at, wanted[:, None], c, CLASSES, not last, VECTOR)
            x = by_thread(x, THREADS, VECTOR)
            if prediction is not None:  # by the scores as they are, since a cap makes high ones equal
                of_vectors = tl.max(x, 3)
                new_peaks = tl.maximum(peaks, tl.max(of_vectors, 1))
                firsts = tl.min(tl.where(of_vectors == new_peaks[:, None, :], start + vector_starts, CLASSES), 1)
                winners, peaks = tl.where(new_peaks > peaks, firsts, winners), new_peaks
            x = capped(x, softcap)
            new_tops = tl.maximum(tops, tl.max(tl.max(x, 3), 1))
            rise, distance = new_tops - tops, new_tops[:, None, :, None] - x
            exps = exps * tl.exp2(rise * decay) + thread_sum(tl.exp2(distance * decay))
            if SMOOTH:
                spreads += times(masses, rise)
                if prior is None:
                    has_mass = by_thread((c < CLASSES) & (c != pad), THREADS, VECTOR)
                    spreads += share * thread_sum(tl.where(has_mass, distance, 0.0))
                    masses += share * classes_by_thread(start, pad, CLASSES, BLOCK, THREADS, VECTOR)
                else:
                    mass = by_thread(mass_from(start, prior, share, pad, CLASSES, BLOCK, VECTOR), THREADS, VECTOR)
                    spreads += thread_sum(times(mass, distance))
                    masses += thread_sum(mass)
            tops = new_tops

    top = tl.max(tops, 1)
    rises = top[:, None] - tops
    log_sum = tl.log(tl.sum(exps * tl.exp2(rises * decay), 1))  # a NaN, which `max` may drop, shows here
    spread = tl.sum(spreads + times(masses, rises), 1) * scale
    mass_sum = tl.zeros((ROWS,), tl.float32) + tl.sum(masses, 1)
    index = group * positions + position
    y = tl.load(target + index, mask=inside, other=0)
    known = kept & (y >= 0) & (y < CLASSES)
    picked = tl.load(scores + place(group, position, y, group_stride, stride, VECTOR, PLANAR), mask=known, other=0.0)
    target_distance = tl.where(known, (top - capped(picked.to(tl.float32), softcap)) * scale, 0.0)
    tl.store(checked_target + index, tl.where(known, y, tl.where(kept, CLASSES + 1, CLASSES)), mask=inside)
    if prediction is not None:
        # Only the first vector that holds the peak is known. It is read again, to find the class.
        peak = tl.max(peaks, 1)[:, None]
        lanes = tl.min(tl.where(peaks == peak, winners, CLASSES), 1)[:, None] + tl.arange(0, VECTOR)[None, :]
        is_class = kept[:, None] & (lanes < CLASSES)
        of_lanes = place(group, position[:, None], lanes, group_stride, stride, VECTOR, PLANAR)
        is_peak = is_class & (tl.load(scores + of_lanes, mask=is_class, other=0.0).to(tl.float32) == peak)
        winner = tl.min(tl.where(is_peak, lanes, CLASSES), 1)
        tl.store(prediction + index, tl.where(winner < CLASSES, winner, 0).to(tl.int64), mask=inside)

    entry = table + index
    if FINISHES:
        if not NORMALIZE:
            log_sum = tl.where(log_sum == log_sum, -top, log_sum)
        factor = upstream_of(index, inside, position_weight, 1, None)
        is_sound = known & ~(factor < 0)
        weight = tl.where(known, factor, 0.0)
        if class_weight is not None:
            target_weight = tl.load(class_weight + y, mask=known, other=0.0)
            is_sound = is_sound & ~(target_weight < 0)
            weight *= target_weight
        log_sum = tl.where(is_sound, log_sum, float("nan"))
        nll = target_distance + log_sum
        a = weight * confidence
        b = weight if WEIGHS_SMOOTHING else factor
        if DIVIDES_BY_MASS:
            b = b * share / tl.where(mass_sum == 0, 1.0, mass_sum)
        loss = weigh(a, nll) + weigh(b, spread + log_sum * mass_sum)
        k = tl.where(nll == nll, a + b * mass_sum, nll)
        tl.store(line(entry, LOSS, count), tl.where(kept, loss, 0.0), mask=inside)
        tl.store(line(entry, WEIGHT, count), tl.where(kept, weight, 0.0), mask=inside)
        tl.store(line(entry, NLL, count), tl.where(kept, nll, 0.0), mask=inside)
        tl.store(line(entry, A, count), tl.where(kept, a, 0.0), mask=inside)
        tl.store(line(entry, B, count), tl.where(kept, b, 0.0), mask=inside)
        tl.store(line(entry, K, count), tl.where(kept, k, 0.0), mask=inside)
    else:
        tl.store(line(entry, TARGET_DISTANCE, count), tl.where(kept, target_distance, 0.0), mask=inside)
        tl.store(line(entry, MASS_DISTANCE, count), tl.where(kept, spread, 0.0), mask=inside)
        tl.store(line(entry, MASS, count), tl.where(kept, mass_sum, 0.0), mask=inside)
    tl.store(line(entry, MAXIMUM, count), tl.where(kept, top, 0.0), mask=inside)
    tl.store(line(entry, LOG_SUM, count), tl.where(kept, log_sum, 0.0), mask=inside)


@triton.jit(do_not_specialize=["table", "count"])
def row_terms(
    table: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    focal_gamma: tl.tensor,
    z_loss: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the focal term and then the z-loss to a `RowTable`, in place. The strength of an absent term is None."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    entry, inside = table + index, index < count
    loss = tl.load(line(entry, LOSS, count), mask=inside)
    k = tl.load(line(entry, K, count), mask=inside)
    if focal_gamma is not None:
        nll = tl.load(line(entry, NLL, count), mask=inside)
        hit = tl.exp(-nll)
        series = nll * (1 - nll / 2 * (1 - nll / 3 * (1 - nll / 4 * (1 - nll / 5 * (1 - nll / 6)))))
        miss = tl.where(nll < 0.2, series, 1 - hit)  # `-expm1(-nll)`, which Triton's interpreter lacks
        is_certain = miss < TINY
        focus = tl.where(is_certain, 0.0, tl.exp(tl.log(miss) * focal_gamma))
        slope = tl.where(is_certain, 0.0, tl.exp(tl.log(miss) * (focal_gamma - 1))) * focal_gamma * hit
        along_nll = slope * tl.where(tl.abs(loss) == float("inf"), 0.0, loss)
        a = tl.load(line(entry, A, count), mask=inside)
        b = tl.load(line(entry, B, count), mask=inside)
        tl.store(line(entry, A, count), focus * a + along_nll, mask=inside)
        tl.store(line(entry, B, count), focus * b, mask=inside)
        loss, k = weigh(focus, loss), focus * k + along_nll
    if z_loss is not None:
        logsumexp = tl.load(line(entry, MAXIMUM, count), mask=inside) * scale
        logsumexp += tl.load(line(entry, LOG_SUM, count), mask=inside)
        strength = z_loss * tl.load(line(entry, WEIGHT, count), mask=inside)
        loss, k = loss + strength * (logsumexp * logsumexp), k + 2 * strength * logsumexp
    tl.store(line(entry, LOSS, count), loss, mask=inside)
    tl.store(line(entry, K, count), k, mask=inside)


@triton.jit(do_not_specialize=[*SIZES, *GRADIENT_SIZES, "table", "checked_target", "extra"])
def gradient(
    scores: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    table: tl.tensor,
    checked_target: tl.tensor,
    prior: tl.tensor,
    share: tl.tensor,
    pad: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    grad_values: tl.tensor,
    grad_values_stride: tl.tensor,
    factor: tl.tensor,
    extra: tl.tensor,
    extra_scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    READS_SCORES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    WHOLE_VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    if WHOLE_VECTORS:
        classes = classes // VECTOR * VECTOR  # which proves it to the compiler
    blocks = tl.cdiv(classes, BLOCK)
    group, position = locate(tl.program_id(0) // blocks, positions, ROWS)
    index, inside = group * positions + position, position < positions
    y = tl.load(checked_target + index, mask=inside, other=classes).to(tl.int32)[:, None]
    start, position = tl.program_id(0) % blocks * BLOCK, position[:, None]
    c = start + tl.arange(0, BLOCK)[None, :]
    stored = inside[:, None] & is_in_vectors(c, classes, VECTOR)

    x = tl.zeros((ROWS, BLOCK), tl.float32)
    if READS_SCORES:
        wanted = stored if PLANAR else stored & (y != classes)
        at = place(group, position, c, group_stride, stride, VECTOR, PLANAR)
        x = capped(tl.load(scores + at, mask=wanted, other=0.0).to(tl.float32), softcap)
    mass = mass_from(start, prior, share, pad, classes, BLOCK, VECTOR)
    upstream = upstream_of(index, inside, grad_values, grad_values_stride, factor)[:, None]
    value = own_gradient(x, c == y, mass, table + index, count, inside, upstream, scale, NORMALIZE)
    if extra is not None:
        value += extra_gradient(x, extra + index, count, inside, extra_scale)
    value = tl.where(y == classes, 0.0, through_cap(value, x, softcap))
    at = place(group, position, c, positions.to(tl.int64) * classes, out_stride, VECTOR, PLANAR)
    tl.store(out + at, value.to(out.dtype.element_ty), mask=stored)


@triton.jit(do_not_specialize=["losses", "loss_count", "divisors", "divisor_count"])
def mean(
    losses: tl.tensor,
    loss_count: tl.tensor,
    divisors: tl.tensor,
    divisor_count: tl.tensor,
    result: tl.tensor,
    reciprocal: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program, and one tile of each vector."""
    index = tl.arange(0, BLOCK)
    total = tl.sum(tl.load(losses + index, mask=index < loss_count, other=0.0), 0)
    divisor = tl.sum(tl.load(divisors + index, mask=index < divisor_count, other=0.0), 0)
    tl.store(result, tl.where((divisor == 0) & (total == total), 0.0, total / divisor))
    tl.store(reciprocal, tl.where(divisor == 0, 0.0, 1 / divisor))
