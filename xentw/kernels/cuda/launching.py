"""How scores are cut into tiles, and how a kernel is launched on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from xentw.kernels.interface import is_planar

Arguments = dict[str, Tensor | float | None]

_VECTOR_BYTES = 16
_THREADS_IN_A_WARP = 32
_ENTRY_WARPS = 4
# Given no limit, NVIDIA's assembler picks a low one, and spills a few registers to keep to it.
REGISTER_LIMIT = {} if torch.version.hip else {"maxnreg": 128}


class Tile(NamedTuple):
    rows: int  # several, so that the work on the mass is shared
    block: int  # classes
    warps: int


# For rows of up to so many classes. A fixed table, so that no step is spent on autotuning.
_ROW_TILES = {
    32: Tile(rows=64, block=32, warps=4),
    256: Tile(rows=16, block=256, warps=4),
    1024: Tile(rows=4, block=1024, warps=4),
    8192: Tile(rows=2, block=2048, warps=4),
    math.inf: Tile(rows=2, block=4096, warps=8),
}
_PLANAR_TILE = Tile(rows=256, block=4, warps=4)


def launch_rows(kernel: KernelInterface, tensors: Sequence[Tensor], load: int, arguments: Arguments) -> None:
    """Run a kernel in which each program walks along all the classes of its rows.

    Args:
        kernel: It is compiled for each number of classes.
        tensors: All that it reads or writes of positions x classes. The first is its `scores`.
        load: 1 or 2. A tile has that many times fewer rows, for a kernel that needs more registers a row.
        arguments: All but those that describe `scores` and the tile.
    """
    classes = tensors[0].shape[-1]
    tile, vector, tiles = _cut(tensors, classes, load, arguments)
    threads = 1 if tile is _PLANAR_TILE else min(_THREADS_IN_A_WARP * tile.warps, tile.block // vector)
    arguments.update(CLASSES=classes, THREADS=threads)
    run(kernel, arguments, beside=tensors[0], programs=tiles, warps=tile.warps)


def launch_blocks(kernel: KernelInterface, tensors: Sequence[Tensor], load: int, arguments: Arguments) -> None:
    """Run a kernel in which each program takes one block of its rows' classes, and writes the last of `tensors`.

    It is not compiled for each number of classes, since the plan "recompute" fits that to the number of rows.
    """
    classes = tensors[0].shape[-1]
    tile, vector, tiles = _cut(tensors, min(tensors[-1].stride(-2), 8192), load, arguments)
    arguments.update(classes=classes, WHOLE_VECTORS=classes % vector == 0)
    run(kernel, arguments, beside=tensors[0], programs=tiles * -(-classes // tile.block), warps=tile.warps)


def launch_entries(kernel: KernelInterface, scores: Tensor, entries: int, arguments: Arguments) -> None:
    """Run a kernel on so many entries of each row of `scores`. A program takes all the entries of its rows."""
    count, block = scores.shape[0], 1 << max(entries - 1, 0).bit_length()
    rows = max(_THREADS_IN_A_WARP * _ENTRY_WARPS // block, 1)
    arguments.update(scores=scores, stride=scores.stride(0), count=count, ENTRIES=entries, ROWS=rows, BLOCK=block)
    run(kernel, arguments, beside=scores, programs=-(-count // rows), warps=_ENTRY_WARPS)


def run(kernel: KernelInterface, arguments: Arguments, *, beside: Tensor, programs: int, warps: int) -> None:
    """Launch a kernel on the device of `beside`."""
    if beside.is_cuda and beside.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(beside):
            run(kernel, arguments, beside=beside, programs=programs, warps=warps)
    elif programs:
        in_order = map(arguments.__getitem__, kernel.arg_names)  # Triton binds them faster than keywords.
        kernel.run(*in_order, grid=(programs,), warmup=False, num_warps=warps, **REGISTER_LIMIT)


def strides_of(scores: Tensor) -> tuple[int, int]:
    """The stride between groups, and that between rows or planes."""
    strides = scores.stride()
    has_groups = len(strides) == 3 and scores.shape[0] > 1  # a lone group's stride would change with the rows
    return strides[0] if has_groups else 0, strides[-2] if strides[-1] == 1 else strides[-1]


def _cut(tensors: Sequence[Tensor], width: int, load: int, arguments: Arguments) -> tuple[Tile, int, int]:
    """Add the layout to `arguments`. Return the tile, the classes that a thread moves at once, and the row tiles."""
    scores = tensors[0]
    planar = is_planar(scores)
    tile, vector = _PLANAR_TILE, 1
    if not planar:
        tile = _ROW_TILES[min([most for most in _ROW_TILES if width <= most])]
        vector = math.gcd(*map(_widest_vector, tensors))
    rows, positions = tile.rows // load, scores.shape[-2]
    groups = scores.shape[0] if scores.dim() == 3 else 1
    group_stride, stride = strides_of(scores)
    arguments.update(scores=scores, group_stride=group_stride, stride=stride, count=groups * positions)
    arguments.update(positions=positions, ROWS=rows, BLOCK=tile.block, VECTOR=vector, PLANAR=planar)
    return tile, vector, groups * -(-positions // rows)


def _widest_vector(scores: Tensor) -> int:
    """How many scores a thread can load or store at once, given the strides.

    By itself, Triton uses wide loads only for multiples of 16, and fairseq pads its dictionaries to those of 8.
    A row's last vector may run into what follows it, if that lies within the storage. A new gradient is dense, so its
    strides allow that only when the scores are overwritten.
    """
    classes = scores.shape[-1]
    vector = math.gcd(_VECTOR_BYTES // scores.itemsize, *strides_of(scores))
    padding = -classes % vector
    if padding and _room_after(scores) < padding:
        return math.gcd(vector, classes)
    return vector


def _room_after(scores: Tensor) -> int:
    """How many elements of the storage follow the last score."""
    last = sum((size - 1) * stride for size, stride in zip(scores.shape, scores.stride(), strict=True))
    return scores.untyped_storage().nbytes() // scores.itemsize - int(scores.storage_offset()) - last - 1
