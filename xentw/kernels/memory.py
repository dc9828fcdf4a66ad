"""Allocation of large results."""

import math

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 4 << 20  # from this size on, NumPy asks Linux for huge pages
_CACHE_LINE_BYTES = 64


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fresh, uninitialised, contiguous tensor.

    On a CPU, first touching 4 KiB pages costs several times the arithmetic that fills them, and torch does not ask for
    huge pages. NumPy does.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE_BYTES
    storage = torch.from_numpy(block[start : start + size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)
