"""Allocation of large results."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_LARGE_BYTES = 4 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on huge pages where Linux grants them.

    First touching 4 KiB pages costs several times the arithmetic that fills them, and torch asks for no larger.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    # A subclass is a stand-in that torch.compile traces with: it has no memory.
    if sys.platform == "linux" and type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _LIBC.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)
