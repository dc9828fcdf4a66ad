"""A teacher's scores for the labels that the student scores."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xentw import CrossEntropyLoss, Projection, cross_entropy, distillation_loss
from xentw.checks import check_choice, check_number
from xentw.engine.options import DIVERGENCES, Divergence
from xentw.transformers.head import is_sharded, run_deferred
from xentw.transformers.labels import NOWHERE, TrackedLabels
from xentw.transformers.scoring import class_scores, tracked_inputs
from xentw.transformers.weighting import ignore_index_of

_OPTIONS = tuple(inspect.signature(cross_entropy).parameters)
Lesson = tuple[Tensor | Projection, Tensor]  # one row a position, and the origins of their labels


@dataclass
class Teacher:
    model: nn.Module
    alpha: float
    divergence: Divergence
    temperature: float
    autocast: Callable[[], Any] = nullcontext

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"teacher must be a model, not {type(self.model).__name__}")
        check_number("distillation_alpha", self.alpha, most=1)
        check_choice("distillation_divergence", self.divergence, DIVERGENCES)
        check_number("distillation_temperature", self.temperature, positive=True)

    def loss_for(self, batch: Mapping[str, Any]) -> Callable[..., Tensor]:
        """Run the teacher, without dropout. The result is `Scorer.distil`."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad(), self.autocast():
                lessons = run_deferred(self.model, partial(self._run, batch))
        finally:
            for module, mode in modes.items():
                module.training = mode
        if len(lessons) != 1:
            raise ValueError(f"the teacher must pass the labels to one cross entropy, not {len(lessons)}")
        return partial(self._distil, lessons[0])

    def _run(self, batch: Mapping[str, Any]) -> list[Lesson]:
        lessons: list[Lesson] = []
        frees_its_weights = any(is_sharded(module) for module in self.model.modules())

        def note(scores: Any, labels: TrackedLabels, input_kind: str, options: Mapping[str, Any]) -> Tensor:
            scores, _ = class_scores(scores, may_cap=False)  # The loss caps the student only.
            if isinstance(scores, Projection) and frees_its_weights:
                bias = None if scores.bias is None else scores.bias.clone()
                scores = Projection(scores.hidden, scores.weight.clone(), bias)
            lessons.append((scores, labels.origin.flatten()))
            return torch.zeros(labels.shape if options["reduction"] == "none" else (), device=labels.device)

        self.model(**tracked_inputs(batch, note))
        return lessons

    def _distil(
        self,
        lesson: Lesson,
        loss: CrossEntropyLoss,
        scores: Tensor | Projection,
        target: Tensor,
        origin: Tensor,
        **others: Any,
    ) -> Tensor:
        options = {name: getattr(loss, name) for name in _OPTIONS if hasattr(loss, name)} | others
        taught = _aligned(lesson, origin, target != ignore_index_of(loss))
        options |= {"alpha": self.alpha, "divergence": self.divergence, "distillation_temperature": self.temperature}
        return distillation_loss(scores, taught, target, **options)


def _aligned(lesson: Lesson, origin: Tensor, kept: Tensor) -> Tensor | Projection:
    """The teacher's rows in the student's order: families shift in different ways, and prompt tuning adds rows."""
    scores, taught = lesson
    if torch.equal(taught, origin):
        return scores
    ordered, rows = taught.sort()
    rows = rows[torch.searchsorted(ordered, origin).clamp(max=len(rows) - 1)]
    if (kept & ((taught[rows] != origin) | (origin == NOWHERE))).any():
        raise ValueError("the student scores labels that the teacher does not: they must be models for the same task")
    return scores[rows] if isinstance(scores, Tensor) else Projection(scores.hidden[rows], scores.weight, scores.bias)
