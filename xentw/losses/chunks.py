"""One pass over the rows of an output projection, a chunk of logits at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xentw.kernels.interface import LOSS, WEIGHT, A, K, Measures, Upstream, arithmetic_dtype
from xentw.kernels.memory import allocate
from xentw.losses.blocks import differentiate, measure
from xentw.losses.inputs import Inputs
from xentw.losses.plan import Plan

# Bytes of logits in a chunk, and the fewest rows. Each chunk reads the whole weight and rewrites its gradient, so thin
# chunks leave the matmuls waiting for memory.
_CPU_CHUNK = (96 << 20, 256)
_DEVICE_CHUNK = (256 << 20, 1024)
_FLOAT16_CEILING = 2.0**15

Rows = slice | Tensor


def chunk_rows(rows: int, classes: int, dtypes: Sequence[torch.dtype], device: torch.device) -> int:
    """The rows in a chunk, evened out so that the last chunk is no sliver. Each side of a pair has the budget."""
    budget, floor = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
    chunks = -(-rows // max(floor, budget * len(dtypes) // (classes * sum(dtype.itemsize for dtype in dtypes))))
    return -(-rows // chunks) if rows else 1


def run_chunks(
    plan: Plan, inputs: Inputs, wanted: Sequence[bool], predict: bool, known: Measures | None, each: Tensor | None
) -> tuple[Measures, list[Tensor | None]]:
    """The measures, unless they are `known`, and the `wanted` gradients of `sum(each * loss)` in float32 or better."""
    target, classes, pad = inputs.target, inputs.classes(), plan.options.ignore_index
    ignored = None if pad is None else target == pad if known is None else known.slot == classes
    kept = (~ignored).nonzero().squeeze(1) if plan.looks and ignored is not None and ignored.any() else None
    count = len(target if kept is None else kept)
    step = chunk_rows(count, plan.shard.widest if plan.shard else classes, plan.dtypes, target.device)
    sides: list[_Side] = []
    for at, dtype in zip((0, 3), plan.dtypes, strict=False):
        owner = sides[0] if sides and plan.one_head else None
        sides.append(_Side(inputs.sides[at : at + 3], wanted[at : at + 3], dtype, step, kept is not None, owner))
    parts = []
    for start in range(0, max(count, 1), step):
        rows: Rows = slice(start, start + step) if kept is None else kept[start : start + step]
        scores = [side.scores(rows, None if plan.looks or ignored is None else ignored[rows]) for side in sides]
        if known is None:
            position_weight = None if inputs.position_weight is None else inputs.position_weight[rows]
            parts.append(measures := measure(plan, scores, target[rows], position_weight, predict))
        else:
            measures = Measures._make(None if part is None else part[..., rows].contiguous() for part in known)
        if any(wanted):
            share = each if each is None or each.numel() == 1 else each[rows]
            unit = _float16_unit(plan, measures, share) if count and torch.float16 in plan.dtypes else None
            upstream = Upstream(share, None if unit is None else 1 / unit)
            for side, gradient in zip(sides, differentiate(plan, scores, measures, upstream, True), strict=False):
                side.absorb(rows, gradient, unit, first=not start and side.owner is None)
    gradients = [gradient for side in sides for gradient in side.own_gradients()]
    return known or _joined(parts, kept, len(target), classes), gradients


class _Side:
    """Makes one side's scores for some rows, and carries their gradient back."""

    def __init__(
        self, side: Sequence[Any], wanted: Sequence[bool], dtype: torch.dtype, step: int, gaps: bool, owner: Any
    ) -> None:
        """`owner` is None, or the side whose weight and bias this one shares, and to whose gradients it adds."""
        values, weight, bias = side if owner is None else (side[0], owner.weight, owner.bias)
        self.values, device = values.reshape(math.prod(values.shape[:-1]), values.shape[-1]), values.device
        self.weight, self.bias = (None if tensor is None else tensor.to(dtype) for tensor in (weight, bias))
        self.owner, classes = owner, values.shape[-1] if weight is None else len(weight)
        # On a CPU, an odd number of cache lines: rows a power of two apart evict each other, which slows a matmul.
        length = (-(-classes // 16) | 1) * 16 if device.type == "cpu" else classes
        self.buffer = allocate((step, length), dtype, device)[:, :classes]
        shared = [] if owner is None else owner.gradients[1:]
        self.gradients: list[Any] = [
            allocate(tensor.shape, arithmetic_dtype(dtype), device) if want else None
            for tensor, want in zip(side[: 3 - len(shared)], wanted, strict=False)
        ] + shared
        if gaps and wanted[0]:
            self.gradients[0].zero_()

    def own_gradients(self) -> list[Tensor | None]:
        return self.gradients if self.owner is None else [self.gradients[0], None, None]

    def scores(self, rows: Rows, ignored: Tensor | None) -> Tensor:
        self.features = self.values[rows].to(self.buffer.dtype)
        out = self.buffer[: len(self.features)]
        if self.weight is None:
            return out.copy_(self.features)
        if ignored is not None and self.gradients[1] is not None:  # a NaN there would reach it through 0 * NaN
            self.features = self.features.masked_fill(ignored[:, None], 0)
        if self.bias is None:
            return torch.mm(self.features, self.weight.T, out=out)
        return torch.addmm(self.bias, self.features, self.weight.T, out=out)

    def absorb(self, rows: Rows, gradient: Tensor, unit: Tensor | None, first: bool) -> None:
        """The first chunk overwrites, which saves zeroing a weight-sized tensor."""
        of_values, of_weight, of_bias = self.gradients
        if of_values is not None:
            part = gradient if self.weight is None else _product(gradient, self.weight)
            part = part if unit is None else part.float() * unit
            of_values.view(self.values.shape)[rows] = part if isinstance(rows, slice) else part.to(of_values.dtype)
        if of_weight is not None:
            if gradient.dtype != of_weight.dtype or unit is not None:
                _add(of_weight, _product(gradient.T, self.features), unit, first)
            elif first:
                torch.mm(gradient.T, self.features, out=of_weight)
            else:
                of_weight.addmm_(gradient.T, self.features)
        if of_bias is not None:
            _add(of_bias, gradient.sum(0, dtype=of_bias.dtype), unit, first)


def _add(total: Tensor, part: Tensor, unit: Tensor | None, first: bool) -> None:
    (total.copy_ if first else total.add_)(part if unit is None else part.float().mul_(unit))


def _joined(parts: list[Measures], kept: Tensor | None, count: int, classes: int) -> Measures:
    whole: list[Any] = []
    for name, pieces in zip(Measures._fields, zip(*parts, strict=True), strict=True):
        joined = pieces[0] if pieces[0] is None or len(pieces) == 1 else torch.cat(pieces, -1)
        if joined is not None and kept is not None:
            blank = joined.new_full((*joined.shape[:-1], count), classes if name == "slot" else 0)
            joined = blank.index_copy_(-1, kept, joined)
        whole.append(joined)
    return Measures(*whole)


def _float16_unit(plan: Plan, measures: Measures, each: Tensor | None) -> Tensor:
    """A power of two to measure the gradient in, which puts its largest possible entry near the top of float16's range.

    The loss scale arrives only with the backward pass, too late to keep small probabilities from underflowing.
    """
    tables = [table for table in (measures.table, measures.second_table) if table is not None]
    bound = sum((table[A].abs() + table[K].abs() for table in tables), tables[0][WEIGHT].abs()) * plan.rule.scale
    if plan.pair is not None and measures.pair_table is not None:
        share = tables[0][WEIGHT].abs() * (plan.pair.alpha * (plan.pair.forward + plan.pair.reverse))
        bound += plan.pair.scale * (2 * share + measures.pair_table[LOSS].abs().nan_to_num(posinf=0))
    largest = (bound if each is None else bound * each.abs()).amax()
    return (largest / _FLOAT16_CEILING).clamp(min=2.0**-100).log2().ceil().exp2()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. One of float16 is made in float32, since its scaled entries would overflow."""
    if left.dtype.itemsize == 2 and _widens(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float() if left.dtype == torch.float16 else left @ right


@functools.cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `mm` has `out_dtype` there. For bfloat16 it raises below compute capability 8.0."""
    if device.type != "cuda" or torch.version.hip or "dtype" not in torch.ops.aten.mm.overloads():
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
