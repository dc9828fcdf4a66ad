"""A teacher that is run on each batch, beside its student."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xentw import Projection
from xentw.transformers.batches import Batch, Faults, labels_of, tracked_inputs
from xentw.transformers.head import run_fused
from xentw.transformers.labels import NOWHERE, LossCall
from xentw.transformers.logits import class_scores
from xentw.transformers.models import head_of, inferring, is_sharded, named_arguments, unwrapped, without_arguments_of
from xentw.transformers.teachers.adapters import without_adapters


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """What a teacher passed to its cross entropy, for one batch."""

    scores: Tensor | Projection  # a row for each position
    cap: float | None  # the teacher's soft cap, which is still to be applied
    target: Tensor
    origin: Tensor  # of each position's label
    sees_its_labels: Tensor  # whether it scores a label at that label's own position, as a masked model does
    has_vocabulary: bool  # whether its classes are tokens, so that its head may be padded to another size

    def rows_for(self, origin: Tensor, kept: Tensor, faults: Faults) -> Tensor | Projection:
        """A row for each of the student's labels. Families shift in different ways, and prompt tuning adds rows."""
        # To wait for this comparison costs less than to copy all the logits.
        if isinstance(self.scores, Tensor) and torch.equal(self.origin, origin):
            return self.scores
        ordered, order = self.origin.sort()
        found = order[torch.searchsorted(ordered, origin).clamp(max=len(order) - 1)]
        # A label that the model made up can only be matched by its position.
        same_position = torch.arange(len(origin), device=origin.device).clamp(max=len(order) - 1)
        rows = torch.where(origin == NOWHERE, same_position, found)
        faults.note(
            (kept & (self.origin[rows] != origin)).any(),
            "the student scores labels that the teacher does not: they must be models for the same task",
        )
        if isinstance(self.scores, Tensor):
            return self.scores[rows]
        return Projection(self.scores.hidden[rows], self.scores.weight, self.scores.bias)


@dataclass(frozen=True, kw_only=True)
class TeacherModel:
    """A teacher that has been matched with its student."""

    model: nn.Module
    class_order: list[int] | None  # the teacher's class for each of a classifier's, where they differ
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext

    def lesson(self, student: nn.Module, batch: Batch) -> Lesson:
        with self.autocast():
            if unwrapped(self.model) is unwrapped(student):
                # The student's wrappers are called, since they may have to gather the parameters that both share.
                with without_adapters(student):
                    return lesson_of(student, batch)
            lesson = lesson_of(self.model, without_arguments_of(student, batch, self.model))
        if self.class_order is None:
            return lesson
        assert isinstance(lesson.scores, Tensor), "a classifier is never fused"
        return replace(lesson, scores=lesson.scores[:, self.class_order])


def lesson_of(model: nn.Module, batch: Batch) -> Lesson:
    """Run the model without dropout or gradients, and keep what it passes to its cross entropy."""
    frees_its_weights = any(is_sharded(module) for module in model.modules())
    label_count = labels_of(batch).numel()
    if "use_cache" in named_arguments(model):  # With a cache, the examples of a packed row would attend to each other.
        batch = {"use_cache": False, **batch}

    def run() -> list[Lesson]:
        lessons = []

        def note(call: LossCall) -> Tensor:
            scores = class_scores(call.scores)
            source = scores.source
            if isinstance(source, Projection) and frees_its_weights:
                bias = None if source.bias is None else source.bias.clone()
                source = Projection(source.hidden, source.weight.clone(), bias)
            has_virtual_tokens = len(call.origin()) > label_count  # from which a causal model predicts the first label
            lesson = Lesson(
                scores=source,
                cap=scores.cap,
                target=call.target(),
                origin=call.origin(),
                sees_its_labels=call.labels.holds_first() & (not has_virtual_tokens),
                has_vocabulary=head_of(model) is not None,
            )
            lessons.append(lesson)
            return call.blank_result()

        model(**tracked_inputs(batch, note))
        return lessons

    with inferring(model):
        lessons = run_fused(model, run)
    if len(lessons) != 1:
        raise ValueError(f"the teacher must pass the labels to one cross entropy, not {len(lessons)}")
    return lessons[0]
