"""What torch keeps private about a tensor's memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from xentw._compat.lookup import private

_is_zero_tensor: Callable[[Tensor], bool] = private("torch", "Tensor._is_zerotensor", lambda tensor: True)


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, whose values a kernel can read at its address.

    A negated view and a zero tensor have their values in a flag, and FSDP frees a storage by resizing it.
    """
    if not (tensor.is_cpu or tensor.is_cuda):  # No kernel reads it, and a lazy device's storage has no true size.
        return tensor
    if _is_zero_tensor(tensor):
        return tensor.clone()
    held = tensor.untyped_storage().nbytes()
    if held < _bytes_needed(tensor):
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has a storage of {held} bytes: it has been freed")
    return tensor.clone() if tensor.is_neg() else tensor


def _bytes_needed(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes + int(tensor.storage_offset()) * tensor.itemsize
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


def version_of(tensor: Tensor | None) -> int:
    """A number that rises with each change in place."""
    if tensor is None or tensor.is_inference():
        return 0
    return getattr(tensor, "_version", 0)


class ExactBuffers(torch.nn.Module):
    """Its own buffers follow it to a device but keep their dtype: in float16, 1.0003 is 1 and 70000 is inf."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ExactBuffers":
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, exact in before.items():
            converted = getattr(self, name)
            if converted.dtype != exact.dtype:
                setattr(self, name, exact.to(converted.device))
        return self
