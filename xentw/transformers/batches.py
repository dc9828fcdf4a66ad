"""A batch: the model's arguments, xentw's columns beside them, and what its labels add to the divisor of a mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import CrossEntropyLoss, TopK
from xentw.transformers.labels import IGNORED, NOWHERE, Answer, are_classes, track

Batch = Mapping[str, Any]  # whatever the model takes
Normalizer = Literal["weights", "tokens"]

POSITION_WEIGHT = "position_weight"
TEACHER_CLASSES = "teacher_classes"
TEACHER_LOG_PROBS = "teacher_log_probs"
TEACHER_LOG_REST = "teacher_log_rest"
# What a saved teacher was made with. Each has an entry for each label, so that it can be packed as the labels are.
TEACHER_TEMPERATURE = "teacher_temperature"
TEACHER_VOCABULARY = "teacher_vocabulary"
TEACHER_LABEL_NAMES = "teacher_label_names"
MADE_WITH = (TEACHER_TEMPERATURE, TEACHER_VOCABULARY, TEACHER_LABEL_NAMES)
COLUMNS = (POSITION_WEIGHT, TEACHER_CLASSES, TEACHER_LOG_PROBS, TEACHER_LOG_REST, *MADE_WITH)
TEACHER_INPUT_IDS = "teacher_input_ids"  # in a data set that `teach` has tokenised
IS_CHECKED = "teacher_is_checked"  # in a batch whose collator has checked what its examples were made with


class Faults:
    """Checks of a batch whose outcome is read later, since reading it makes the host wait for the device."""

    def __init__(self) -> None:
        self._found: dict[str, Tensor] = {}

    def note(self, is_found: Tensor, message: str) -> None:
        """`is_found` is one boolean."""
        earlier = self._found.get(message)
        self._found[message] = is_found if earlier is None else earlier | is_found

    def raise_if_any(self) -> None:
        found, self._found = self._found, {}
        for message, is_found in found.items():
            if is_found:
                raise ValueError(message)


def columns_of(batch: Batch) -> list[str]:
    return [name for name in COLUMNS if batch.get(name) is not None]


def is_taught(batch: Batch) -> bool:
    """Whether the batch or example has any of a saved teacher's columns."""
    return any(name != POSITION_WEIGHT for name in columns_of(batch))


def without_columns(batch: Batch) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in (*COLUMNS, TEACHER_INPUT_IDS, IS_CHECKED)}


def labels_of(batch: Batch) -> Tensor:
    labels = batch.get("labels")
    if are_classes(labels):
        return labels
    found = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
    raise ValueError(
        f"the batch needs 'labels' that are a tensor of integers, but has {found}; "
        "regression, multi-label and span tasks need the model's own loss"
    )


def position_weights(batch: Batch) -> Tensor | None:
    """The batch's weights, in the shape of its labels."""
    if batch.get(POSITION_WEIGHT) is None:
        return None
    labels = labels_of(batch)
    weight = torch.as_tensor(batch[POSITION_WEIGHT], device=labels.device)
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if weight.shape == labels.shape:
        return weight
    if weight.shape not in ((len(labels),), (len(labels), 1)):
        raise ValueError(
            f"{POSITION_WEIGHT} must have one number an example or one a label, but it has shape "
            f"{tuple(weight.shape)} and the labels {tuple(labels.shape)}"
        )
    by_example = weight.reshape(len(labels), 1)
    return by_example.expand(-1, labels.shape[1:].numel()).reshape(labels.shape)


def saved_teacher(batch: Batch) -> TopK | None:
    """The batch's saved teacher, with a row for each of its flattened labels."""
    if not is_taught(batch):
        return None
    present = columns_of(batch)
    if TEACHER_CLASSES not in present or TEACHER_LOG_PROBS not in present:
        raise ValueError(f"a saved teacher needs both {TEACHER_CLASSES} and {TEACHER_LOG_PROBS}, not only {present}")
    labels = labels_of(batch)
    classes = torch.as_tensor(batch[TEACHER_CLASSES], device=labels.device)
    log_probs = torch.as_tensor(batch[TEACHER_LOG_PROBS], device=labels.device)
    if classes.shape != log_probs.shape or classes.shape[:-1] != labels.shape:
        raise ValueError(
            f"{TEACHER_CLASSES} and {TEACHER_LOG_PROBS} must have the labels' shape {tuple(labels.shape)} and one "
            f"more axis, but they have shapes {tuple(classes.shape)} and {tuple(log_probs.shape)}"
        )
    log_rest = None
    if TEACHER_LOG_REST in present:
        log_rest = torch.as_tensor(batch[TEACHER_LOG_REST], device=labels.device).reshape(labels.numel())
    return TopK(classes.flatten(0, -2), log_probs.flatten(0, -2), log_rest)


def tracked_inputs(batch: Batch, answer: Answer) -> dict[str, Any]:
    """The model's arguments, with labels that hand its call of cross entropy to `answer`."""
    inputs = without_columns(batch)
    labels = labels_of(batch)
    inputs["labels"] = track(labels, _origin(labels), answer)
    if batch.get("shift_labels") is not None:  # A causal model scores these as they are.
        inputs["shift_labels"] = track(batch["shift_labels"], _shifted_origin(batch), answer)
    return inputs


def _origin(labels: Tensor) -> Tensor:
    return torch.arange(labels.numel(), device=labels.device).view(labels.shape)


def _shifted_origin(batch: Batch) -> Tensor:
    """Where each of the batch's `shift_labels` stands in its flattened labels."""
    shifted = batch["shift_labels"]
    origin = F.pad(_origin(labels_of(batch))[..., 1:], (0, 1), value=NOWHERE)
    if origin.shape != shifted.shape and batch.get("logits_to_keep") is not None:
        origin = _kept_positions(origin, batch["logits_to_keep"])
    if origin.numel() != shifted.numel():
        return torch.full_like(shifted, NOWHERE, dtype=torch.int64)
    return origin.reshape(shifted.shape)


def _kept_positions(rows: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    if isinstance(logits_to_keep, int):
        return rows[:, -logits_to_keep:]
    if logits_to_keep.dim() == 1:
        return rows[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return rows[logits_to_keep]
    return rows.take_along_dim(logits_to_keep, dim=1)


@dataclass(frozen=True, kw_only=True)
class Divisor:
    """The divisor of a mean over batches that have not been run. Only the model's forward shows which one applies."""

    with_first: Tensor  # if the model scores each row's first label
    without_first: Tensor  # if it does not, as a causal model

    @classmethod
    def fixed(cls, number: float | Tensor) -> "Divisor":
        value = torch.as_tensor(number)
        if value.numel() != 1:
            raise ValueError(f"denominator must be one number, not shape {tuple(value.shape)}")
        return cls(with_first=value.reshape(()), without_first=value.reshape(()))

    def chosen(self, holds_first: Tensor) -> Tensor:
        device = holds_first.device
        return torch.where(holds_first, self.with_first.to(device), self.without_first.to(device))


def ignore_index_of(loss: CrossEntropyLoss) -> int:
    return IGNORED if loss.ignore_index is None else loss.ignore_index


def label_weights(
    loss: CrossEntropyLoss,
    normalize_by: Normalizer,
    labels: Tensor,
    position_weight: Tensor | None,
    void_labels: Sequence[int] = (),
) -> Tensor:
    """Each label's part of the divisor. A label out of range is left for the loss to report."""
    weights = torch.ones_like(labels, dtype=torch.float32)
    if normalize_by == "weights" and position_weight is not None:
        weights = position_weight
    if normalize_by == "weights" and loss.weight is not None:
        weights = weights * loss.weight.to(labels.device)[labels.long().clamp(0, len(loss.weight) - 1)]
    for skipped in {IGNORED, ignore_index_of(loss), *void_labels}:
        weights = weights.masked_fill(labels.long() == skipped, 0)
    return weights


def batch_divisor(
    loss: CrossEntropyLoss, normalize_by: Normalizer, batch: Batch, void_labels: Sequence[int]
) -> Divisor:
    position_weight = position_weights(batch)
    weights = label_weights(loss, normalize_by, labels_of(batch), position_weight, void_labels)
    later = weights[..., 1:]
    if batch.get("shift_labels") is not None:
        shifted_weight = None if position_weight is None else position_weight.flatten()[_shifted_origin(batch)]
        later = label_weights(loss, normalize_by, batch["shift_labels"], shifted_weight, void_labels)
    return Divisor(with_first=weights.sum(), without_first=later.sum())
