"""The products of a sampled gradient in Triton: weighted sums of a table's rows, in float32 and in a fixed order.

A *bag* is the entries that add up to one row of the result. A common class is drawn at every position, so its bag is
long. Each *piece* of the sorted entries that lies within one bag is therefore summed first, by programs of its own.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from xentw.kernels.cuda import launching
from xentw.kernels.sample import SampledGradient

PIECE = tl.constexpr(128)  # entries
STEP = tl.constexpr(8)  # the rows of a table that a program reads at a time
BLOCK = tl.constexpr(256)  # the columns that a program sums
_MOST_DENSE_PIECES = 256


def sample_product(sample: SampledGradient, weight: Tensor) -> Tensor:
    positions, entries = sample.classes.shape
    out = weight.new_empty(positions, weight.shape[1])
    arguments: launching.Arguments = {
        "classes": sample.classes,
        "values": sample.values,
        "left": sample.by_position,
        "right": _weighted_sum(sample.by_class, weight),
        "out": out,
        "ENTRIES": entries,
        "CLASSES": weight.shape[0],
    }
    _launch(position_sums, weight, arguments, sums=positions)
    return out


def transposed_sample_products(sample: SampledGradient, class_count: int, tables: Sequence[Tensor]) -> list[Tensor]:
    ordered, order = sample.classes.view(-1).sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(class_count + 1, dtype=ordered.dtype, device=ordered.device))
    piece_count = ordered.shape[0] // PIECE.value
    products = []
    for table in tables:
        pieces = sample.values.new_empty(piece_count, table.shape[1])
        out = table.new_empty(class_count, table.shape[1])
        entries: launching.Arguments = {
            "order": order,
            "values": sample.values,
            "pieces": pieces,
            "ENTRIES": sample.classes.shape[1],
        }
        _launch(piece_sums, table, entries | {"ordered": ordered, "CLASSES": class_count}, sums=piece_count)
        outer: launching.Arguments = {"left": sample.by_class, "right": _weighted_sum(sample.by_position, table)}
        _launch(class_sums, table, entries | outer | {"starts": starts, "out": out}, sums=class_count)
        products.append(out)
    return products


def _weighted_sum(weights: Tensor | None, table: Tensor) -> Tensor | None:
    """`weights @ table` in float32. `torch.mv` would round the weights to the table's dtype, and overflow float16."""
    if weights is None:
        return None
    count, width = table.shape
    length = max(math.ceil(count / _MOST_DENSE_PIECES), 4 * STEP.value)
    pieces = weights.new_empty(math.ceil(count / length), width)
    arguments: launching.Arguments = {"weights": weights, "count": count, "length": length, "pieces": pieces}
    _launch(dense_sums, table, arguments, sums=pieces.shape[0])
    return pieces.sum(0)


def _launch(kernel: triton.JITFunction, table: Tensor, arguments: launching.Arguments, *, sums: int) -> None:
    """One warp for each block of columns of each sum."""
    width = table.shape[1]
    arguments.update(table=table, WIDTH=width)
    launching.run(kernel, arguments, beside=table, programs=sums * math.ceil(width / BLOCK.value), warps=1)


@triton.jit
def _locate(WIDTH: tl.constexpr) -> tuple:
    """This program's sum, and its columns."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _rows(table: tl.tensor, rows: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    at = table + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(at, mask=wanted[:, None] & (columns < WIDTH)[None, :], other=0.0).to(tl.float32)


@triton.jit
def _store(
    out: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Write a row of the result, with its share of `outer(left, right)` if those are given."""
    if left is not None:
        total += tl.load(left + row) * tl.load(right + columns, mask=columns < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["weights", "count", "length"])
def dense_sums(
    table: tl.tensor, weights: tl.tensor, count: tl.tensor, length: tl.tensor, pieces: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """The weighted sum of each piece of the table's own rows. It skips those of weight 0, such as ignored ones."""
    piece, columns = _locate(WIDTH)
    total = tl.zeros((BLOCK,), tl.float32)
    end = tl.minimum((piece + 1) * length, count)
    for first in range(0, length, STEP):
        rows = piece * length + first + tl.arange(0, STEP)
        shares = tl.load(weights + rows, mask=rows < end, other=0.0)
        total += tl.sum(shares[:, None] * _rows(table, rows, shares != 0, columns, WIDTH), 0)
    _store(pieces, piece, columns, total, None, None, WIDTH)


@triton.jit
def position_sums(
    table: tl.tensor,
    classes: tl.tensor,
    values: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    ENTRIES: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The bag of each position. All are equally long."""
    position, columns = _locate(WIDTH)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, ENTRIES, STEP):
        place = first + tl.arange(0, STEP)
        rows = tl.load(classes + position * ENTRIES + place, mask=place < ENTRIES, other=CLASSES)
        shares = tl.load(values + position * ENTRIES + place, mask=place < ENTRIES, other=0.0)
        total += tl.sum(shares[:, None] * _rows(table, rows, rows < CLASSES, columns, WIDTH), 0)
    _store(out, position, columns, total, left, right, WIDTH)


@triton.jit
def _sorted_sum(
    table: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Of the entries whose numbers `order` points to."""
    entry = tl.load(order, mask=wanted, other=0)
    shares = tl.load(values + entry, mask=wanted, other=0.0)
    return tl.sum(shares[:, None] * _rows(table, entry // ENTRIES, wanted, columns, WIDTH), 0)


@triton.jit
def piece_sums(
    table: tl.tensor,
    ordered: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    pieces: tl.tensor,
    ENTRIES: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each piece that lies within the bag of one class. Nothing is written for the others."""
    piece, columns = _locate(WIDTH)
    first_class = tl.load(ordered + piece * PIECE)
    if (first_class < CLASSES) & (first_class == tl.load(ordered + piece * PIECE + PIECE - 1)):
        total = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, PIECE, STEP):
            place = first + tl.arange(0, STEP)
            at = order + piece * PIECE + place
            total += _sorted_sum(table, at, values, place < PIECE, columns, ENTRIES, WIDTH)
        _store(pieces, piece, columns, total, None, None, WIDTH)


@triton.jit
def class_sums(
    table: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    pieces: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The bag of each class: its whole pieces, and the loose entries before and after them."""
    c, columns = _locate(WIDTH)
    start, end = tl.load(starts + c), tl.load(starts + c + 1)
    first_piece = (start + PIECE - 1) // PIECE
    piece_count = tl.maximum(end // PIECE - first_piece, 0).to(tl.int32)
    leading = (first_piece * PIECE - start).to(tl.int32)
    loose = (end - start - piece_count * PIECE).to(tl.int32)

    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, loose, STEP):
        place = first + tl.arange(0, STEP)
        at = order + start + tl.where(place < leading, place, place + piece_count * PIECE)
        total += _sorted_sum(table, at, values, place < loose, columns, ENTRIES, WIDTH)
    for done in range(0, piece_count, STEP):
        piece = done + tl.arange(0, STEP)
        total += tl.sum(_rows(pieces, first_piece + piece, piece < piece_count, columns, WIDTH), 0)
    _store(out, c, columns, total, left, right, WIDTH)
