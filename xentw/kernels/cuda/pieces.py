"""What the Triton kernels share. A program works on tiles of ROWS positions by BLOCK classes."""

import triton
import triton.language as tl

from xentw.kernels.cuda.lines import LOG_SUM, MAXIMUM, A, B, K

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite first maximum: blocks of -inf give no inf - inf
SIZES = [
    "count",
    "positions",
    "group_stride",
    "stride",
]  # they change with the batch, so nothing is specialised on them


@triton.jit
def locate(tile: tl.tensor, positions: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """A tile's group and its positions in that group, in 64 bits."""
    tiles_in_group = tl.cdiv(positions, ROWS)
    return (tile // tiles_in_group).to(tl.int64), (tile % tiles_in_group).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def place(
    group: tl.tensor,
    position: tl.tensor,
    c: tl.tensor,
    group_stride: tl.tensor,
    stride: tl.tensor,
    VECTOR: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """Where scores lie. The strides are multiples of VECTOR; rounding them proves it to the compiler."""
    start, step = group * (group_stride // VECTOR * VECTOR), stride // VECTOR * VECTOR
    return start + position + c.to(tl.int64) * step if PLANAR else start + position * step + c


@triton.jit
def is_in_vectors(c: tl.tensor, CLASSES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Whether `c` is a class, or the padding that fills the last vector. A mask within a vector narrows all."""
    return c < (CLASSES + VECTOR - 1) // VECTOR * VECTOR


@triton.jit
def clear_padding(x: tl.tensor, c: tl.tensor, CLASSES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    if CLASSES % VECTOR != 0:
        x = tl.where(c < CLASSES, x, 0.0)
    return x


@triton.jit
def line(table: tl.tensor, number: tl.constexpr, count: tl.tensor) -> tl.tensor:
    return table + count.to(tl.int64) * number


@triton.jit
def column(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """One number a row. Loaded as a column, each would be read again for every class that a thread holds."""
    return tl.load(at, mask=inside, other=0.0)[:, None]


@triton.jit
def by_thread(x: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Split the class axis so that axes 1 and 3 lie within one thread: reducing over them needs no barrier."""
    return tl.reshape(x, (x.shape[0], x.shape[1] // (THREADS * VECTOR), THREADS, VECTOR))


@triton.jit
def thread_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 3), 1)


@triton.jit
def weigh(weight: tl.tensor, loss: tl.tensor) -> tl.tensor:
    return tl.where((weight == 0) & (loss == loss), 0.0, weight * loss)


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """`softcap` is None for no cap."""
    if softcap is not None:
        z = x * (1 / softcap)
        decay, square, far = tl.exp2(tl.abs(z) * (-2 * LOG2_E)), z * z, tl.abs(z) > 0.625
        # Near 0, where 1 - decay cancels, Lambert's continued fraction takes over.
        top = tl.where(far, tl.where(z > 0, 1 - decay, decay - 1), z * ((square + 105) * square + 945))
        bounded = softcap * top / tl.where(far, 1 + decay, (15 * square + 420) * square + 945)
        x = tl.where(x == -float("inf"), x, tl.where(x == float("inf"), float("nan"), bounded))
    return x


@triton.jit
def load_block(
    at: tl.tensor, wanted: tl.tensor, c: tl.tensor, softcap: tl.tensor, CLASSES: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Capped scores in float32, and -inf past the last class. Rows that are not `wanted` are not read."""
    x = tl.load(at, mask=wanted & is_in_vectors(c, CLASSES, VECTOR), other=0.0).to(tl.float32)
    return tl.where(c < CLASSES, capped(x, softcap), -float("inf"))


@triton.jit
def through_cap(gradient: tl.tensor, x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """`x` is capped already."""
    if softcap is not None:
        tanh = tl.where(x == -float("inf"), -1.0, x * (1 / softcap))
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit
def cap_slope(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The derivative of `capped`, at scores that are not capped yet."""
    return through_cap(tl.full(x.shape, 1.0, tl.float32), capped(x, softcap), softcap)


@triton.jit
def mass_from(
    start: tl.tensor,
    prior: tl.tensor,
    share: tl.tensor,
    pad: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """A block of the mass, spread over the threads as the scores are.

    Left alone, Triton gives each thread 4 floats of a prior, and then moves them through shared memory.
    """
    c = start + tl.arange(0, BLOCK)[None, :]
    mass = tl.where((c < CLASSES) & (c != pad), share, 0.0)
    if prior is not None:
        if VECTOR == 8:
            at = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 4)[None, :]
            low = tl.load(prior + at, mask=at < CLASSES, other=0.0)
            shares = tl.permute(tl.join(low, tl.load(prior + at + 4, mask=at + 4 < CLASSES, other=0.0)), (0, 2, 1))
        else:
            at = tl.max_contiguous(start + tl.arange(0, BLOCK), VECTOR)
            shares = tl.load(prior + at, mask=at < CLASSES, other=0.0)
        mass *= tl.reshape(shares, (1, BLOCK))
    return mass


@triton.jit
def classes_by_thread(
    start: tl.tensor,
    pad: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """How many of a block's classes, the pad aside, each thread holds. A sum over `mass_from` would cross threads."""
    total = tl.zeros((1, THREADS), tl.int32)
    for step in tl.static_range(0, BLOCK, THREADS * VECTOR):
        first = start + step + tl.arange(0, THREADS)[None, :] * VECTOR
        holds_pad = (first <= pad) & (pad < first + VECTOR)
        total += tl.minimum(tl.maximum(CLASSES - first, 0), VECTOR) - holds_pad.to(tl.int32)
    return total


@triton.jit
def upstream_of(
    index: tl.tensor, inside: tl.tensor, grad_values: tl.tensor, grad_values_stride: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    result = tl.full(index.shape, 1.0, tl.float32)
    if grad_values is not None:
        result = tl.load(grad_values + index * grad_values_stride, mask=inside, other=0.0)
    if factor is not None:
        result *= tl.load(factor)
    return result


@triton.jit
def own_gradient(
    x: tl.tensor,
    is_target: tl.tensor,
    mass: tl.tensor,
    entry: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
) -> tl.tensor:
    """The gradient of rows' own losses, with respect to their capped scores. `entry` points into the first line."""
    factor *= scale
    softmax = tl.zeros(x.shape, tl.float32)
    if NORMALIZE:
        shifted = x - column(line(entry, MAXIMUM, count), inside)
        log_sum = column(line(entry, LOG_SUM, count), inside)
        softmax = tl.exp2(shifted * (scale * LOG2_E) - log_sum * LOG2_E)
    a = factor * column(line(entry, A, count), inside)
    b = factor * column(line(entry, B, count), inside)
    k = factor * column(line(entry, K, count), inside)
    return k * softmax - b * mass - tl.where(is_target, a, 0.0)
