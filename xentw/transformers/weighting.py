"""What each label adds to the divisor of a mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from xentw import CrossEntropyLoss
from xentw.transformers.batches import Batch, labels_of, position_weights, shifted_origin
from xentw.transformers.labels import IGNORED

Normalizer = Literal["weights", "tokens"]
NORMALIZERS: tuple[str, ...] = get_args(Normalizer)


@dataclass(frozen=True, kw_only=True)
class Divisor:
    """The divisor of a mean over batches that have not been run. Only the model's forward shows which one applies."""

    with_first: Tensor  # if the model scores each row's first label
    without_first: Tensor  # if it does not, as a causal model

    def chosen(self, holds_first: Tensor) -> Tensor:
        device = holds_first.device
        return torch.where(holds_first, self.with_first.to(device), self.without_first.to(device))


def fixed_divisor(number: float | Tensor) -> Divisor:
    value = torch.as_tensor(number)
    if value.numel() != 1:
        raise ValueError(f"denominator must be one number, not shape {tuple(value.shape)}")
    return Divisor(with_first=value.reshape(()), without_first=value.reshape(()))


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
        shifted_weight = None if position_weight is None else position_weight.flatten()[shifted_origin(batch)]
        later = label_weights(loss, normalize_by, batch["shift_labels"], shifted_weight, void_labels)
    return Divisor(with_first=weights.sum(), without_first=later.sum())
