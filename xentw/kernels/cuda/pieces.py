"""What the Triton kernels share. A program works on tiles of ROWS positions by BLOCK classes."""

import os

import torch
import triton
import triton.language as tl

from xentw.kernels.cuda.lines import EXTRA_K, EXTRA_LOG_SUM, EXTRA_MAXIMUM, EXTRA_TILT, LOG_SUM, MAXIMUM, A, B, K

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite first maximum: blocks of -inf give no inf - inf
TINY = tl.constexpr(1.1754943508222875e-38)  # the least normal float32
SIZES = ["count", "positions", "group_stride", "stride"]  # they change with the batch: nothing is specialised on them
GRADIENT_SIZES = ["classes", "pad", "grad_values", "grad_values_stride", "out_stride"]
_HAS_PTX = tl.constexpr(torch.version.hip is None and os.environ.get("TRITON_INTERPRET") != "1")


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
def is_in_vectors(c: tl.tensor, classes: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Whether `c` is a class, or the padding that fills the last vector. A mask within a vector narrows all."""
    return c < (classes + VECTOR - 1) // VECTOR * VECTOR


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
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """`1 / x` to within an ulp. On NVIDIA's GPUs it takes one instruction, where a division takes six."""
    if _HAS_PTX:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def log_mixture(s: tl.tensor, t: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The log of `(1 - share) * s + share * t`, finite even where both are 0. `tl.log` takes 20 instructions more."""
    m = s + share * (t - s) + TINY
    if _HAS_PTX:
        bits = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [m], tl.float32, True, 1)
    else:
        bits = tl.log2(m)
    return bits * LN_2


@triton.jit
def times(share: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`share * x`, and 0 where `share` is 0, whatever `x` holds. `weigh` would keep a NaN."""
    return share * tl.where(share == 0, 0.0, x)


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """`softcap * tanh(x / softcap)`, or `x` if `softcap` is None. An infinity stays as it is."""
    if softcap is not None:
        bits = x * (2 * LOG2_E / softcap)
        limit = softcap + x * 1e-30 * 1e-30  # only an infinity survives these factors, and needs no comparison
        far = limit - 2 * softcap * _reciprocal(tl.exp2(bits) + 1)
        # Near 0 that difference cancels. There a least-squares fit of `tanh(z) / z` takes over, which is off by 2e-8.
        square = bits * bits
        near = x * (1 + square * (-0.040037417 + square * (0.0019209273 + square * -8.7251992e-05)))
        x = tl.where(square < 0.75, near, far)
    return x


@triton.jit
def load_block(
    at: tl.tensor,
    wanted: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    WHOLE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Scores in float32. In rows that are not `wanted` they are -inf, and unless `WHOLE` also past the last class."""
    x = tl.load(at, mask=wanted & is_in_vectors(c, classes, VECTOR), other=-float("inf")).to(tl.float32)
    if not WHOLE:
        x = tl.where(c < classes, x, -float("inf"))
    return x


@triton.jit
def through_cap(gradient: tl.tensor, x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through the cap. `x` is capped already."""
    if softcap is not None:
        tanh = x * (1 / softcap)
        gradient *= tl.maximum(1 - tanh * tanh, 0.0)
    return gradient


@triton.jit
def mass_from(
    start: tl.tensor,
    prior: tl.tensor,
    share: tl.tensor,
    pad: tl.tensor,
    classes: tl.tensor,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """A block of the mass, spread over the threads as the scores are. Only a prior's ends at the last class.

    Left alone, Triton gives each thread 4 floats of a prior, and then moves them through shared memory.
    """
    c = start + tl.arange(0, BLOCK)[None, :]
    mass = tl.where(c != pad, share, 0.0)
    if prior is not None:
        if VECTOR == 8:
            at = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 4)[None, :]
            low = tl.load(prior + at, mask=at < classes, other=0.0)
            shares = tl.permute(tl.join(low, tl.load(prior + at + 4, mask=at + 4 < classes, other=0.0)), (0, 2, 1))
        else:
            at = tl.max_contiguous(start + tl.arange(0, BLOCK), VECTOR)
            shares = tl.load(prior + at, mask=at < classes, other=0.0)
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
def log2_softmax(
    x: tl.tensor, maximum: tl.tensor, log_sum: tl.tensor, inside: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Of capped scores. `maximum` and `log_sum` point to their rows' statistics."""
    return (x - column(maximum, inside)) * (scale * LOG2_E) - column(log_sum, inside) * LOG2_E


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
        softmax = tl.exp2(log2_softmax(x, line(entry, MAXIMUM, count), line(entry, LOG_SUM, count), inside, scale))
    a = factor * column(line(entry, A, count), inside)
    b = factor * column(line(entry, B, count), inside)
    k = factor * column(line(entry, K, count), inside)
    return k * softmax - b * mass - tl.where(is_target, a, 0.0)


@triton.jit
def extra_gradient(x: tl.tensor, entry: tl.tensor, count: tl.tensor, inside: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The extra part of a gradient. `entry` points into the first line of an `ExtraGradientTable`."""
    log2_q = log2_softmax(x, line(entry, EXTRA_MAXIMUM, count), line(entry, EXTRA_LOG_SUM, count), inside, scale)
    q = tl.exp2(log2_q)
    k = column(line(entry, EXTRA_K, count), inside)
    tilt = column(line(entry, EXTRA_TILT, count), inside)
    return tl.where(q == 0, 0.0, q * (k + tilt * LN_2 * log2_q))
