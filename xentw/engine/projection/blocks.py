"""The backward pass of the plans "keep" and "recompute": all the rows at once, a block of classes at a time.

Each block writes its slice of the weight's gradient once, and adds to the hidden states' in float32. Logits that were
kept are one block of all the classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import CallGradients, SourceGradients
from xentw.engine.objectives.objective import Objective, gradients_of
from xentw.engine.projection import float16
from xentw.engine.projection.chunks import block_of, by_side
from xentw.engine.projection.kept_rows import KeptRows
from xentw.engine.projection.products import into_hidden, into_weight
from xentw.engine.projection.sides import Side, ensemble_scores, new_buffer, scores_of, some_rows, with_head_in
from xentw.engine.sources import Ensemble, Projection, Source, count_classes, rows_of, some_classes
from xentw.engine.statistics import Statistics
from xentw.kernels.interface import GradOutput, arithmetic_dtype
from xentw.kernels.memory import allocate

_SLAB = 1 << 23  # numbers of a weight's gradient that are in float32 at a time, where it has to be rounded afterwards


@dataclass(kw_only=True)
class _Contribution:
    """One side's part of a head's gradient."""

    of_scores: Tensor
    hidden: Tensor


def backward_by_blocks(
    objective: Objective,
    sides: list[Side],
    kept: KeptRows,
    statistics: Statistics,
    grad_output: GradOutput,
    *,
    step: int,
    kept_logits: Sequence[Tensor | None] = (),
) -> CallGradients:
    """`statistics` and `grad_output` are those of the kept rows. `kept_logits` has each side's buffer."""
    call, unit = objective.call, None
    if float16.needs_a_unit(call) and kept.count():
        unit = float16.unit_of_rows(objective, statistics, grad_output)
        grad_output = float16.in_unit(grad_output, unit)
    buffers = kept_logits or [None for _ in sides]
    workers = [
        _SideInBlocks(side, kept, step, buffer, unit, blank_ignored=side.wanted.weight or call.shares_head)
        for side, buffer in zip(sides, buffers, strict=True)
    ]
    for start in range(0, max(call.classes, 1), step):
        _one_block(objective, workers, statistics, grad_output, slice(start, start + step), unit)
    return CallGradients(*[worker.finish() for worker in workers])


def in_callers_rows(gradient: Tensor, side: Side, kept: KeptRows) -> Tensor:
    """The gradient of the kept rows, in the shape and dtype of the caller's tensor."""
    gradient = gradient.to(rows_of(side.source).dtype)
    if kept.index is not None:
        gradient = gradient.new_zeros(kept.total, gradient.shape[1]).index_copy_(0, kept.index, gradient)
    return gradient.view(side.rows_shape)


class _SideInBlocks:
    """Makes one side's scores for each block, and collects its gradients."""

    def __init__(
        self, side: Side, kept: KeptRows, step: int, logits: Tensor | None, unit: Tensor | None, *, blank_ignored: bool
    ) -> None:
        source, classes, device = side.source, count_classes(side.source), rows_of(side.source).device
        self.side, self.kept, self.unit = side, kept, unit
        self.sums_its_rows = unit is not None or (isinstance(source, Projection) and step < classes)
        self.has_logits = logits is not None
        self.buffer = logits
        if logits is None and side.needs_buffer():
            self.buffer = new_buffer(kept.count(), min(step, classes), side.dtype, device)
        self.source = source  # with the kept rows only, if it is a projection that needs them
        if isinstance(source, Projection) and (blank_ignored or not self.has_logits):
            self.source = some_rows(source, kept.index, side.dtype, kept.ignored if blank_ignored else None)
        self.piece: Source | None = None  # what the current block's scores were made from

        self.gradients = SourceGradients()
        if isinstance(source, Projection) and side.wanted.weight:
            self.gradients.weight = allocate(source.weight.shape, source.weight.dtype, device)
        if isinstance(source, Projection) and source.bias is not None and side.wanted.bias:
            self.gradients.bias = allocate(source.bias.shape, source.bias.dtype, device)

    def scores(self, classes: slice) -> Tensor:
        if isinstance(self.source, Ensemble):
            return ensemble_scores(self.source, self.kept.index, self.side.pair_temperature)[:, classes]
        if self.has_logits:
            assert self.buffer is not None
            return self.buffer[:, : count_classes(self.source)]
        self.piece = with_head_in(some_classes(self.source, classes), self.side.dtype)
        if not isinstance(self.piece, Projection):
            self.piece = some_rows(self.piece, self.kept.index, self.side.dtype)
        return scores_of(self.piece, self.buffer)

    def add_to_rows(self, of_scores: Tensor, classes: slice) -> None:
        source = self.side.source
        if self.gradients.rows is None:
            rows = rows_of(source)
            dtype = arithmetic_dtype(self.side.dtype) if self.sums_its_rows else rows.dtype
            self.gradients.rows = allocate((self.kept.count(), rows.shape[1]), dtype, rows.device)
        if not isinstance(source, Projection):
            self.gradients.rows[:, classes] = of_scores
            return
        weight = self.piece.weight if isinstance(self.piece, Projection) else source.weight.to(self.side.dtype)
        into_hidden(of_scores, weight, self.gradients.rows, add=classes.start > 0)

    def finish(self) -> SourceGradients:
        self.source, self.piece, self.buffer = self.side.source, None, None  # which frees room for the last cast
        if self.gradients.rows is not None:
            if self.unit is not None:
                self.gradients.rows *= self.unit
            self.gradients.rows = in_callers_rows(self.gradients.rows, self.side, self.kept)
        return self.gradients


def _one_block(
    objective: Objective,
    workers: list[_SideInBlocks],
    statistics: Statistics,
    grad_output: GradOutput,
    classes: slice,
    unit: Tensor | None,
) -> None:
    owner = workers[0]
    block = block_of([worker.scores(classes) for worker in workers], owner.kept.index, first_class=classes.start)
    trained = list(zip(workers, by_side(gradients_of(objective, block, statistics, grad_output)), strict=False))
    contributions = [_Contribution(of_scores=of_scores, hidden=rows_of(worker.source)) for worker, of_scores in trained]
    if objective.call.shares_head:
        _write_head(owner.gradients, classes, contributions, unit)
    else:
        for worker, contribution in zip(workers, contributions, strict=False):
            _write_head(worker.gradients, classes, [contribution], unit)
    for worker, of_scores in trained:
        if worker.side.wanted.rows:
            worker.add_to_rows(of_scores, classes)


def _write_head(totals: SourceGradients, classes: slice, parts: list[_Contribution], unit: Tensor | None) -> None:
    if totals.weight is not None:
        _write_weight(totals.weight[classes], parts, unit)
    if totals.bias is not None:
        total, *others = [part.of_scores.sum(0, dtype=arithmetic_dtype(part.of_scores.dtype)) for part in parts]
        total = sum(others, total)
        totals.bias[classes] = total if unit is None else total * unit


def _write_weight(out: Tensor, parts: list[_Contribution], unit: Tensor | None) -> None:
    """A matmul sums in float32 by itself. Several, or one in a unit, are finished in float32 and then rounded."""
    is_direct = out.dtype.itemsize > 2 or (len(parts) == 1 and unit is None)
    step = max(len(out), 1) if is_direct else max(_SLAB // max(out.shape[1], 1) // 256, 1) * 256
    for start in range(0, len(out), step):
        slab = slice(start, start + step)
        total = out[slab] if is_direct else torch.empty_like(out[slab], dtype=torch.float32)
        for number, part in enumerate(parts):
            into_weight(part.of_scores[:, slab], part.hidden, total, add=number > 0)
        if unit is not None:
            total *= unit
        if not is_direct:
            out[slab] = total
