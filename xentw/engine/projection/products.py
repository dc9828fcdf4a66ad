"""The matmuls of a fused call, each written straight into its result, and the tensors that they read and write."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from xentw._compat.torch import in_memory
from xentw.engine.call import Call, Rows, Side
from xentw.kernels import trial
from xentw.kernels.lean import is_on_xla
from xentw.kernels.memory import allocate

_HAS_OUT_DTYPE = not torch.version.hip and "dtype_out" in torch.ops.aten.addmm.overloads()
_MULTIPLE = 8  # A GPU's fast matmuls need every extent that lies along memory to be a multiple of this.
_FEWEST_TO_SPLIT = 1024  # classes
_ALIGNMENT = 64  # classes: on a GPU, the rows of a buffer start on multiples of 128 bytes
_SLAB = 1 << 22  # numbers in a temporary, where a product cannot be written in the result's dtype


def new_buffer(side: Side, rows: int, classes: int) -> Tensor:
    """Room for that many of a side's scores. Its rows may be longer, so that each of them is aligned."""
    device = side.rows.device
    if device.type == "cpu":  # an odd multiple of 16 classes: rows a power of two apart evict each other
        length = (-(-classes // 16) | 1) * 16
    elif device.type == "xla" or (side.bias is not None and classes % _MULTIPLE == 0):
        length = classes  # Only into a contiguous result does cuBLAS add a bias as it multiplies.
    else:
        length = -(-classes // _ALIGNMENT) * _ALIGNMENT
    return allocate((rows, length), side.dtype, device)


def hidden_states(side: Side, rows: Rows | None, blanked: Tensor | None = None) -> Tensor:
    """Some of a side's rows, in the dtype of its scores. They are 0 where `blanked`.

    An ignored row is blanked before it meets the weight's gradient, which a NaN in it would reach through 0 * NaN.
    """
    hidden = side.rows if rows is None else side.rows[rows]
    if hidden.dtype != side.dtype:
        hidden = hidden.to(side.dtype)
    return hidden if blanked is None else hidden.masked_fill(blanked.unsqueeze(1), 0)


def with_head(side: Side, classes: slice | None = None) -> Side:
    """A side with some of its classes, and its weight and bias in the dtype of its scores. Autocast needs a copy."""
    weight, bias = side.weight, side.bias
    if weight is None:
        return side if classes is None else Side(side.rows[:, classes], None, None, side.dtype)
    if classes is not None:
        weight, bias = weight[classes], None if bias is None else bias[classes]
    elif weight.dtype == side.dtype and (bias is None or bias.dtype == side.dtype):
        return side
    return Side(side.rows, weight.to(side.dtype), None if bias is None else bias.to(side.dtype), side.dtype)


def scores_of(side: Side, rows: Rows | None, buffer: Tensor | None) -> Tensor:
    """The scores of some rows of a side whose weight and bias are cast already. Only logits can do without a buffer."""
    hidden = hidden_states(side, rows)
    if buffer is None:
        return in_memory(hidden if hidden.stride(1) == 1 else hidden.clone(memory_format=torch.contiguous_format))
    if side.weight is None:
        return buffer[: hidden.shape[0], : hidden.shape[1]].copy_(hidden)
    out = buffer[: hidden.shape[0], : side.weight.shape[0]]
    _project(hidden, side.weight, side.bias, out)
    return out


def into_hidden(gradient: Tensor, weight: Tensor, out: Tensor, *, add: bool) -> None:
    """`gradient @ weight`, where `gradient` is that of the scores."""
    body = _aligned_body(weight)
    if body is None:
        _multiply(gradient, weight, out, add=add)
        return
    total = torch.empty_like(out, dtype=torch.float32) if out.dtype.itemsize == 2 else out  # rounded only once
    _multiply(gradient[:, :body], weight[:body], total, add=add)
    _multiply(gradient[:, body:], weight[body:], total, add=True)
    if total is not out:
        out.copy_(total)


def into_weight(gradient: Tensor, hidden: Tensor, out: Tensor, *, add: bool) -> None:
    """`gradient.T @ hidden`."""
    body = _aligned_body(out)
    if body is None:
        _multiply(gradient.t(), hidden, out, add=add)
        return
    _multiply(gradient[:, :body].t(), hidden, out[:body], add=add)
    _multiply(gradient[:, body:].t(), hidden, out[body:], add=add)


def in_callers_rows(gradient: Tensor, call: Call, side: Side) -> Tensor:
    """The gradient of the kept rows, in the shape and dtype of the side's rows."""
    if gradient.dtype != side.rows.dtype:
        gradient = gradient.to(side.rows.dtype)
    if call.kept is None:
        return gradient
    return gradient.new_zeros(side.rows.shape).index_copy_(0, call.kept, gradient)


def no_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off on the device of `like`. It leaves alone a matmul that is given its `out`."""
    kind = like.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return nullcontext()
    return torch.autocast(kind, enabled=False)


def wants_alignment(device: torch.device) -> bool:
    return device.type == "cuda"


def can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the matmuls have `out_dtype` there: from torch 2.8, and for bfloat16 from compute capability 8.0."""
    if device.type != "cuda" or not _HAS_OUT_DTYPE:
        return False
    is_offered = dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    return is_offered and trial.can_widen(device, dtype)


def _aligned_body(weight: Tensor) -> int | None:
    """For an odd vocabulary on a GPU, how many classes go through the fast matmul. The few others get their own."""
    classes = weight.shape[0]
    if classes % _MULTIPLE == 0 or classes < _FEWEST_TO_SPLIT or not wants_alignment(weight.device):
        return None
    return classes - classes % _MULTIPLE


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    body = _aligned_body(weight)
    if body is not None:
        _project(hidden, weight[:body], None if bias is None else bias[:body], out[:, :body])
        weight, bias, out = weight[body:], None if bias is None else bias[body:], out[:, body:]
    if bias is None:
        torch.mm(hidden, weight.t(), out=out)
    else:
        torch.addmm(bias, hidden, weight.t(), out=out)


def _multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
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
    # A GPU multiplies float16 on its tensor cores. A CPU is faster in float32, which also cannot overflow.
    dtype = torch.float32 if left.dtype == torch.float16 and left.is_cpu else left.dtype
    count, inner = left.shape
    row_step = max(count if is_on_xla(out) else _SLAB // max(out.shape[1], 1), 1)
    inner_step = max(inner if dtype == left.dtype else _SLAB // min(row_step, count + 1), 1)
    for start in range(0, max(inner, 1), inner_step):
        span = slice(start, start + inner_step)
        right_part = right[span].to(dtype)
        for first_row in range(0, count, row_step):
            rows = slice(first_row, first_row + row_step)
            with no_autocast(out):
                part = left[rows, span].to(dtype) @ right_part
            if add or start:
                out[rows].add_(part)
            else:
                out[rows].copy_(part)
