"""Allocation of the kernels' results."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from xentw.kernels.interface import gradient_strides
from xentw.kernels.tables import RowTable

_LARGE_BYTES = 4 << 20
_MANY_POSITIONS = _LARGE_BYTES // (RowTable.height * torch.float32.itemsize)


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages under a large tensor that has not been written yet.

    First touching 4 KiB pages costs several times the arithmetic that fills them, and torch asks for no larger.
    """
    if tensor.nbytes >= _LARGE_BYTES and sys.platform == "linux" and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _LIBC.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    return tensor if tensor.nbytes < _LARGE_BYTES else on_huge_pages(tensor)


def empty_statistics(target: Tensor, predict: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Room for a table of rows or of a shard, for the checked targets and, if asked, for the predictions."""
    positions = target.numel()
    buffer = target.new_empty(RowTable.height, positions, dtype=torch.float32)
    checked_target = torch.empty_like(target)
    if positions >= _MANY_POSITIONS:
        on_huge_pages(buffer)
        on_huge_pages(checked_target)
    return buffer, checked_target, torch.empty_like(target) if predict else None


def empty_gradient(scores: Tensor, planar: bool) -> Tensor:
    if not planar and scores.is_contiguous():  # the same layout, in half the time
        return on_huge_pages(torch.empty_like(scores, memory_format=torch.contiguous_format))
    return on_huge_pages(scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, planar)))


if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)
