"""Our loss, in the place of a model's own call of cross entropy."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch
from torch import Tensor

from xentw import CrossEntropyLoss, TopK
from xentw.checks import check_choice, check_number
from xentw.engine.call import Comparison
from xentw.engine.terms import DIVERGENCES
from xentw.losses.modules import describe, evaluate_terms
from xentw.transformers.batches import POSITION_WEIGHT, Divisor, Faults, Normalizer, ignore_index_of, label_weights
from xentw.transformers.head import NotFusedError
from xentw.transformers.labels import NOWHERE, LossCall
from xentw.transformers.logits import class_scores
from xentw.transformers.teachers.live import Lesson

# A batch that weighs nothing can still have a loss: smoothing over weighted classes, or the z term.
_LEAST_SHARE = 2.0**-24


class LossSettings:
    """What to minimise, apart from the batch and the teacher. `distillation` has None for an option not given."""

    def __init__(self, loss: CrossEntropyLoss | None, normalize_by: Normalizer, **distillation: Any) -> None:
        stated = {name: value for name, value in distillation.items() if value is not None}
        self.loss = CrossEntropyLoss() if loss is None else loss
        self.normalize_by = normalize_by
        self.comparison = comparison = Comparison(**stated)
        self.options_for_a_teacher = [f"distillation_{name}=" for name in stated if comparison.alpha != 0]
        self.is_dynamic = False  # DFT: a position's loss is multiplied by its label's probability, taken as a constant

        if not isinstance(self.loss, CrossEntropyLoss):
            raise TypeError(f"loss must be a xentw.CrossEntropyLoss, not {type(loss).__module__}.{type(loss).__name__}")
        for name, expected in (("reduction", "mean"), ("input_kind", "logits")):
            if getattr(self.loss, name) != expected:
                raise ValueError(f"a model's loss needs the {name} {expected!r}, not {getattr(self.loss, name)!r}")
        check_choice("normalize_by", normalize_by, get_args(Normalizer))
        check_number("distillation_alpha", comparison.alpha, most=1)
        check_choice("distillation_divergence", comparison.divergence, DIVERGENCES)
        check_number("distillation_temperature", comparison.temperature, positive=True)
        check_number("distillation_jsd_beta", comparison.jsd_beta, most=1)
        if comparison.jsd_beta in (0, 1):
            raise ValueError(f"distillation_jsd_beta must be above 0 and below 1, not {comparison.jsd_beta}")


@dataclass(frozen=True, kw_only=True)
class ScoredLabels:
    """What a model's cross entropy found. The vectors have one number a position, and no gradient."""

    mean: Tensor
    holds_first: Tensor
    origin: Tensor
    kept: Tensor
    weight: Tensor  # each label's part of the divisor
    values: dict[str, Tensor]  # by the name under which their mean is logged


@dataclass(kw_only=True)
class Scorer:
    """Answers a model's cross entropy with the batch's own weighted mean, so an auxiliary loss keeps its scale."""

    settings: LossSettings
    position_weight: Tensor | None  # in the shape of the batch's labels
    divisor: Divisor | None  # of all the batches of an update
    teacher: Lesson | TopK | None  # a `TopK` has a row for each of the batch's flattened labels
    wanted: Collection[str]  # of the values "loss", "token_accuracy" and "entropy"; and "plan"
    faults: Faults
    is_training: bool
    calls: list[ScoredLabels] = field(default_factory=list)
    plan: str | None = None

    def __call__(self, call: LossCall) -> Tensor:
        if call.has_weights_or_smoothing:
            raise ValueError("the model's own loss has class weights or smoothing: give them to xentw's loss instead")
        settings, origin = self.settings, call.origin()
        ignore_index = ignore_index_of(settings.loss)
        target = call.target(ignore_index)
        kept = target != ignore_index
        position_weight = None
        if self.position_weight is not None:
            self._check_are_in_batch(origin, kept, f"{POSITION_WEIGHT} cannot weigh them")
            position_weight = self.position_weight.flatten().to(origin.device)[origin]
        weight = label_weights(settings.loss, settings.normalize_by, target, position_weight)
        divisor = self._at_least_a_share(weight.sum())

        by_position = "loss" in self.wanted or settings.is_dynamic or call.reduction == "none"
        scores = class_scores(call.scores, may_cap=settings.loss.softcap is None)
        loss = self._variant(call, scores.cap, by_position)
        if loss.gradient_samples is not None and torch.is_grad_enabled() and isinstance(scores.source, Tensor):
            raise NotFusedError
        teaching: dict[str, Any] = {}
        if self.teacher is not None:
            teaching = self._teaching(self.teacher, origin, kept)
        with scores.autocast():
            if "plan" in self.wanted:
                self.plan = describe(loss, scores.source, target, **teaching)
            output = evaluate_terms(
                loss,
                scores.source,
                target,
                position_weight=position_weight,
                denominator=None if by_position else divisor,
                predict="token_accuracy" in self.wanted,
                entropy="entropy" in self.wanted,
                **teaching,
            )
        result = output.loss * output.nll.neg().exp() if settings.is_dynamic else output.loss
        mean = _ratio(result.sum(), divisor) if by_position else result
        values = {
            "loss": result.detach() if by_position else None,
            "nll_loss": output.nll,
            "token_accuracy": None if output.prediction is None else output.prediction == target,
            "entropy": output.entropy,
            "xent_loss": output.cross_entropy,
            "distillation_loss": output.divergence,
        }
        scored = ScoredLabels(
            mean=mean,
            holds_first=call.labels.holds_first(),
            origin=origin,
            kept=kept,
            weight=weight.detach(),
            values={name: value for name, value in values.items() if value is not None},
        )
        self.calls.append(scored)

        # A model that reduces by itself goes on to divide by a count of labels, so the weights are made to average 1.
        if call.reduction == "none":
            return (result * _ratio(kept.sum(), divisor)).view(call.labels.origin.shape)
        if call.reduction == "sum":
            return mean * kept.sum()
        return mean.clone()  # Models add to it in place.

    def scored(self) -> ScoredLabels | None:
        """All the model's calls as one, in which a label counts only where it was first scored."""
        if len(self.calls) <= 1:
            return next(iter(self.calls), None)
        first, *later = self.calls
        seen, kept = first.origin, [first.kept]
        for call in later:
            kept.append(call.kept & ~torch.isin(call.origin, seen))
            seen = torch.cat([seen, call.origin])
        if self.settings.loss.weight is not None or self.position_weight is not None:
            message = "the model adds its loss up from pieces, so their weighted mean would be wrong"
            self.faults.note(torch.cat(kept[1:]).any(), message)
        weights = [call.weight * counts for call, counts in zip(self.calls, kept, strict=True)]
        total = sum(call.mean * weight.sum() for call, weight in zip(self.calls, weights, strict=True))
        weight = torch.cat(weights)
        return ScoredLabels(
            mean=_ratio(total, weight.sum()),
            holds_first=torch.stack([call.holds_first for call in self.calls]).any(),
            origin=seen,
            kept=torch.cat(kept),
            weight=weight,
            values={
                name: torch.cat([call.values[name] for call in self.calls])
                for name in first.values
                if all(name in call.values for call in later)
            },
        )

    def share_of(self, scored: ScoredLabels) -> Tensor | None:
        """The batch's part of the divisor of all batches, if that was given."""
        if self.divisor is None:
            return None
        weight = self._at_least_a_share(scored.weight.sum())
        return _ratio(weight, self.divisor.chosen(scored.holds_first).to(weight))

    def _at_least_a_share(self, weight: Tensor) -> Tensor:
        if self.divisor is None:
            return weight
        return torch.maximum(weight.detach(), self.divisor.with_first.to(weight) * _LEAST_SHARE)

    def _check_are_in_batch(self, origin: Tensor, kept: Tensor, consequence: str) -> None:
        is_made_up = kept & (origin == NOWHERE)
        self.faults.note(is_made_up.any(), f"the model scores labels that are not in the batch, so {consequence}")

    def _variant(self, call: LossCall, cap: float | None, by_position: bool) -> CrossEntropyLoss:
        """The loss as this call needs it. The user's module keeps its options."""
        loss = copy.copy(self.settings.loss)
        loss.training = loss.training and self.is_training
        loss.ignore_index = ignore_index_of(loss)
        loss.input_kind = call.input_kind
        loss.dim = None
        if cap is not None:
            loss.softcap = cap
        if by_position:
            loss.reduction = "none"
        return loss

    def _teaching(self, teacher: Lesson | TopK, origin: Tensor, kept: Tensor) -> dict[str, Any]:
        """The loss's arguments for a teacher: its row for each position, and how to compare them."""
        comparison = self.settings.comparison
        if isinstance(teacher, Lesson):
            comparison = replace(comparison, shared_classes=teacher.has_vocabulary, teacher_softcap=teacher.cap)
            return {"second": teacher.rows_for(origin, kept, self.faults), "comparison": comparison}
        self._check_are_in_batch(origin, kept, "a saved teacher cannot teach them")
        device = origin.device
        log_rest = None if teacher.log_rest is None else teacher.log_rest.to(device)[origin]
        rows = TopK(teacher.classes.to(device)[origin], teacher.log_probs.to(device)[origin], log_rest)
        return {"second": rows, "comparison": comparison}


def _ratio(total: Any, divisor: Tensor) -> Tensor:
    """The quotient, or 0 where the divisor is 0, as in the loss's own mean."""
    return total * divisor.detach().sign() / divisor.masked_fill(divisor == 0, 1)
