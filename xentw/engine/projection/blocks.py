"""The backward pass of the plans "keep" and "recompute": all the rows at once, a block of classes at a time.

Each block writes its slice of the weight's gradient once, and adds to the hidden states' in float32. Logits that were
kept are one block of all the classes. The upstream gradient is known, so float16 needs no unit of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from xentw.engine.call import CallGradients, SourceGradients
from xentw.engine.objectives.objective import Objective, gradients_of
from xentw.engine.projection.chunks import block_of, by_side
from xentw.engine.projection.kept_rows import KeptRows
from xentw.engine.projection.products import into_hidden, into_weight
from xentw.engine.projection.sides import Side, ensemble_scores, new_buffer, scores_of, some_rows, with_head_in
from xentw.engine.sources import Ensemble, Projection, Source, count_classes, rows_of, some_classes
from xentw.engine.statistics import Statistics
from xentw.kernels.interface import GradOutput, arithmetic_dtype
from xentw.kernels.memory import allocate

_SHARED_CLASSES = 4096  # at a time, which bounds the temporary in float32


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
    call = objective.call
    buffers = kept_logits or [None for _ in sides]
    workers = [
        _SideInBlocks(side, kept, step, call.classes, buffer, blank_ignored=side.wanted.weight or call.shares_head)
        for side, buffer in zip(sides, buffers, strict=True)
    ]
    for start in range(0, max(call.classes, 1), step):
        classes = slice(start, start + step)
        block = block_of([worker.scores(classes) for worker in workers], kept.index, first_class=start)
        of_scores = by_side(gradients_of(objective, block, statistics, grad_output))
        if call.shares_head:
            _write_shared_head(workers, of_scores, classes)
        for worker, gradient in zip(workers, of_scores, strict=False):
            if not call.shares_head:
                worker.write_head(gradient, classes)
            worker.add_to_rows(gradient, classes)
    del block, of_scores, gradient  # or the buffers would outlive their use
    return CallGradients(*[worker.finish() for worker in workers])


class _SideInBlocks:
    def __init__(
        self, side: Side, kept: KeptRows, step: int, classes: int, logits: Tensor | None, *, blank_ignored: bool
    ) -> None:
        self.side, self.kept = side, kept
        self.is_one_block = step >= classes
        self.has_logits = logits is not None
        self.buffer = logits
        device = rows_of(side.source).device
        if logits is None and side.needs_buffer():
            self.buffer = new_buffer(kept.count(), min(step, classes), side.dtype, device)
        self.source = side.source
        if isinstance(side.source, Projection) and (blank_ignored or not self.has_logits):
            self.source = some_rows(side.source, kept.index, side.dtype, kept.ignored if blank_ignored else None)
        self.head: Source | None = None  # of the current block, in the scores' dtype
        self.gradients = SourceGradients()
        if isinstance(side.source, Projection) and side.wanted.weight:
            self.gradients.weight = allocate(side.source.weight.shape, side.source.weight.dtype, device)
        if isinstance(side.source, Projection) and side.source.bias is not None and side.wanted.bias:
            self.gradients.bias = torch.empty_like(side.source.bias, memory_format=torch.contiguous_format)

    def scores(self, classes: slice) -> Tensor:
        if isinstance(self.source, Ensemble):
            return ensemble_scores(self.source, self.kept.index, self.side.pair_temperature)[:, classes]
        if self.has_logits:
            assert self.buffer is not None
            return self.buffer[:, : count_classes(self.source)]
        piece = with_head_in(some_classes(self.source, classes), self.side.dtype)
        if not isinstance(piece, Projection):
            piece = some_rows(piece, self.kept.index, self.side.dtype)
        self.head = piece
        return scores_of(piece, self.buffer)

    def write_head(self, gradient: Tensor, classes: slice) -> None:
        if self.gradients.weight is not None:
            into_weight(gradient, rows_of(self.source), self.gradients.weight[classes], add=False)
        if self.gradients.bias is not None:
            self.gradients.bias[classes] = gradient.sum(0, dtype=arithmetic_dtype(gradient.dtype))

    def add_to_rows(self, gradient: Tensor, classes: slice) -> None:
        source = self.side.source
        if not self.side.wanted.rows:
            return
        if self.gradients.rows is None:
            rows = rows_of(source)
            is_summed = isinstance(source, Projection) and not self.is_one_block
            dtype = arithmetic_dtype(self.side.dtype) if is_summed else rows.dtype
            self.gradients.rows = allocate((self.kept.count(), rows.shape[1]), dtype, rows.device)
        if not isinstance(source, Projection):
            self.gradients.rows[:, classes] = gradient
            return
        weight = self.head.weight if isinstance(self.head, Projection) else source.weight.to(self.side.dtype)
        into_hidden(gradient, weight, self.gradients.rows, add=classes.start > 0)

    def finish(self) -> SourceGradients:
        self.source, self.head, self.buffer = self.side.source, None, None
        if self.gradients.rows is not None:
            self.gradients.rows = in_callers_rows(self.gradients.rows, self.side, self.kept)
        return self.gradients


def in_callers_rows(gradient: Tensor, side: Side, kept: KeptRows) -> Tensor:
    """The gradient of the kept rows, in the shape and dtype of the caller's tensor."""
    gradient = gradient.to(rows_of(side.source).dtype)
    if kept.index is not None:
        gradient = gradient.new_zeros(kept.total, gradient.shape[1]).index_copy_(0, kept.index, gradient)
    return gradient.view(side.rows_shape)


def _write_shared_head(workers: list[_SideInBlocks], of_scores: list[Tensor], classes: slice) -> None:
    """Both sides' parts of one weight's gradient, summed in float32."""
    totals, dtype = workers[0].gradients, arithmetic_dtype(workers[0].side.dtype)
    if totals.weight is not None:
        out = totals.weight[classes]
        step = max(len(out), 1) if out.dtype == dtype else _SHARED_CLASSES
        for start in range(0, len(out), step):
            part = slice(start, start + step)
            total = out[part] if out.dtype == dtype else torch.empty_like(out[part], dtype=dtype)
            for number, (worker, gradient) in enumerate(zip(workers, of_scores, strict=True)):
                into_weight(gradient[:, part], rows_of(worker.source), total, add=number > 0)
            if out.dtype != dtype:
                out[part] = total
    if totals.bias is not None:
        totals.bias[classes] = torch.stack([gradient.sum(0, dtype=dtype) for gradient in of_scores]).sum(0)
