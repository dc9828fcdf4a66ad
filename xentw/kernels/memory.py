"""Allocation of the kernels' results."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from xentw.kernels.interface import LINES, Measures, gradient_strides

_LARGE_BYTES = 4 << 20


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
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def empty_measures(target: Tensor, predict: bool) -> Measures:
    table = on_huge_pages(torch.empty(LINES, target.shape[0], dtype=torch.float32, device=target.device))
    return Measures(table, on_huge_pages(torch.empty_like(target)), torch.empty_like(target) if predict else None)


def empty_gradient(scores: Tensor, planar: bool) -> Tensor:
    return on_huge_pages(scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, planar)))


if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)
