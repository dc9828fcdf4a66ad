"""The loss of one batch."""

from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from xentw import CrossEntropyLoss, TopK
from xentw.checks import check_number
from xentw.transformers.batches import (
    TEACHER_CLASSES,
    TEACHER_LOG_PROBS,
    Batch,
    Divisor,
    Faults,
    Normalizer,
    batch_divisor,
    columns_of,
    labels_of,
    position_weights,
    saved_teacher,
    tracked_inputs,
    without_columns,
)
from xentw.transformers.head import logger, run_fused, run_with_logits, try_fusing
from xentw.transformers.labels import IGNORED, LossCall, are_classes
from xentw.transformers.models import ModelOutput, inferring, loss_of, unwrapped, void_labels, without_arguments_of
from xentw.transformers.scoring import LossSettings, ScoredLabels, Scorer
from xentw.transformers.teachers.live import Lesson, TeacherModel
from xentw.transformers.teachers.matching import SavedTeacherCheck, match_teacher

# Comparing tokenizers takes too long to do for each batch. The class orders are by teacher, and then by student.
_class_orders: WeakKeyDictionary[nn.Module, WeakKeyDictionary[nn.Module, list[int] | None]] = WeakKeyDictionary()
_saved_checks: WeakKeyDictionary[nn.Module, SavedTeacherCheck] = WeakKeyDictionary()


@dataclass(kw_only=True)
class BatchResult:
    """One call of a model with our loss."""

    loss: Tensor  # the model's, times `share`
    output: ModelOutput
    scored: ScoredLabels | None  # DeBERTa computes no cross entropy for a batch without labels.
    share: Tensor | None  # the batch's part of the divisor of all batches, if that was given


def model_loss(
    model: nn.Module,
    batch: Batch,
    loss: CrossEntropyLoss | None = None,
    *,
    denominator: float | Tensor | None = None,
    normalize_by: Normalizer = "weights",
    teacher: nn.Module | None = None,
    teacher_tokenizer: PreTrainedTokenizerBase | None = None,
    distillation_alpha: float | None = None,
    distillation_divergence: str | None = None,
    distillation_temperature: float | None = None,
    distillation_jsd_beta: float | None = None,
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
            K, are a saved teacher. `teacher_temperature` is the temperature that it was saved at, by default 1.
        loss: by default one with no options, which gives the model's own loss and gradient.
        denominator: replaces the mean's divisor, so that the losses of accumulated batches add up to their mean. An
            auxiliary loss is scaled by this batch's share of it. The batch's `num_items_in_batch` is then not used.
        normalize_by: the mean's divisor is the sum of the labels' "weights", or the number of "tokens".
        teacher: a model with the same inputs and classes, which makes the loss `xentw.distillation_loss`.
        teacher_tokenizer: for the check that the teacher fits. By default, the one saved beside the teacher.
        distillation_alpha: the divergence's share of the loss, by default 0.5.
            It and the three options after it are an error where a batch is trained on without a teacher.
        distillation_divergence: one of those of `xentw.distillation_loss`, by default "forward_kl".
        distillation_temperature: divides both models' logits in the divergence. By default 1.
        distillation_jsd_beta: the teacher's share of the mixture in "jsd", by default 0.5.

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
    settings = LossSettings(
        loss,
        normalize_by,
        alpha=distillation_alpha,
        divergence=distillation_divergence,
        temperature=distillation_temperature,
        jsd_beta=distillation_jsd_beta,
    )
    has_options = any(option is not None for option in (loss, denominator, teacher)) or settings.options_for_a_teacher
    if not has_options and not columns_of(batch) and not are_classes(batch.get("labels")):  # regression and the like
        return loss_of(model(**batch))
    if denominator is not None and not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
    settings.loss.to(labels_of(batch).device)
    if model not in _saved_checks:
        _saved_checks[model] = SavedTeacherCheck(model, None)
    _saved_checks[model](batch, settings.comparison.temperature)

    faults = Faults()
    result = run_batch(
        model,
        batch,
        settings,
        divisor=None if denominator is None else Divisor.fixed(denominator),
        teacher=None if teacher is None else _matched(model, teacher, teacher_tokenizer),
        faults=faults,
    )
    faults.raise_if_any()
    return result.loss


def _matched(student: nn.Module, teacher: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> TeacherModel:
    if not isinstance(teacher, nn.Module):
        raise TypeError(f"teacher must be a model, not {type(teacher).__name__}")
    known = _class_orders.setdefault(teacher, WeakKeyDictionary())
    if student not in known:
        known[student] = match_teacher(student, teacher, None, tokenizer)
    return TeacherModel(model=teacher, class_order=known[student])


def run_batch(
    model: nn.Module,
    batch: Batch,
    settings: LossSettings,
    *,
    divisor: Divisor | None,
    teacher: TeacherModel | None,
    faults: Faults,
    wanted: Collection[str] = (),
    keep_logits: bool = False,
) -> BatchResult:
    """Call the model once. Without `divisor` the loss is the batch's own mean. The caller reads `faults`."""
    labels = labels_of(batch)
    taught = _teaching(model, batch, settings, teacher)
    if teacher is not None:
        batch = without_arguments_of(teacher.model, batch, model)
    if divisor is not None:  # The model would divide by this as well.
        batch = {name: value for name, value in batch.items() if name != "num_items_in_batch"}

    def run() -> tuple[ModelOutput, Scorer]:
        scorer = Scorer(
            settings=settings,
            position_weight=position_weights(batch),
            divisor=divisor,
            teacher=taught,
            wanted=wanted,
            faults=faults,
            is_training=model.training or torch.is_grad_enabled(),
        )
        return model(**tracked_inputs(batch, scorer)), scorer

    if keep_logits:
        (output, scorer), _reason = run_with_logits(run, "compute_loss was asked for them, by return_outputs=True")
    else:
        output, scorer = run_fused(model, run)
    if scorer.plan is not None:
        logger.info("%s: the loss runs %s", type(unwrapped(model)).__name__, scorer.plan)
    scored = scorer.scored()
    if scored is None and (labels != IGNORED).any():
        raise ValueError(
            "the model does not pass its labels to torch's cross entropy, so there is no loss to replace; "
            "CTC, regression, multi-label and Liger-patched models need their own loss"
        )
    if scored is not None and isinstance(taught, Lesson):
        faults.note(
            taught.sees_its_labels.to(scored.holds_first.device) & ~scored.holds_first,
            "the student predicts the next token, but the teacher scores each label at its own position: "
            "they must be models for the same task",
        )
    loss = loss_of(output)
    share = None if scored is None else scorer.share_of(scored)
    if share is not None:
        loss = loss * share.to(loss.device)
    return BatchResult(loss=loss, output=output, scored=scored, share=share)


def _teaching(
    student: nn.Module, batch: Batch, settings: LossSettings, teacher: TeacherModel | None
) -> Lesson | TopK | None:
    """What the live or the saved teacher says about the batch."""
    saved = saved_teacher(batch)
    if teacher is None and saved is None:
        if settings.options_for_a_teacher and torch.is_grad_enabled():  # Held-out data need not be taught.
            raise ValueError(
                f"{settings.options_for_a_teacher[0]} needs teacher=, or the columns {TEACHER_CLASSES} and "
                f"{TEACHER_LOG_PROBS}, but the batch has only {', '.join(batch)}"
            )
        return None
    if settings.is_dynamic:
        raise ValueError("loss_type='dft' cannot go with a teacher: set loss_type='nll', or leave the teacher out")
    if teacher is None:
        return saved
    if saved is not None:
        raise ValueError("teacher= cannot go with a saved teacher: leave it out, or remove the teacher_* columns")
    if settings.loss.gradient_samples is not None and torch.is_grad_enabled():
        raise ValueError(
            "gradient_samples cannot go with a live teacher, whose divergence has a gradient at every class: "
            "save the teacher with teach, or leave gradient_samples out"
        )
    return teacher.lesson(student, batch)


def has_plain_loss(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's loss is a plain cross entropy of the labels that we count. It runs the model once to see."""
    labels, mask = labels_of(batch), batch.get("attention_mask")
    # Every position gets a label, so that the answer does not depend on which ones this batch ignores.
    is_blank = labels == IGNORED
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        is_blank = is_blank & (mask != 0)
    trial = without_columns(batch) | {"labels": labels.masked_fill(is_blank, 0)}
    calls: list[LossCall] = []

    def note(call: LossCall) -> Tensor:
        calls.append(call)
        return call.blank_result()

    def run() -> Tensor:
        calls.clear()
        return loss_of(model(**tracked_inputs(trial, note)))

    try:
        with inferring(model):
            try_fusing(unwrapped(model), run)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception:  # If the model fails under transformers' own trainer too, that raises the error.
        return False
    skipped = void_labels(model)
    if not calls or any(
        call.has_weights_or_smoothing or call.ignore_index not in (IGNORED, *skipped) for call in calls
    ):
        return False
    scored = torch.cat([call.origin()[call.target() != IGNORED] for call in calls]).unique()
    holds_first = torch.stack([call.labels.holds_first() for call in calls]).any()
    return len(scored) == batch_divisor(CrossEntropyLoss(), "tokens", trial, skipped).chosen(holds_first).item()
