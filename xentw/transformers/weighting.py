"""What each label weighs, and the data set's `position_weight` column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import CrossEntropyLoss
from xentw.transformers.labels import IGNORED

COLUMN = "position_weight"


def ignore_index_of(loss: CrossEntropyLoss) -> int:
    return IGNORED if loss.ignore_index is None else loss.ignore_index


def label_weights(loss: CrossEntropyLoss, labels: Tensor, position_weight: Tensor | None) -> Tensor:
    """Each label's part of the mean's divisor. A label out of range is left for the loss to report."""
    weights = torch.ones_like(labels, dtype=torch.float32) if position_weight is None else position_weight
    if loss.weight is not None:
        weights = weights * loss.weight.to(labels.device)[labels.long().clamp(0, len(loss.weight) - 1)]
    return weights.masked_fill((labels == IGNORED) | (labels == ignore_index_of(loss)), 0)


def position_weights(batch: Mapping[str, Any]) -> Tensor | None:
    """The batch's weights, in the shape of its labels."""
    if batch.get(COLUMN) is None:
        return None
    labels = batch["labels"]
    weight = torch.as_tensor(batch[COLUMN], device=labels.device)
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if weight.shape == labels.shape:
        return weight
    if weight.shape not in (labels.shape[:1], (len(labels), 1)):
        raise ValueError(
            f"{COLUMN} must have one number an example or one a label, but it has shape {tuple(weight.shape)} "
            f"and the labels {tuple(labels.shape)}"
        )
    return weight.reshape(-1, *[1] * (labels.dim() - 1)).expand(labels.shape)


@dataclass
class WeightCollator:
    """Lays the examples' weights out as `collate` lays out their labels."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, examples: list[Any]) -> Any:
        if not any(isinstance(example, Mapping) and COLUMN in example for example in examples):
            return self.collate(examples)
        weights = [_checked_weight(example) for example in examples]
        lengths = [_label_count(example) for example in examples]
        if getattr(self.collate, "__module__", "").startswith("transformers."):  # which cannot pad the column
            examples = [{key: value for key, value in example.items() if key != COLUMN} for example in examples]
        batch = self.collate(examples)
        if COLUMN not in batch and batch.get("labels") is not None:
            batch[COLUMN] = self._lay_out(weights, lengths, batch["labels"].shape)
        return batch

    def _lay_out(self, weights: list[Tensor], lengths: list[int], shape: torch.Size) -> Tensor:
        if len(weights) == shape[0] and not any(weight.dim() for weight in weights):
            return torch.stack(weights)
        rows = []
        for weight, length in zip(weights, lengths, strict=True):
            if weight.dim() and weight.shape != (length,):
                raise ValueError(f"an example has {length} labels, but a {COLUMN} of shape {tuple(weight.shape)}")
            rows.append(weight.expand(length))
        if shape.numel() == sum(lengths):  # of one length, or packed into one row
            return torch.cat(rows).view(shape)
        side = getattr(getattr(self.collate, "tokenizer", None), "padding_side", None)
        if side is None or len(shape) != 2 or shape[0] != len(rows) or shape[1] < max(lengths):
            raise ValueError(f"cannot tell how the data collator lays out the labels: let it return {COLUMN} too")
        gaps = [shape[1] - length for length in lengths]
        padding = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        return torch.stack([F.pad(row, sides) for row, sides in zip(rows, padding, strict=True)])


def _checked_weight(example: Mapping[str, Any]) -> Tensor:
    value = example.get(COLUMN)
    weight = None if value is None or isinstance(value, str) else torch.as_tensor(value, dtype=torch.float32)
    if weight is None or not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(f"every example's {COLUMN} must be numbers that are finite and at least 0, not {value!r}")
    return weight


def _label_count(example: Mapping[str, Any]) -> int:
    """A language model's collator makes the labels from the input."""
    labels = next((example[key] for key in ("labels", "label", "label_ids", "input_ids") if key in example), ())
    return torch.as_tensor(labels).numel()
