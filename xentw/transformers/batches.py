"""A batch: the model's arguments, and xentw's columns beside them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import TopK
from xentw.transformers.labels import NOWHERE, Answer, are_classes, track

Batch = Mapping[str, Any]  # whatever the model takes
POSITION_WEIGHT = "position_weight"
TEACHER_CLASSES = "teacher_classes"
TEACHER_LOG_PROBS = "teacher_log_probs"
COLUMNS = (POSITION_WEIGHT, TEACHER_CLASSES, TEACHER_LOG_PROBS)


def columns_of(batch: Batch) -> list[str]:
    return [name for name in COLUMNS if batch.get(name) is not None]


def without_columns(batch: Batch) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in COLUMNS}


def labels_of(batch: Batch) -> Tensor:
    labels = batch.get("labels")
    if are_classes(labels):
        return labels
    if labels is None:
        found = "none"
    elif isinstance(labels, Tensor):
        found = str(labels.dtype)
    else:
        found = type(labels).__name__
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
    present = [name for name in (TEACHER_CLASSES, TEACHER_LOG_PROBS) if batch.get(name) is not None]
    if not present:
        return None
    if len(present) == 1:
        raise ValueError(f"a saved teacher needs both {TEACHER_CLASSES} and {TEACHER_LOG_PROBS}, not only {present}")
    labels = labels_of(batch)
    classes = torch.as_tensor(batch[TEACHER_CLASSES], device=labels.device)
    log_probs = torch.as_tensor(batch[TEACHER_LOG_PROBS], device=labels.device)
    if classes.shape != log_probs.shape or classes.shape[:-1] != labels.shape:
        raise ValueError(
            f"{TEACHER_CLASSES} and {TEACHER_LOG_PROBS} must have the labels' shape {tuple(labels.shape)} and one "
            f"more axis, but they have shapes {tuple(classes.shape)} and {tuple(log_probs.shape)}"
        )
    return TopK(classes.flatten(0, -2), log_probs.flatten(0, -2))


def tracked_inputs(batch: Batch, answer: Answer) -> dict[str, Any]:
    """The model's arguments, with labels that hand its call of cross entropy to `answer`."""
    inputs = without_columns(batch)
    labels = labels_of(batch)
    inputs["labels"] = track(labels, _origin(labels), answer)
    if batch.get("shift_labels") is not None:  # A causal model scores these as they are.
        inputs["shift_labels"] = track(batch["shift_labels"], shifted_origin(batch), answer)
    return inputs


def shifted_origin(batch: Batch) -> Tensor:
    """Where each of the batch's `shift_labels` stands in its flattened labels."""
    shifted = batch["shift_labels"]
    origin = F.pad(_origin(labels_of(batch))[..., 1:], (0, 1), value=NOWHERE)
    if origin.shape != shifted.shape and batch.get("logits_to_keep") is not None:
        origin = _kept_positions(origin, batch["logits_to_keep"])
    if origin.numel() != shifted.numel():
        return torch.full_like(shifted, NOWHERE, dtype=torch.int64)
    return origin.reshape(shifted.shape)


def _origin(labels: Tensor) -> Tensor:
    return torch.arange(labels.numel(), device=labels.device).view(labels.shape)


def _kept_positions(rows: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    if isinstance(logits_to_keep, int):
        return rows[:, -logits_to_keep:]
    if logits_to_keep.dim() == 1:
        return rows[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return rows[logits_to_keep]
    return rows.take_along_dim(logits_to_keep, dim=1)
