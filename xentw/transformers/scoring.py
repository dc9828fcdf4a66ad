"""Our loss, in the place of a model's own call of cross entropy."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import CrossEntropyLoss
from xentw.transformers.labels import NOWHERE, TrackedLabels, track
from xentw.transformers.logits import DeferredLogits, as_projection, head_call
from xentw.transformers.weighting import COLUMN, ignore_index_of, label_weights

# A batch that weighs nothing can still have a loss: smoothing over weighted classes, or the z term.
_LEAST_SHARE = 2.0**-24


@dataclass
class Term:
    """One cross entropy that the model asked for. Nothing here has a gradient."""

    mean: Tensor
    weight: Tensor  # for each position
    origin: Tensor
    holds_first: Tensor
    share: Tensor | None  # of the whole, if there is a denominator
    losses: Tensor | None  # for each position, if asked for


@dataclass
class Scorer:
    """Gives the model this batch's weighted mean, so that what the model adds to it keeps its proportion."""

    loss: CrossEntropyLoss
    position_weight: Tensor | None  # in the shape of the batch's labels
    denominators: Tensor | None  # if the model scores the rows' first labels, and if it does not
    by_position: bool
    distil: Callable[..., Tensor] | None  # takes the loss, the scores, the targets and their origins
    terms: list[Term] = field(default_factory=list)

    def __call__(self, scores: Any, labels: TrackedLabels, input_kind: str, options: Mapping[str, Any]) -> Tensor:
        if options.get("weight") is not None or options.get("label_smoothing"):
            raise ValueError("the model's own loss has class weights or smoothing: give them to xentw's loss instead")
        weighted = self.loss.weight is not None or self.position_weight is not None
        if weighted and self.terms and options["reduction"] != "mean":
            raise ValueError("the model adds its loss up from pieces, so their weighted mean would be wrong")
        ignore_index, origin = ignore_index_of(self.loss), labels.origin.flatten()
        target = labels.plain.flatten().long()
        target = target.masked_fill(target == options["ignore_index"], ignore_index)
        kept = target != ignore_index
        position_weight = self._position_weight(origin, kept)
        weight = label_weights(self.loss, target, position_weight)

        divisor, share = weight.sum(), None
        if self.denominators is not None:
            with_first, without = self.denominators.to(divisor)
            whole = torch.where(labels.holds_first(), with_first, without)
            divisor = torch.maximum(divisor.detach(), whole * _LEAST_SHARE) * whole.sign()
            share = _ratio(divisor, whole)

        by_position = self.by_position or options["reduction"] == "none"
        autocast = head_call(scores).autocast if isinstance(scores, DeferredLogits) else nullcontext
        scores, cap = class_scores(scores, may_cap=self.loss.softcap is None)
        changes = {"ignore_index": ignore_index, "input_kind": input_kind, "dim": None}
        changes |= ({} if cap is None else {"softcap": cap}) | ({"reduction": "none"} if by_position else {})
        loss = _variant(self.loss, changes)
        others = {"position_weight": position_weight, "denominator": None if by_position else divisor}
        with autocast():
            if self.distil is None:
                result = loss(scores, target, **others)
            else:
                result = self.distil(loss, scores, target, origin, **others)
        mean = _ratio(result.sum(), divisor) if by_position else result
        losses = result.detach() if by_position else None
        self.terms.append(Term(mean.detach().clone(), weight.detach(), origin, labels.holds_first(), share, losses))

        # A model that reduces by itself goes on to divide by a count of labels, so the weights are made to average 1.
        if options["reduction"] == "none":
            return (result * _ratio(kept.sum(), divisor)).view(labels.origin.shape)
        return mean * (kept.sum() if options["reduction"] == "sum" else 1)

    def _position_weight(self, origin: Tensor, kept: Tensor) -> Tensor | None:
        if self.position_weight is None:
            return None
        if (kept & (origin == NOWHERE)).any():
            raise ValueError(f"the model scores labels that are not in the batch, so {COLUMN} cannot weigh them")
        return self.position_weight.flatten().to(origin.device)[origin]


def tracked_inputs(batch: Mapping[str, Any], answer: Callable[..., Tensor]) -> dict[str, Any]:
    inputs = {key: value for key, value in batch.items() if key != COLUMN}
    labels = batch["labels"]
    origin = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    inputs["labels"] = track(labels, origin, answer)
    if batch.get("shift_labels") is not None:  # A causal model scores these as they are.
        inputs["shift_labels"] = track(batch["shift_labels"], F.pad(origin[..., 1:], (0, 1), value=NOWHERE), answer)
    return inputs


def class_scores(scores: Any, may_cap: bool) -> tuple[Any, float | None]:
    """What torch's loss was given, as a projection or a tensor of positions x classes; and a cap still to apply."""
    scores, cap = as_projection(scores, may_cap) if isinstance(scores, DeferredLogits) else (scores, None)
    if isinstance(scores, Tensor) and scores.dim() != 2:
        scores = scores[None] if scores.dim() == 1 else scores.movedim(1, -1).flatten(0, -2)
    return scores, cap


def _variant(loss: CrossEntropyLoss, changes: Mapping[str, Any]) -> CrossEntropyLoss:
    """The caller's module is never changed."""
    if all(getattr(loss, name) == value for name, value in changes.items()):
        return loss
    variant = copy.copy(loss)
    for name, value in changes.items():
        setattr(variant, name, value)
    return variant


def _ratio(total: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is, as in the loss's own mean."""
    return total * divisor.detach().sign() / divisor.masked_fill(divisor == 0, 1)
