"""The two kernels in Triton. A program works on tiles of ROWS positions by BLOCK classes."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite first maximum: blocks of -inf give no inf - inf


@triton.jit
def _locate(
    tile: tl.tensor,
    positions: tl.tensor,
    group_stride: tl.tensor,
    position_stride: tl.tensor,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """A tile's group, its positions in that group, and their 64-bit offsets in the scores."""
    tiles_in_group = tl.cdiv(positions, ROWS)
    group = (tile // tiles_in_group).to(tl.int64)
    position = (tile % tiles_in_group).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    # The strides are multiples of VECTOR; rounding them proves it to the compiler.
    return group, position, group * (group_stride // VECTOR * VECTOR) + position * (position_stride // VECTOR * VECTOR)


@triton.jit
def _by_thread(x: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Split the class axis so that axes 1 and 3 lie within one thread: reducing over them needs no barrier."""
    return tl.reshape(x, (x.shape[0], x.shape[1] // (THREADS * VECTOR), THREADS, VECTOR))


@triton.jit
def _load_mass(
    mass: tl.tensor, start: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """A block of the mass vector, spread over the threads as the scores are.

    Left alone, Triton gives each thread 4 floats, and then moves them through shared memory in every iteration.
    """
    if VECTOR == 8:
        c = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 4)[None, :]
        low, high = tl.load(mass + c, mask=c < CLASSES, other=0.0), tl.load(mass + c + 4, mask=c < CLASSES, other=0.0)
        shares = tl.permute(tl.join(low, high), (0, 2, 1))
    else:
        c = tl.max_contiguous(start + tl.arange(0, BLOCK), VECTOR)
        shares = tl.load(mass + c, mask=c < CLASSES, other=0.0)
    return tl.reshape(shares, (1, BLOCK))


@triton.jit
def statistics(
    scores: tl.tensor,
    positions: tl.tensor,
    group_stride: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    target: tl.tensor,
    mass: tl.tensor,
    scale: tl.tensor,
    maximum: tl.tensor,
    log_sum: tl.tensor,
    nll: tl.tensor,
    smooth: tl.tensor,
    best: tl.tensor,
    NORMALIZE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    group, position, row = _locate(tl.program_id(0), positions, group_stride, position_stride, ROWS, VECTOR)
    index, inside = group * positions + position, position < positions
    y = tl.load(target + index, mask=inside, other=CLASSES)
    valid = (y >= 0) & (y < CLASSES)
    wanted = inside if PLANAR else valid  # skipping single positions of a plane would only break up the loads

    # An online softmax in each thread: its sums are relative to its own maximum so far.
    tops = tl.full((ROWS, THREADS), _LOWEST, tl.float32)
    exps = tl.zeros((ROWS, THREADS), tl.float32)
    distances = tl.zeros((ROWS, THREADS), tl.float32)
    masses = tl.zeros((1, THREADS), tl.float32)
    winners = tl.zeros((ROWS, THREADS), tl.int32)
    for start in range(0, CLASSES, BLOCK):
        c = start + tl.arange(0, BLOCK)[None, :]
        mask = wanted[:, None] & (c < CLASSES)
        x = tl.load(scores + row[:, None] + c.to(tl.int64) * class_stride, mask=mask, other=0.0).to(tl.float32)
        x = _by_thread(tl.where(c < CLASSES, x, -float("inf")), THREADS, VECTOR)
        new_tops = tl.maximum(tops, tl.max(tl.max(x, 3), 1))
        rise = new_tops - tops
        distance = new_tops[:, None, :, None] - x
        decay = -scale * _LOG2_E
        exps = exps * tl.exp2(rise * decay) + tl.sum(tl.sum(tl.exp2(distance * decay), 3), 1)
        if mass is not None:
            share = _by_thread(_load_mass(mass, start, CLASSES, BLOCK, VECTOR), THREADS, VECTOR)
            distances += masses * tl.where(masses == 0, 0.0, rise)
            distances += tl.sum(tl.sum(share * tl.where(share == 0, 0.0, distance), 3), 1)
            masses += tl.sum(tl.sum(share, 3), 1)
        if best is not None:
            firsts = tl.min(tl.min(tl.where(distance == 0, _by_thread(c, THREADS, VECTOR), CLASSES), 3), 1)
            winners = tl.where(rise > 0, firsts, winners)
        tops = new_tops

    top = tl.max(tops, 1)
    rises = top[:, None] - tops
    exp_sum = tl.sum(exps * tl.exp2(rises * (-scale * _LOG2_E)), 1)  # a NaN, which `max` may drop, shows here
    distance_sum = tl.sum(distances + masses * tl.where(masses == 0, 0.0, rises), 1)
    offset = tl.log(exp_sum) if NORMALIZE else exp_sum * 0 - top
    offset = tl.where(valid, offset, float("nan"))
    picked = tl.load(scores + row + y * class_stride, mask=valid, other=0.0).to(tl.float32)
    kept = y != CLASSES
    tl.store(maximum + index, tl.where(kept, top, 0.0), mask=inside)
    tl.store(log_sum + index, tl.where(kept, offset, 0.0), mask=inside)
    target_term = (top - picked) * scale + offset if NORMALIZE else offset * 0 - picked
    tl.store(nll + index, tl.where(kept, target_term, 0.0), mask=inside)
    tl.store(smooth + index, tl.where(kept, distance_sum * scale + offset * tl.sum(masses, 1), 0.0), mask=inside)
    if best is not None:
        winner = tl.min(tl.where(rises == 0, winners, CLASSES), 1)
        tl.store(best + index, tl.where(valid, winner, 0).to(tl.int64), mask=inside)


@triton.jit
def gradient(
    scores: tl.tensor,
    positions: tl.tensor,
    group_stride: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    target: tl.tensor,
    mass: tl.tensor,
    scale: tl.tensor,
    maximum: tl.tensor,
    log_sum: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    NORMALIZE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    group, position, row = _locate(tl.program_id(0) // blocks, positions, group_stride, position_stride, ROWS, VECTOR)
    c = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    index, inside = (group * positions + position)[:, None], (position < positions)[:, None]
    y = tl.load(target + index, mask=inside, other=CLASSES)
    offset = tl.load(log_sum + index, mask=inside, other=0.0)

    if NORMALIZE:
        wanted = inside if PLANAR else y != CLASSES
        x = tl.load(scores + row[:, None] + c.to(tl.int64) * class_stride, mask=wanted & (c < CLASSES), other=0.0)
        shifted = x.to(tl.float32) - tl.load(maximum + index, mask=inside, other=0.0)
        value = tl.load(k + index, mask=inside, other=0.0) * tl.exp2(shifted * (scale * _LOG2_E) - offset * _LOG2_E)
    else:
        value = tl.broadcast_to(offset * 0, (ROWS, BLOCK))  # 0, or NaN for a broken position
    if mass is not None:
        value -= tl.load(b + index, mask=inside, other=0.0) * tl.load(mass + c, mask=c < CLASSES, other=0.0)
    value -= tl.where(c == y.to(tl.int32), tl.load(a + index, mask=inside, other=0.0), 0.0)
    stride = out_stride // VECTOR * VECTOR
    place = (group * CLASSES + c) * stride + position[:, None] if PLANAR else index * stride + c
    tl.store(out + place, tl.where(y == CLASSES, 0.0, value).to(out.dtype.element_ty), mask=inside & (c < CLASSES))
