"""The loss of one batch."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from xentw import CrossEntropyLoss
from xentw.checks import check_number
from xentw.transformers.batches import (
    TEACHER_CLASSES,
    Batch,
    columns_of,
    labels_of,
    position_weights,
    saved_teacher,
    tracked_inputs,
)
from xentw.transformers.faults import Faults
from xentw.transformers.head import run_deferred, run_with_logits
from xentw.transformers.labels import IGNORED, are_classes
from xentw.transformers.models import ModelOutput, loss_of, without_arguments_of
from xentw.transformers.scoring import Lesson, Objective, Scorer, Term, Wanted
from xentw.transformers.teachers.live import Teacher
from xentw.transformers.teachers.matching import Match, match_teacher
from xentw.transformers.teachers.saved import SavedLesson
from xentw.transformers.weighting import Divisor, Normalizer, fixed_divisor

NO_CROSS_ENTROPY = (
    "the model does not pass its labels to torch's cross entropy, so there is no loss to replace; "
    "CTC, regression, multi-label and Liger-patched models need their own loss"
)
# By teacher, and then by student: comparing tokenizers takes too long to do for each batch.
_matches: WeakKeyDictionary[nn.Module, WeakKeyDictionary[nn.Module, Match]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Step:
    loss: Tensor  # the model's, times the batch's share of the divisor
    output: ModelOutput
    term: Term | None  # the first cross entropy. DeBERTa computes none for a batch without labels.


def model_loss(
    model: nn.Module,
    batch: Batch,
    loss: CrossEntropyLoss | None = None,
    *,
    denominator: float | Tensor | None = None,
    normalize_by: Normalizer = "weights",
    teacher: nn.Module | None = None,
    teacher_tokenizer: PreTrainedTokenizerBase | None = None,
    distillation_alpha: float = 0.5,
    distillation_divergence: str = "forward_kl",
    distillation_temperature: float = 1.0,
    distillation_jsd_beta: float = 0.5,
) -> Tensor:
    """`model(**batch).loss`, with `loss` in the place of the model's cross entropy, fused with its head if it can be.

    To accumulate, pass the weight of all the update's labels as `denominator`, without each row's first label if the
    model is causal. On several ranks, sum it over the ranks, and multiply the loss by their number.

    While the head is fused, the model holds a stand-in for its logits, and is run again with real ones if it fails on
    that. Only a model that tests `isinstance(logits, Tensor)`, and then carries on differently, would be misled.

    Args:
        model: a transformers model, which may be wrapped by peft, DDP, FSDP or `torch.compile`.
        batch: the model's arguments, with integer `labels`. `position_weight` may hold a weight for each example, or
            for each label. `teacher_classes` and `teacher_log_probs`, each in the labels' shape with one more axis of
            K, are a saved teacher.
        loss: by default one with no options, which gives the model's own loss and gradient.
        denominator: replaces the mean's divisor, so that the losses of accumulated batches add up to their mean. An
            auxiliary loss is scaled by this batch's share of it. The batch's `num_items_in_batch` is then not used.
        normalize_by: the mean's divisor is the sum of the labels' "weights", or the number of "tokens".
        teacher: a model with the same inputs and classes, which makes the loss `xentw.distillation_loss`.
        teacher_tokenizer: for the check that the teacher fits. By default, the one saved beside the teacher.
        distillation_alpha: the divergence's share of the loss.
        distillation_divergence: one of those of `xentw.distillation_loss`.
        distillation_temperature: divides both models' logits in the divergence.
        distillation_jsd_beta: the teacher's share of the mixture in "jsd".

    Returns:
        A scalar.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4)).eval()
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> batch = {"input_ids": tokens, "labels": tokens}
    >>> torch.allclose(model_loss(model, batch), model(**batch).loss)
    True
    >>> model_loss(model, batch, CrossEntropyLoss(label_smoothing=0.1)).backward()
    """
    has_options = loss is not None or denominator is not None or teacher is not None or bool(columns_of(batch))
    if not has_options and not are_classes(batch.get("labels")):  # regression, spans and the like
        return loss_of(model(**batch))
    objective = Objective(
        loss=CrossEntropyLoss() if loss is None else loss,
        normalize_by=normalize_by,
        alpha=distillation_alpha,
        divergence=distillation_divergence,
        temperature=distillation_temperature,
        jsd_beta=distillation_jsd_beta,
    )
    if denominator is not None and not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
    faults = Faults()
    step = run_step(
        model,
        batch,
        objective,
        divisor=None if denominator is None else fixed_divisor(denominator),
        teacher=None if teacher is None else _matched(model, teacher, teacher_tokenizer),
        wanted=Wanted(),
        faults=faults,
    )
    faults.raise_if_any()
    return step.loss


def check_teacher_type(teacher: object) -> None:
    if not isinstance(teacher, nn.Module):
        raise TypeError(f"teacher must be a model, not {type(teacher).__name__}")


def run_step(
    model: nn.Module,
    batch: Batch,
    objective: Objective,
    *,
    divisor: Divisor | None,
    teacher: Teacher | None,
    wanted: Wanted,
    faults: Faults,
    keep_logits: bool = False,
) -> Step:
    """Call the model once. Without `divisor` the loss is the batch's own mean. The caller reads `faults`."""
    labels = labels_of(batch)
    lesson = _lesson(model, batch, objective, teacher)
    if teacher is not None:
        batch = without_arguments_of(teacher.model, batch, model)
    if divisor is not None:  # The model would divide by this as well.
        batch = {name: value for name, value in batch.items() if name != "num_items_in_batch"}

    def run() -> tuple[ModelOutput, list[Term]]:
        scorer = Scorer(
            objective=objective,
            position_weight=position_weights(batch),
            divisor=divisor,
            lesson=lesson,
            wanted=wanted,
            faults=faults,
        )
        return model(**tracked_inputs(batch, scorer)), scorer.terms

    if keep_logits:
        output, terms = run_with_logits(run, "compute_loss was asked for them, by return_outputs=True")
    else:
        output, terms = run_deferred(model, run)
    if not terms and (labels != IGNORED).any():
        raise ValueError(NO_CROSS_ENTROPY)
    term = next(iter(terms), None)
    loss = loss_of(output)
    if term is not None and term.share is not None:
        loss = loss * term.share.to(loss.device)
    return Step(loss=loss, output=output, term=term)


def _matched(student: nn.Module, teacher: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> Teacher:
    check_teacher_type(teacher)
    known = _matches.setdefault(teacher, WeakKeyDictionary())
    if student not in known:
        known[student] = match_teacher(student, teacher, teacher_tokenizer=tokenizer)
    return Teacher(model=teacher, match=known[student])


def _lesson(student: nn.Module, batch: Batch, objective: Objective, teacher: Teacher | None) -> Lesson | None:
    saved = saved_teacher(batch)
    if teacher is None:
        return None if saved is None else SavedLesson(saved)
    if saved is not None:
        raise ValueError(f"teacher= cannot go with a saved teacher: leave it out, or remove {TEACHER_CLASSES}")
    if objective.loss.gradient_samples is not None and torch.is_grad_enabled():
        raise ValueError(
            "gradient_samples cannot go with a live teacher, whose divergence has a gradient at every class: "
            "save the teacher with model_top_k, or leave gradient_samples out"
        )
    return teacher.lesson(student, batch)
