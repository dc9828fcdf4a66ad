"""The matmuls, each written straight into its result."""

import functools

import torch
from torch import Tensor

from xentw.engine.sources import Projection
from xentw.kernels.lean import is_compiled

_MULTIPLE = 8  # A GPU's fast matmuls need every extent that lies along memory to be a multiple of this.
_FEWEST_TO_SPLIT = 1024  # classes
_SLAB = 1 << 22  # numbers in a temporary, where a product cannot be written in the result's dtype


def project(source: Projection, out: Tensor) -> None:
    for classes in aligned_parts(source.weight.shape[0], out.device):
        weight = source.weight[classes].T
        if source.bias is None:
            torch.mm(source.hidden, weight, out=out[:, classes])
        else:
            torch.addmm(source.bias[classes], source.hidden, weight, out=out[:, classes])


def into_hidden(gradient: Tensor, weight: Tensor, out: Tensor, *, add: bool) -> None:
    """`gradient @ weight`, where `gradient` is that of the scores."""
    parts = aligned_parts(weight.shape[0], out.device)
    total = out
    if len(parts) > 1 and out.dtype.itemsize == 2:  # so that the sum of the parts is rounded once
        total = torch.empty_like(out, dtype=torch.float32)
    for number, classes in enumerate(parts):
        multiply(gradient[:, classes], weight[classes], total, add=number > 0 or add)
    if total is not out:
        out.copy_(total)


def into_weight(gradient: Tensor, hidden: Tensor, out: Tensor, *, add: bool) -> None:
    """`gradient.T @ hidden`."""
    for classes in aligned_parts(out.shape[0], out.device):
        multiply(gradient[:, classes].T, hidden, out[classes], add=add)


def aligned_parts(classes: int, device: torch.device) -> list[slice]:
    """All the classes; or, for an odd vocabulary on a GPU, an aligned body and the few that are left."""
    body = classes - classes % _MULTIPLE
    if body == classes or classes < _FEWEST_TO_SPLIT or not wants_alignment(device):
        return [slice(0, classes)]
    return [slice(0, body), slice(body, classes)]


def wants_alignment(device: torch.device) -> bool:
    return device.type == "cuda"


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    """Write or add `left @ right`. `out` may have another dtype, and no temporary of its size is made."""
    if out.dtype == left.dtype:
        if add:
            out.addmm_(left, right)
        else:
            torch.mm(left, right, out=out)
    elif out.dtype == torch.float32 and can_widen(left.device, left.dtype):
        if add:
            torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
        else:
            torch.mm(left, right, out_dtype=torch.float32, out=out)
    else:
        _multiply_in_slabs(left, right, out, add=add)


def _multiply_in_slabs(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    # A product of float16 is made in float32, since its scaled entries would overflow.
    dtype = torch.float32 if left.dtype == torch.float16 else left.dtype
    count, inner = left.shape
    row_step = max(count if is_compiled(out) else _SLAB // max(out.shape[1], 1), 1)
    inner_step = max(inner if is_compiled(out) or dtype == left.dtype else _SLAB // min(row_step, count + 1), 1)
    for start in range(0, max(inner, 1), inner_step):
        span = slice(start, start + inner_step)
        right_part = right[span].to(dtype)
        for first_row in range(0, count, row_step):
            rows = slice(first_row, first_row + row_step)
            part = left[rows, span].to(dtype) @ right_part
            if add or start:
                out[rows].add_(part)
            else:
                out[rows].copy_(part)


@functools.cache
def can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the matmuls have `out_dtype` there: from torch 2.8, and for bfloat16 from compute capability 8.0."""
    if device.type != "cuda" or torch.version.hip or "dtype_out" not in torch.ops.aten.addmm.overloads():
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
