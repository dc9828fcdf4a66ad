"""The Triton kernels that write a sample's entries, as `kernels/sample.py` defines them. The draw has two levels.

A program sums the chances of each block of its row's classes, and then reads again only the blocks that hold a point.
Within those, and from block to block, chances are added as integers, which is exact in any order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from xentw.kernels import sample
from xentw.kernels.cuda import launching
from xentw.kernels.cuda.pieces import LOG2_E, capped, through_cap
from xentw.kernels.interface import SAVED_PADDING

CERTAIN = tl.constexpr(float(sample.CERTAIN))
# A block gets a little more room than its float32 sum, so that rounding cuts no class short. A point that falls into
# the extra room draws nothing.
ROOM = tl.constexpr(sample.CERTAIN * (1 + 2**-20))
TILE = tl.constexpr(64)  # the blocks that a program reads at a time
SCAN = tl.constexpr(512)  # the blocks' sums that it adds up at a time


def draw_entries(
    scores: Tensor,
    gradient: sample.SoftmaxGradient,
    checked_target: Tensor,
    uniform: Tensor,
    classes: Tensor,
    values: Tensor,
) -> None:
    positions, class_count = scores.shape
    # Short rows take short blocks, or the second level would read more than the first.
    block = 32 if class_count <= 16384 else 64 if class_count <= 32768 else 128
    blocks = math.ceil(class_count / block)
    samples = classes.shape[1] - (gradient.a is not None)
    arguments: launching.Arguments = {
        "scores": scores,
        "stride": scores.stride(0),
        "maximum": gradient.maximum,
        "log_sum": gradient.log_sum,
        "k": gradient.k,
        "a": gradient.a,
        "softcap": gradient.softcap or None,
        "scale": gradient.scale,
        "gain": gradient.gain,
        "checked_target": checked_target,
        "uniform": uniform,
        "ends": scores.new_empty(positions, blocks, dtype=torch.int64),
        "classes": classes,
        "values": values,
        "ENTRIES": classes.stride(0),
        "SAMPLES": samples,
        "LOG2_SAMPLES": math.log2(samples),
        "CLASSES": class_count,
        "BLOCK": block,
        "VECTOR": 16 // scores.itemsize,
        "HALVINGS": blocks.bit_length(),
    }
    launching.run(draw, arguments, beside=scores, programs=positions, warps=block // 16)


def take_entries(scores: Tensor, teacher: sample.TeacherEntries, classes: Tensor, values: Tensor) -> None:
    positions, class_count = scores.shape
    arguments: launching.Arguments = {
        "scores": scores,
        "stride": scores.stride(0),
        "count": positions,
        "named": teacher.classes,
        "log_probs": teacher.log_probs,
        "gradient": teacher.gradient,
        "loss": teacher.loss,
        "softcap": teacher.softcap or None,
        "classes": classes,
        "values": values,
        "ENTRIES": classes.stride(0),
        "NAMED": classes.shape[1],
        "CLASSES": class_count,
        "PADDING": SAVED_PADDING,
    }
    launching.run(take, arguments, beside=scores, programs=positions, warps=2)


@triton.jit(do_not_specialize=["count", "named", "log_probs", "gradient", "loss", "classes", "values"])
def take(
    scores: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    named: tl.tensor,
    log_probs: tl.tensor,
    gradient: tl.tensor,
    loss: tl.tensor,
    softcap: tl.tensor,
    classes: tl.tensor,
    values: tl.tensor,
    ENTRIES: tl.constexpr,
    NAMED: tl.constexpr,
    CLASSES: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64)
    row_loss = tl.load(loss + position)
    for first in range(0, NAMED, TILE):
        place = first + tl.arange(0, TILE)
        exists = place < NAMED
        c = tl.minimum(tl.maximum(tl.load(named + position * NAMED + place, mask=exists, other=0), 0), CLASSES - 1)
        at = scores + position * stride + c
        pull = tl.load(gradient + place.to(tl.int64) * count + position, mask=exists, other=0.0)
        pull = tl.where(row_loss == row_loss, pull, row_loss)
        value = through_cap(pull, capped(tl.load(at).to(tl.float32), softcap), softcap)
        tl.store(classes + position * ENTRIES + place, tl.where(pull == 0, CLASSES, c).to(tl.int32), mask=exists)
        tl.store(values + position * ENTRIES + place, tl.where(pull == 0, 0.0, value), mask=exists)
        tl.debug_barrier()  # Another thread may read a score than the one that writes it.
        is_named = tl.load(log_probs + position * NAMED + place, mask=exists, other=PADDING) > PADDING
        tl.store(at, tl.full((TILE,), -float("inf"), tl.float32).to(scores.dtype.element_ty), mask=is_named)


@triton.jit
def _chances(x: tl.tensor, softcap: tl.tensor, top: tl.tensor, slope: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Of uncapped scores. A NaN, which has no integer, becomes 1."""
    expected = tl.exp2((capped(x.to(tl.float32), softcap) - top) * slope + shift)
    return tl.where(expected < 1, expected, 1.0)


@triton.jit
def _load_blocks(
    row: tl.tensor,
    blocks: tl.tensor,
    wanted: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """The scores of some blocks, and -inf past the last class. The row's padding is read, to keep the loads wide."""
    c = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(row + c, mask=wanted[:, None] & (c < (CLASSES + VECTOR - 1) // VECTOR * VECTOR), other=0.0)
    return tl.where(wanted[:, None] & (c < CLASSES), x.to(tl.float32), -float("inf"))


@triton.jit
def _accumulate(ends: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Replace the blocks' sums by their running sum, for all threads to read."""
    tl.debug_barrier()
    total = tl.zeros((), tl.int64)
    for first in range(0, BLOCKS, SCAN):
        block = first + tl.arange(0, SCAN)
        sums = tl.load(ends + block, mask=block < BLOCKS, other=0)
        tl.store(ends + block, total + tl.cumsum(sums, 0), mask=block < BLOCKS)
        total += tl.sum(sums, 0)
    tl.debug_barrier()


@triton.jit
def _search(ends: tl.tensor, points: tl.tensor, BLOCKS: tl.constexpr, HALVINGS: tl.constexpr) -> tuple:
    """The block that holds each point, or `BLOCKS`, and how far into that block the point lies."""
    block = tl.zeros(points.shape, tl.int32)
    before = tl.zeros(points.shape, tl.int64)
    for halving in range(HALVINGS):
        later = block + ((1 << (HALVINGS - 1)) >> halving)
        end = tl.load(ends + later - 1, mask=later <= BLOCKS, other=0)
        is_passed = (later <= BLOCKS) & (end <= points)
        block = tl.where(is_passed, later, block)
        before = tl.where(is_passed, end, before)
    return block, points - before


@triton.jit(do_not_specialize=["maximum", "log_sum", "k", "checked_target", "uniform", "classes", "values", "a"])
def draw(
    scores: tl.tensor,
    stride: tl.tensor,
    maximum: tl.tensor,
    log_sum: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    checked_target: tl.tensor,
    uniform: tl.tensor,
    ends: tl.tensor,
    classes: tl.tensor,
    values: tl.tensor,
    ENTRIES: tl.constexpr,
    SAMPLES: tl.constexpr,
    LOG2_SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    HALVINGS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    WHOLE: tl.constexpr = (BLOCKS - 1) // TILE * TILE  # the blocks before the last tile
    position = tl.program_id(0).to(tl.int64)
    row = scores + position * (stride // VECTOR * VECTOR)  # a multiple already, which this proves to the compiler
    ends += position * BLOCKS
    classes += position * ENTRIES
    values += position * ENTRIES
    y = tl.load(checked_target + position).to(tl.int32)
    top, slope = tl.load(maximum + position), scale * LOG2_E
    log2_sum = tl.load(log_sum + position) * LOG2_E
    shift = LOG2_SAMPLES - log2_sum
    row_k = tl.load(k + position)

    if y != CLASSES:
        for first in range(0, WHOLE, TILE):
            block = first + tl.arange(0, TILE)
            x = tl.load(row + block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :])
            tl.store(ends + block, (tl.sum(_chances(x, softcap, top, slope, shift), 1) * ROOM).to(tl.int64))
        last = tl.arange(0, TILE) + WHOLE
        rest = _chances(_load_blocks(row, last, last < BLOCKS, CLASSES, BLOCK, VECTOR), softcap, top, slope, shift)
        tl.store(ends + last, (tl.sum(rest, 1) * ROOM).to(tl.int64), mask=last < BLOCKS)
        _accumulate(ends, BLOCKS)

    if a is not None:
        target = tl.minimum(y, CLASSES - 1)
        score = capped(tl.load(row + target).to(tl.float32), softcap)
        exact = gain * (row_k * tl.exp2((score - top) * slope - log2_sum) - tl.load(a + position))
        tl.store(classes, tl.where(y == CLASSES, CLASSES, target))
        tl.store(values, tl.where(y == CLASSES, 0.0, through_cap(exact, score, softcap)))
        classes += 1
        values += 1

    offset = (tl.load(uniform + position) * CERTAIN).to(tl.int64)
    for first_place in range(0, SAMPLES, TILE):
        place = first_place + tl.arange(0, TILE)
        held_by, distance = _search(ends, offset + (place * CERTAIN).to(tl.int64), BLOCKS, HALVINGS)
        is_held = (y != CLASSES) & (place < SAMPLES) & (held_by < BLOCKS)
        chances = _chances(_load_blocks(row, held_by, is_held, CLASSES, BLOCK, VECTOR), softcap, top, slope, shift)
        passed = tl.sum((tl.cumsum((chances * CERTAIN).to(tl.int64), 1) <= distance[:, None]).to(tl.int32), 1)
        drawn = held_by * BLOCK + passed
        is_drawn = is_held & (passed < BLOCK) & (drawn < CLASSES)
        if a is not None:
            is_drawn &= drawn != y

        picked = capped(tl.load(row + drawn, mask=is_drawn, other=0.0).to(tl.float32), softcap)
        value = gain * row_k * tl.maximum(tl.exp2((picked - top) * slope - log2_sum), 1 / SAMPLES)
        tl.store(classes + place, tl.where(is_drawn, drawn, CLASSES), mask=place < SAMPLES)
        tl.store(values + place, tl.where(is_drawn, through_cap(value, picked, softcap), 0.0), mask=place < SAMPLES)
