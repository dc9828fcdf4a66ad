"""Our loss, in the place of a model's own call of cross entropy."""

import copy
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from xentw import CrossEntropyLoss, Projection, TopK
from xentw.checks import check_choice, check_number
from xentw.engine.outcome import Outcome
from xentw.engine.sources import Distillation
from xentw.engine.terms import DIVERGENCES
from xentw.losses.modules import describe, evaluate_terms
from xentw.transformers.batches import POSITION_WEIGHT
from xentw.transformers.faults import Faults
from xentw.transformers.head import NotFusedError
from xentw.transformers.labels import NOWHERE, LossCall, TrackedLabels
from xentw.transformers.logits import class_scores
from xentw.transformers.weighting import NORMALIZERS, Divisor, Normalizer, ignore_index_of, label_weights

# A batch that weighs nothing can still have a loss: smoothing over weighted classes, or the z term.
_LEAST_SHARE = 2.0**-24


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What to minimise, apart from the batch and the teacher."""

    loss: CrossEntropyLoss
    normalize_by: Normalizer
    alpha: float
    divergence: str
    temperature: float
    jsd_beta: float
    is_dynamic: bool = False  # DFT: a position's loss is multiplied by its label's probability, taken as a constant

    def __post_init__(self) -> None:
        if not isinstance(self.loss, CrossEntropyLoss):
            found = f"{type(self.loss).__module__}.{type(self.loss).__name__}"
            raise TypeError(f"loss must be a xentw.CrossEntropyLoss, not {found}")
        for name, expected in (("reduction", "mean"), ("input_kind", "logits")):
            if getattr(self.loss, name) != expected:
                raise ValueError(f"a model's loss needs the {name} {expected!r}, not {getattr(self.loss, name)!r}")
        check_choice("normalize_by", self.normalize_by, NORMALIZERS)
        check_number("distillation_alpha", self.alpha, most=1)
        check_choice("distillation_divergence", self.divergence, DIVERGENCES)
        check_number("distillation_temperature", self.temperature, positive=True)
        check_number("distillation_jsd_beta", self.jsd_beta, most=1)
        if self.jsd_beta in (0, 1):
            raise ValueError(f"distillation_jsd_beta must be above 0 and below 1, not {self.jsd_beta}")


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What to find out beside the loss."""

    prediction: bool = False
    entropy: bool = False
    plan: bool = False
    position_losses: bool = False


class Lesson(Protocol):
    """A teacher's scores for one batch."""

    @property
    def shares_classes(self) -> bool:
        """Whether the teacher's head may be padded to another size than the student's."""

    def rows_for(self, labels: TrackedLabels, kept: Tensor, faults: Faults) -> Tensor | Projection | TopK:
        """A row for each label that the student scores, in the student's order."""


@dataclass(frozen=True, kw_only=True)
class Term:
    """One cross entropy that the model asked for. The vectors have one number a position, and no gradient."""

    mean: Tensor  # over this batch
    share: Tensor | None  # the batch's part of the divisor of all batches, if that was given
    outcome: Outcome
    target: Tensor
    kept: Tensor
    weight: Tensor  # each label's part of the divisor
    origin: Tensor
    holds_first: Tensor
    losses: Tensor | None
    plan: str | None


@dataclass(kw_only=True)
class Scorer:
    """Gives the model this batch's weighted mean, so that what the model adds to it keeps its proportion."""

    objective: Objective
    position_weight: Tensor | None  # in the shape of the batch's labels
    divisor: Divisor | None
    lesson: Lesson | None
    wanted: Wanted
    faults: Faults
    terms: list[Term] = field(default_factory=list)

    def __call__(self, call: LossCall) -> Tensor:
        if call.has_weights_or_smoothing:
            raise ValueError("the model's own loss has class weights or smoothing: give them to xentw's loss instead")
        is_weighted = self.objective.loss.weight is not None or self.position_weight is not None
        if is_weighted and self.terms and call.reduction != "mean":
            raise ValueError("the model adds its loss up from pieces, so their weighted mean would be wrong")

        ignore_index = ignore_index_of(self.objective.loss)
        target = call.target(ignore_index)
        origin = call.labels.origin.flatten()
        kept = target != ignore_index
        position_weight = self._position_weight(origin, kept)
        weight = label_weights(self.objective.loss, self.objective.normalize_by, target, position_weight)
        divisor = weight.sum()
        share = None
        if self.divisor is not None:
            whole = self.divisor.chosen(call.labels.holds_first()).to(divisor)
            divisor = torch.maximum(divisor.detach(), whole * _LEAST_SHARE) * whole.sign()
            share = _ratio(divisor, whole)

        by_position = self.wanted.position_losses or self.objective.is_dynamic or call.reduction == "none"
        scores = class_scores(call.scores, may_cap=self.objective.loss.softcap is None)
        loss = self._variant(call, scores.cap, by_position)
        if loss.gradient_samples is not None and torch.is_grad_enabled() and isinstance(scores.source, Tensor):
            raise NotFusedError
        pairing = self._pairing(call.labels, kept)
        with scores.autocast():
            plan = describe(loss, scores.source, target, pairing) if self.wanted.plan else None
            outcome = evaluate_terms(
                loss,
                scores.source,
                target,
                position_weight=position_weight,
                denominator=None if by_position else divisor,
                predict=self.wanted.prediction,
                entropy=self.wanted.entropy,
                pairing=pairing,
            )
        result = outcome.loss
        if self.objective.is_dynamic:
            result = result * outcome.nll.neg().exp()
        mean = _ratio(result.sum(), divisor) if by_position else result
        term = Term(
            mean=mean,
            share=share,
            outcome=outcome._replace(loss=outcome.loss.detach()),
            target=target,
            kept=kept,
            weight=weight.detach(),
            origin=origin,
            holds_first=call.labels.holds_first(),
            losses=result.detach() if by_position else None,
            plan=plan,
        )
        self.terms.append(term)

        # A model that reduces by itself goes on to divide by a count of labels, so the weights are made to average 1.
        if call.reduction == "none":
            return (result * _ratio(kept.sum(), divisor)).view(call.labels.origin.shape)
        if call.reduction == "sum":
            return mean * kept.sum()
        return mean.clone()  # Models add to it in place.

    def _position_weight(self, origin: Tensor, kept: Tensor) -> Tensor | None:
        if self.position_weight is None:
            return None
        message = f"the model scores labels that are not in the batch, so {POSITION_WEIGHT} cannot weigh them"
        self.faults.note((kept & (origin == NOWHERE)).any(), message)
        return self.position_weight.flatten().to(origin.device)[origin]

    def _variant(self, call: LossCall, cap: float | None, by_position: bool) -> CrossEntropyLoss:
        """The loss as this call needs it. The user's module is never changed."""
        loss = copy.copy(self.objective.loss)
        loss.ignore_index = ignore_index_of(loss)
        loss.input_kind = call.input_kind
        loss.dim = None
        if cap is not None:
            loss.softcap = cap
        if by_position:
            loss.reduction = "none"
        return loss

    def _pairing(self, labels: TrackedLabels, kept: Tensor) -> Distillation | None:
        if self.lesson is None:
            return None
        if self.objective.is_dynamic:
            raise ValueError("loss_type='dft' cannot go with a teacher: set loss_type='nll', or leave the teacher out")
        return Distillation(
            teacher=self.lesson.rows_for(labels, kept, self.faults),
            alpha=self.objective.alpha,
            divergence=self.objective.divergence,
            temperature=self.objective.temperature,
            jsd_beta=self.objective.jsd_beta,
            shared_classes=self.lesson.shares_classes,
        )


def _ratio(total: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is, as in the loss's own mean."""
    return total * divisor.detach().sign() / divisor.masked_fill(divisor == 0, 1)
