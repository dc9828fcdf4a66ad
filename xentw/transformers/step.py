"""The loss of one batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xentw import CrossEntropyLoss
from xentw.checks import check_number
from xentw.engine.options import Divergence
from xentw.transformers.head import run_deferred
from xentw.transformers.labels import are_classes
from xentw.transformers.scoring import Scorer, Term, tracked_inputs
from xentw.transformers.teacher import Teacher
from xentw.transformers.weighting import COLUMN, position_weights


@dataclass
class Step:
    loss: Tensor
    output: Any  # the model's
    term: Term  # the first cross entropy, whose weight is the batch's


def model_loss(
    model: nn.Module,
    batch: Mapping[str, Any],
    loss: CrossEntropyLoss | None = None,
    *,
    denominator: float | Tensor | None = None,
    teacher: nn.Module | None = None,
    distillation_alpha: float = 0.5,
    distillation_divergence: Divergence = "forward_kl",
    distillation_temperature: float = 1.0,
) -> Tensor:
    """`model(**batch).loss`, with `loss` in the place of the model's cross entropy, fused with its head if it can be.

    Args:
        model: a transformers model, which may be wrapped by peft, DDP, FSDP or `torch.compile`.
        batch: the model's arguments, with integer `labels`. `position_weight` may hold a weight for each example, or
            for each label.
        loss: by default one with no options, which gives the model's own loss and gradient.
        denominator: replaces the mean's divisor, so that the losses of accumulated batches add up to their mean. An
            auxiliary loss is scaled by this batch's share of it.
        teacher: a model with the same inputs and classes, which makes the loss `xentw.distillation_loss`. The
            arguments after it are that function's.

    Returns:
        A scalar.
    """
    has_options = any(option is not None for option in (loss, denominator, teacher, batch.get(COLUMN)))
    if not has_options and not are_classes(batch.get("labels")):  # regression, spans and the like
        return _loss_of(model(**batch))
    loss = CrossEntropyLoss() if loss is None else loss
    check_loss(loss)
    if denominator is not None and not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
    denominators = None if denominator is None else torch.as_tensor(denominator).reshape(1).expand(2)
    settings = distillation_alpha, distillation_divergence, distillation_temperature
    return run_step(model, batch, loss, denominators, None if teacher is None else Teacher(teacher, *settings)).loss


def check_loss(loss: object) -> None:
    if not isinstance(loss, CrossEntropyLoss):
        raise TypeError(f"loss must be a xentw.CrossEntropyLoss, not {type(loss).__module__}.{type(loss).__name__}")
    for name, expected in (("reduction", "mean"), ("input_kind", "logits")):
        if getattr(loss, name) != expected:
            raise ValueError(f"a model's loss needs the {name} {expected!r}, not {getattr(loss, name)!r}")


def check_labels(batch: Mapping[str, Any]) -> None:
    labels = batch.get("labels")
    if not are_classes(labels):
        found = labels.dtype if isinstance(labels, Tensor) else "none" if labels is None else type(labels).__name__
        raise ValueError(
            f"the batch needs 'labels' that are a tensor of integers, but has {found}; "
            "regression, multi-label and span tasks need the model's own loss"
        )


def run_step(
    model: nn.Module,
    batch: Mapping[str, Any],
    loss: CrossEntropyLoss,
    denominators: Tensor | None,
    teacher: Teacher | None,
    *,
    by_position: bool = False,
    keep_logits: bool = False,
) -> Step:
    check_labels(batch)
    distil = None if teacher is None else teacher.loss_for(batch)

    def run() -> tuple[Any, list[Term]]:
        scorer = Scorer(loss, position_weights(batch), denominators, by_position, distil)
        return model(**tracked_inputs(batch, scorer)), scorer.terms

    output, terms = run() if keep_logits else run_deferred(model, run)
    if not terms:
        raise ValueError(
            "the model does not pass its labels to torch's cross entropy, so there is no loss to replace; "
            "CTC, regression, multi-label and Liger-patched models need their own loss"
        )
    total, share = _loss_of(output), terms[0].share
    return Step(total if share is None else total * share.to(total.device), output, terms[0])


def _loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output if isinstance(output, Tensor) else output[0]
    if loss is None or loss.numel() != 1:
        raise ValueError("the model returned no loss: the batch needs 'labels'")
    return loss
