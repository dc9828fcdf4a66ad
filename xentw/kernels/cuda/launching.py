"""How scores are cut into tiles, and how a kernel is launched on them."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from xentw.kernels.interface import is_planar

Argument = Tensor | float | None
Arguments = dict[str, Argument]

_VECTOR_BYTES = 16
_THREADS_IN_A_WARP = 32
# Given no limit, NVIDIA's assembler picks a low one, and spills a few registers to keep to it.
REGISTER_LIMIT = {} if torch.version.hip else {"maxnreg": 128}


@dataclass(frozen=True, kw_only=True)
class Tile:
    rows: int  # several, so that the work on the mass is shared
    block: int  # classes
    warps: int


# For rows of up to so many classes. A fixed table, so that no step is spent on autotuning.
_ROW_TILES = {
    32: Tile(rows=64, block=32, warps=4),
    256: Tile(rows=16, block=256, warps=4),
    4096: Tile(rows=4, block=1024, warps=4),
    math.inf: Tile(rows=4, block=2048, warps=8),
}
_PLANAR_TILE = Tile(rows=256, block=4, warps=4)


class Load(enum.IntEnum):
    """How many registers a kernel needs for a row. A tile has that many times fewer rows, so that none spills."""

    LIGHT = 1
    MEDIUM = 2
    HEAVY = 4


@dataclass(kw_only=True, slots=True)
class Strides:
    group: int
    inner: int  # between rows, or between planes


def strides_of(scores: Tensor) -> Strides:
    has_groups = scores.shape[:-2].numel() > 1  # a lone group's stride would change with the number of rows
    return Strides(group=scores.stride(0) if has_groups else 0, inner=scores.stride(-1 if is_planar(scores) else -2))


@dataclass(kw_only=True, slots=True)
class Tiling:
    scores: Tensor
    planar: bool
    rows: int
    block: int
    warps: int
    vector: int  # the neighbouring classes that a thread moves at once

    @classmethod
    def of(cls, read: Sequence[Tensor], load: Load, written: Sequence[Tensor] = ()) -> "Tiling":
        """For a kernel that reads and writes these tensors of one shape. The first that it reads is its `scores`."""
        scores = read[0]
        planar = is_planar(scores)
        if planar:
            tile, vector = _PLANAR_TILE, 1
        else:
            tile = next(tile for most, tile in _ROW_TILES.items() if scores.shape[-1] <= most)
            vector = math.gcd(*(_widest_vector(tensor) for tensor in (*read, *written)))
        return cls(
            scores=scores, planar=planar, rows=tile.rows // load, block=tile.block, warps=tile.warps, vector=vector
        )

    def launch_rows(self, kernel: KernelInterface, **arguments: Argument) -> None:
        """Each program walks along all the classes of its rows."""
        threads = 1 if self.planar else min(_THREADS_IN_A_WARP * self.warps, self.block // self.vector)
        self._launch(kernel, arguments | {"THREADS": threads}, programs_a_row=1)

    def launch_blocks(self, kernel: KernelInterface, **arguments: Argument) -> None:
        """Each program takes one block of its rows' classes."""
        self._launch(kernel, arguments, programs_a_row=math.ceil(self.scores.shape[-1] / self.block))

    def _launch(self, kernel: KernelInterface, arguments: Arguments, programs_a_row: int) -> None:
        *_, positions, classes = self.scores.shape
        groups = self.scores.shape[:-2].numel()
        if groups * positions == 0:
            return
        strides = strides_of(self.scores)
        arguments |= {
            "scores": self.scores,
            "group_stride": strides.group,
            "stride": strides.inner,
            "count": groups * positions,
            "positions": positions,
            "CLASSES": classes,
            "ROWS": self.rows,
            "BLOCK": self.block,
            "VECTOR": self.vector,
            "PLANAR": self.planar,
        }
        programs = groups * math.ceil(positions / self.rows) * programs_a_row
        run(kernel, arguments, beside=self.scores, programs=programs, warps=self.warps)


def _widest_vector(scores: Tensor) -> int:
    """By itself, Triton uses wide loads only for multiples of 16, and fairseq pads its dictionaries to those of 8.

    A row's last vector may run into what follows it, if that lies within the storage. A new gradient is dense, so its
    strides allow that only when the scores are overwritten.
    """
    strides = strides_of(scores)
    classes = scores.shape[-1]
    vector = math.gcd(_VECTOR_BYTES // scores.dtype.itemsize, strides.group, strides.inner)
    padding = -classes % vector
    if padding and _room_after(scores) < padding:
        return math.gcd(vector, classes)
    return vector


def _room_after(scores: Tensor) -> int:
    """How many elements of the storage follow the last score."""
    last = sum((size - 1) * stride for size, stride in zip(scores.shape, scores.stride(), strict=True))
    return scores.untyped_storage().nbytes() // scores.dtype.itemsize - int(scores.storage_offset()) - last - 1


def run(kernel: KernelInterface, arguments: Arguments, *, beside: Tensor, programs: int, warps: int) -> None:
    """Launch a kernel on the device of `beside`."""
    with torch.cuda.device_of(beside):
        kernel[(programs,)](**arguments, num_warps=warps, **REGISTER_LIMIT)
