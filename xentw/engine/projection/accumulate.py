"""The sums of the plan "accumulate": each chunk of rows adds to the gradients in place, in float32 or better."""

from collections.abc import Callable

import torch
from torch import Tensor

from xentw.engine.call import Call, FlatTensors, Rows, Side, SideGradients
from xentw.engine.projection.products import hidden_states, into_hidden, into_weight
from xentw.kernels.interface import GradOutput
from xentw.kernels.lean import is_on_xla
from xentw.kernels.memory import allocate


def new_sums(call: Call, sides: list[Side], empty: Callable[..., Tensor] = allocate) -> list[SideGradients]:
    """Room for the sums. The first chunk overwrites them, which saves zeroing a tensor of the weight's size."""
    dtype, device = call.loss_dtype, call.target.device
    sums = []
    for side in sides:
        rows = weight = bias = None
        if side.wants_rows:
            rows = empty(side.rows.shape, dtype=dtype, device=device)
            if call.kept is not None:
                rows.zero_()
        if side.weight is not None and (side is sides[0] or not call.shares_head):
            weight = empty(side.weight.shape, dtype=dtype, device=device) if side.wants_weight else None
            bias = empty(side.weight.shape[:1], dtype=dtype, device=device) if side.wants_bias else None
        sums.append(SideGradients(rows, weight, bias))
    return sums


def flattened(sums: list[SideGradients]) -> FlatTensors:
    return [total for totals in sums for total in (totals.rows, totals.weight, totals.bias)]


def add_chunk(
    call: Call,
    sums: list[SideGradients],
    sides: list[Side],
    gradients: list[Tensor],
    rows: Rows,
    ignored: Tensor | None,
    *,
    is_first: bool,
) -> None:
    """Carry the `gradients` of a chunk's scores back into the sums. The sides' weights are cast already."""
    for side, gradient, totals in zip(sides, gradients, sums, strict=False):
        if totals.rows is not None:
            _write_rows(totals.rows, rows, side, gradient)
        of_head = sums[0] if call.shares_head else totals
        add = not is_first or of_head is not totals
        if of_head.weight is not None:
            into_weight(gradient, hidden_states(side, rows, ignored), of_head.weight, add=add)
        if of_head.bias is not None and add:
            of_head.bias.add_(gradient.sum(0, dtype=of_head.bias.dtype))
        elif of_head.bias is not None:
            of_head.bias.copy_(gradient.sum(0, dtype=of_head.bias.dtype))


def scaled(sums: FlatTensors, sides: list[Side], grad_output: GradOutput, *, in_place: bool) -> FlatTensors:
    """Apply one upstream number, and only then round to each tensor's dtype."""
    factor: Tensor | float | None = grad_output.factor
    if grad_output.values is not None:
        factor = grad_output.values if factor is None else grad_output.values * factor
    tensors = [tensor for side in sides for tensor in (side.rows, side.weight, side.bias)]
    gradients: list[Tensor | None] = []
    for total, like in zip(sums, tensors, strict=False):
        if total is None or like is None:
            gradients.append(None)
        elif factor is None:
            gradients.append(total.to(like.dtype))
        elif not in_place or is_on_xla(total):
            gradients.append((total * factor).to(like.dtype))
        else:
            out = total if total.dtype == like.dtype else torch.empty_like(total, dtype=like.dtype)
            gradients.append(torch.mul(total, factor, out=out))
    return gradients


def _write_rows(total: Tensor, rows: Rows, side: Side, gradient: Tensor) -> None:
    part = total[rows] if isinstance(rows, slice) else total.new_empty(len(rows), total.shape[1])
    if side.weight is None:
        part.copy_(gradient)
    else:
        into_hidden(gradient, side.weight, part, add=False)
    if isinstance(rows, Tensor):
        total[rows] = part
