"""The plan "accumulate": each chunk of rows adds to the gradients in place, in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import CallGradients, SourceGradients, Sources
from xentw.engine.objectives.objective import Objective, gradients_of
from xentw.engine.projection import float16
from xentw.engine.projection.chunks import Chunk, by_side
from xentw.engine.projection.kept_rows import KeptRows
from xentw.engine.projection.products import into_hidden, into_weight
from xentw.engine.projection.sides import Side
from xentw.engine.sources import Projection, Source, rows_of
from xentw.engine.statistics import Rows, Statistics
from xentw.kernels.interface import Gradients, GradOutput, arithmetic_dtype
from xentw.kernels.lean import is_compiled
from xentw.kernels.memory import allocate


@dataclass(kw_only=True)
class Sums:
    """The gradients of the sum of the losses, in float32 or better."""

    gradients: CallGradients
    weight_unit: Tensor | None = None  # under float16, what the weights' gradients have yet to be multiplied by


class Accumulator:
    def __init__(self, objective: Objective, sides: list[Side], kept: KeptRows, weight_unit: Tensor | None) -> None:
        self.objective = objective
        self.weight_unit = weight_unit
        self.totals = [_new_totals(side, kept, objective.call.target.device) for side in sides]
        self.is_first_chunk = True  # which overwrites, and so saves zeroing a tensor of the weight's size

    def measure_and_add(self, chunk: Chunk) -> Statistics:
        if self.weight_unit is None and self.objective.call.classes:
            statistics, gradients = self.objective.measure_and_differentiate(chunk.block)
            self._carry_back(chunk, gradients, None)
        else:
            statistics = self.objective.measure(chunk.block)
            self.add(chunk, statistics, GradOutput())
        return statistics

    def add(self, chunk: Chunk, statistics: Statistics, grad_output: GradOutput) -> None:
        unit = None
        if self.weight_unit is not None and chunk.block.first.shape[0]:
            unit = torch.maximum(float16.unit_of_rows(self.objective, statistics, grad_output), self.weight_unit)
            grad_output = float16.in_unit(grad_output, unit)
        self._carry_back(chunk, gradients_of(self.objective, chunk.block, statistics, grad_output), unit)

    def _carry_back(self, chunk: Chunk, gradients: Gradients, unit: Tensor | None) -> None:
        of_scores = by_side(gradients)
        head = self.totals[0]
        for totals, piece, gradient in zip(self.totals, chunk.pieces, of_scores, strict=False):
            if totals.rows is not None:
                _write_rows(totals.rows, chunk.rows, piece, gradient, unit)
            if isinstance(piece, Projection):
                owner = head if self.objective.call.shares_head else totals
                self._add_to_head(owner, piece, gradient, unit, add=not self.is_first_chunk or owner is not totals)
        self.is_first_chunk = False

    def sums(self) -> Sums:
        return Sums(gradients=CallGradients(*self.totals), weight_unit=self.weight_unit)

    def _add_to_head(
        self, totals: SourceGradients, piece: Projection, gradient: Tensor, unit: Tensor | None, *, add: bool
    ) -> None:
        if totals.weight is not None:
            hidden = piece.hidden
            if unit is not None and self.weight_unit is not None:
                hidden = hidden * (unit / self.weight_unit)  # a small power of two, which loses nothing
            into_weight(gradient, hidden, totals.weight, add=add)
        if totals.bias is not None:
            part = gradient.sum(0, dtype=totals.bias.dtype)
            if unit is not None:
                part *= unit
            if add:
                totals.bias.add_(part)
            else:
                totals.bias.copy_(part)


def scaled(sums: Sums, sources: Sources, grad_output: GradOutput, *, in_place: bool) -> CallGradients:
    """Apply one upstream number, and only then round to each tensor's dtype."""
    factor = grad_output.values
    if factor is not None and grad_output.factor is not None:
        factor = factor * grad_output.factor
    of_weight = factor
    if sums.weight_unit is not None:
        of_weight = sums.weight_unit if factor is None else sums.weight_unit * factor

    results = []
    for totals, source in ((sums.gradients.first, sources.first), (sums.gradients.second, sources.second)):
        result = SourceGradients()
        if totals is not None and source is not None:
            result.rows = _rounded(totals.rows, factor, rows_of(source), in_place=in_place)
        if totals is not None and isinstance(source, Projection):
            result.weight = _rounded(totals.weight, of_weight, source.weight, in_place=in_place)
            result.bias = _rounded(totals.bias, factor, source.bias, in_place=in_place)
        results.append(result)
    return CallGradients(*results)


def _rounded(total: Tensor | None, factor: Tensor | None, like: Tensor | None, *, in_place: bool) -> Tensor | None:
    if total is None or like is None:
        return None
    if factor is None:
        return total.to(like.dtype)
    if not in_place or is_compiled(total):
        return (total * factor).to(like.dtype)
    out = total if total.dtype == like.dtype else torch.empty_like(total, dtype=like.dtype)
    return torch.mul(total, factor, out=out)


def _new_totals(side: Side, kept: KeptRows, device: torch.device) -> SourceGradients:
    dtype, totals = arithmetic_dtype(side.dtype), SourceGradients()
    if side.wanted.rows:
        totals.rows = allocate(side.rows_shape, dtype, device)
        if kept.index is not None:
            totals.rows.zero_()
    if isinstance(side.source, Projection) and side.wanted.weight:
        totals.weight = allocate(side.source.weight.shape, dtype, device)
    if isinstance(side.source, Projection) and side.wanted.bias:
        totals.bias = allocate(side.source.weight.shape[:1], dtype, device)
    return totals


def _write_rows(total: Tensor, rows: Rows, piece: Source, gradient: Tensor, unit: Tensor | None) -> None:
    flat = total.view(total.shape[:-1].numel(), total.shape[-1])
    part = flat[rows] if isinstance(rows, slice) else flat.new_empty(len(rows), flat.shape[1])
    if isinstance(piece, Projection):
        into_hidden(gradient, piece.weight, part, add=False)
    else:
        part.copy_(gradient)
    if unit is not None:
        part *= unit
    if isinstance(rows, Tensor):
        flat[rows] = part
