"""A teacher that is run on each batch, beside its student."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xentw import Projection
from xentw.transformers.batches import Batch, labels_of, tracked_inputs
from xentw.transformers.faults import Faults
from xentw.transformers.head import run_deferred
from xentw.transformers.labels import NOWHERE, LossCall, TrackedLabels
from xentw.transformers.logits import class_scores
from xentw.transformers.models import is_sharded, unwrapped, without_arguments_of
from xentw.transformers.teachers.adapters import without_adapters
from xentw.transformers.teachers.matching import Match


@dataclass(frozen=True, kw_only=True)
class LiveLesson:
    scores: Tensor | Projection  # a row for each position
    target: Tensor
    origin: Tensor  # of each position's label
    sees_its_labels: Tensor  # whether it scores a label at that label's own position, as a masked model does
    shares_classes: bool = False

    def rows_for(self, labels: TrackedLabels, kept: Tensor, faults: Faults) -> Tensor | Projection:
        """Families shift in different ways, and prompt tuning adds rows, so the rows are found by their labels."""
        origin = labels.origin.flatten()
        faults.note(
            self.sees_its_labels.to(origin.device) & ~labels.holds_first(),
            "the student predicts the next token, but the teacher scores each label at its own position: "
            "they must be models for the same task",
        )
        # To wait for this comparison costs less than to copy all the logits.
        if isinstance(self.scores, Tensor) and torch.equal(self.origin, origin):
            return self.scores
        rows = self._rows_of(origin)
        faults.note(
            (kept & (self.origin[rows] != origin)).any(),
            "the student scores labels that the teacher does not: they must be models for the same task",
        )
        if isinstance(self.scores, Tensor):
            return self.scores[rows]
        return Projection(self.scores.hidden[rows], self.scores.weight, self.scores.bias)

    def _rows_of(self, origin: Tensor) -> Tensor:
        """The row whose label has that origin, or else one whose label has another."""
        ordered, order = self.origin.sort()
        found = order[torch.searchsorted(ordered, origin).clamp(max=len(order) - 1)]
        # A label that the model made up can only be matched by its position.
        same_position = torch.arange(len(origin), device=origin.device).clamp(max=len(order) - 1)
        return torch.where(origin == NOWHERE, same_position, found)


@dataclass(frozen=True, kw_only=True)
class Teacher:
    model: nn.Module
    match: Match
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext

    def lesson(self, student: nn.Module, batch: Batch) -> LiveLesson:
        with self.autocast():
            if unwrapped(self.model) is unwrapped(student):
                # The student's wrappers are called, since they may have to gather the parameters that both share.
                with without_adapters(student):
                    lesson = lesson_of(student, batch)
            else:
                lesson = lesson_of(self.model, without_arguments_of(student, batch, self.model))
        if self.match.class_order is not None:
            assert isinstance(lesson.scores, Tensor), "a classifier is never fused"
            return replace(lesson, scores=lesson.scores[:, self.match.class_order])
        return replace(lesson, shares_classes=self.match.shares_classes)


def lesson_of(model: nn.Module, batch: Batch) -> LiveLesson:
    """Run the model without dropout or gradients, and keep what it passes to its cross entropy."""
    frees_its_weights = any(is_sharded(module) for module in model.modules())
    label_count = labels_of(batch).numel()

    def run() -> list[LiveLesson]:
        lessons = []

        def note(call: LossCall) -> Tensor:
            scores = class_scores(call.scores, may_cap=False).source  # The loss caps the student only.
            if isinstance(scores, Projection) and frees_its_weights:
                bias = None if scores.bias is None else scores.bias.clone()
                scores = Projection(scores.hidden, scores.weight.clone(), bias)
            origin = call.labels.origin.flatten()
            has_virtual_tokens = len(origin) > label_count  # from which a causal model predicts the first label
            sees_its_labels = call.labels.holds_first() & (not has_virtual_tokens)
            lesson = LiveLesson(scores=scores, target=call.target(), origin=origin, sees_its_labels=sees_its_labels)
            lessons.append(lesson)
            return call.blank_result()

        model(**tracked_inputs(batch, note))
        return lessons

    with _without_dropout(model), torch.no_grad():
        lessons = run_deferred(model, run)
    if len(lessons) != 1:
        raise ValueError(f"the teacher must pass the labels to one cross entropy, not {len(lessons)}")
    (lesson,) = lessons
    return lesson


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
