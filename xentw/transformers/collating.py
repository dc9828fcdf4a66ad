"""Padding and packing xentw's columns as the user's data collator does the labels."""

import inspect
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xentw import TopK
from xentw._compat.transformers_trainer import Collator
from xentw.transformers.batches import (
    COLUMNS,
    POSITION_WEIGHT,
    TEACHER_CLASSES,
    TEACHER_LOG_PROBS,
    without_columns,
)

Example = Mapping[str, Any]  # a row of the user's data set
LABEL_COUNTS = "labels_in_each_example"  # of a batch whose examples are joined into one row
_MOST_PROBABILITY = 1.05  # of a label's saved classes together: 1, and what rounding to bfloat16 can add


@dataclass(frozen=True, kw_only=True)
class ColumnCollator:
    collate: Collator
    counts_labels: bool = False  # whether to add LABEL_COUNTS where the examples are joined

    def __call__(self, examples: list[Any]) -> Any:
        present = {name for row in examples if isinstance(row, Mapping) for name in COLUMNS if name in row}
        if not present and not self.counts_labels:
            return self.collate(examples)
        batch = self._collated(examples) if present else self.collate(examples)
        if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), Tensor):
            return batch
        shape = batch["labels"].shape
        added = {}
        if POSITION_WEIGHT in present and POSITION_WEIGHT not in batch:
            added[POSITION_WEIGHT] = self._weights(examples, shape)
        if present - {POSITION_WEIGHT} and TEACHER_CLASSES not in batch:
            top = self._teacher(examples, shape)
            added[TEACHER_CLASSES] = top.classes
            added[TEACHER_LOG_PROBS] = top.log_probs
        if self.counts_labels and _are_joined(examples, shape):
            added[LABEL_COUNTS] = torch.tensor([_label_shape(example).numel() for example in examples])
        return {**batch, **added}

    def _collated(self, examples: list[Example]) -> Any:
        """The user's own collator is shown the columns. Those of transformers and TRL cannot pad them."""
        stripped = [without_columns(example) for example in examples]
        if _runs_library_code(self.collate):
            return self.collate(stripped)
        try:
            return self.collate([dict(example) for example in examples])
        except ValueError:  # A subclass has handed them on to its base class.
            if not any(_is_from_library(cls) for cls in type(self.collate).__mro__):
                raise
            return self.collate(stripped)

    def _weights(self, examples: list[Example], shape: torch.Size) -> Tensor:
        weights = [checked_weight(example) for example in examples]
        if len(weights) == shape[0] and all(weight.dim() == 0 for weight in weights):
            return torch.stack(weights)
        rows = [label_weights_of(example) for example in examples]
        return self._laid_out(POSITION_WEIGHT, rows, shape, blank=0)

    def _teacher(self, examples: list[Example], shape: torch.Size) -> TopK:
        tops = [_checked_teacher(example) for example in examples]
        k = max(top.classes.shape[-1] for top in tops)
        classes = [_widened(top.classes, k, blank=0) for top in tops]
        log_probs = [_widened(top.log_probs, k, blank=-torch.inf) for top in tops]
        return TopK(
            self._laid_out(TEACHER_CLASSES, classes, shape, blank=0),
            self._laid_out(TEACHER_LOG_PROBS, log_probs, shape, blank=-torch.inf),
        )

    def _laid_out(self, name: str, rows: list[Tensor], shape: torch.Size, *, blank: float) -> Tensor:
        """`rows` has a tensor for each example, with its labels on the first axis. `shape` is the batch's labels'."""
        joined = torch.cat(rows)
        other_axes = joined.shape[1:]
        if len(joined) == shape.numel():  # of one length, or joined into one row
            return joined.view(*shape, *other_axes)
        if _are_joined(rows, shape):
            rows = [joined]
        side = _padding_side(self.collate)
        if side is None or len(shape) != 2 or len(rows) != shape[0] or any(len(row) > shape[1] for row in rows):
            raise ValueError(f"cannot tell how the data collator lays out the labels: let it return {name} too")
        padded = joined.new_full((*shape, *other_axes), blank)
        for place, row in zip(padded, rows, strict=True):
            start = len(place) - len(row) if side == "left" else 0
            place[start : start + len(row)] = row
        return padded


def checked_weight(example: Example) -> Tensor:
    value = example.get(POSITION_WEIGHT)
    weight = None if value is None or isinstance(value, str) else torch.as_tensor(value, dtype=torch.float32)
    if weight is None or not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(
            f"every example's {POSITION_WEIGHT} must be numbers that are finite and at least 0, not {value!r}"
        )
    return weight


def label_weights_of(example: Example) -> Tensor:
    """A weight for each of the example's flattened labels."""
    weight, shape = checked_weight(example), _label_shape(example)
    if weight.dim() and weight.shape not in (shape, (shape.numel(),)):
        raise ValueError(
            f"an example has {shape.numel()} labels, but a {POSITION_WEIGHT} of shape {tuple(weight.shape)}"
        )
    return weight.flatten().expand(shape.numel())


def _checked_teacher(example: Example) -> TopK:
    """The example's saved teacher, with a row for each of its flattened labels."""
    if example.get(TEACHER_CLASSES) is None or example.get(TEACHER_LOG_PROBS) is None:
        raise ValueError(f"a saved teacher needs both {TEACHER_CLASSES} and {TEACHER_LOG_PROBS} in every example")
    if _list_lengths(example[TEACHER_CLASSES]) != _list_lengths(example[TEACHER_LOG_PROBS]):
        raise ValueError(f"{TEACHER_CLASSES} and {TEACHER_LOG_PROBS} must have lists of the same lengths")
    classes = _table(example[TEACHER_CLASSES], blank=0)
    log_probs = _table(example[TEACHER_LOG_PROBS], blank=-torch.inf).float()
    shape = _label_shape(example)
    if classes.shape != log_probs.shape or classes.shape[:-1].numel() != shape.numel():
        raise ValueError(
            f"an example has {shape.numel()} labels, so {TEACHER_CLASSES} and {TEACHER_LOG_PROBS} need as many lists, "
            f"but they have shapes {tuple(classes.shape)} and {tuple(log_probs.shape)}"
        )
    if classes.is_floating_point():
        raise ValueError(f"{TEACHER_CLASSES} must be integers, not {classes.dtype}")
    total = log_probs.exp().sum(-1)
    if not (total <= _MOST_PROBABILITY).all():
        raise ValueError(
            f"a label's {TEACHER_LOG_PROBS} add up to a probability of {total.max():g}: "
            "they must be natural logarithms of probabilities, not logits or probabilities"
        )
    return TopK(classes.long().reshape(shape.numel(), -1), log_probs.reshape(shape.numel(), -1))


def _list_lengths(value: Any) -> list[int] | None:
    """The length of each label's list, which may be None. An array, or a classifier's one list, has no such lists."""
    if isinstance(value, Sequence) and all(row is None or isinstance(row, Sized) for row in value):
        return [0 if row is None else len(row) for row in value]
    return None


def _table(value: Any, *, blank: float) -> Tensor:
    """The short lists are filled up with `blank`."""
    lengths = _list_lengths(value)
    if not lengths:
        return torch.as_tensor(value)
    rows = [[] if row is None else list(row) for row in value]
    width = max(1, *lengths)
    for row in rows:
        row.extend(blank for _ in range(width - len(row)))
    return torch.tensor(rows)


def _widened(table: Tensor, width: int, *, blank: float) -> Tensor:
    return torch.cat([table, table.new_full((len(table), width - table.shape[-1]), blank)], dim=1)


def _label_shape(example: Example) -> torch.Size:
    """A language model's collator makes the labels from the input."""
    labels = next((example[key] for key in ("labels", "label", "label_ids", "input_ids") if key in example), ())
    return torch.as_tensor(labels).shape


def _are_joined(examples: Sequence[object], shape: torch.Size) -> bool:
    return len(shape) == 2 and shape[0] == 1 and len(examples) > 1


def _is_from_library(code: object) -> bool:
    return getattr(code, "__module__", "").startswith(("transformers.", "trl."))


def _runs_library_code(collate: Collator) -> bool:
    if inspect.isfunction(collate):
        return _is_from_library(collate)
    methods = [getattr(type(collate), name) for name in ("__call__", "torch_call") if hasattr(type(collate), name)]
    return all(_is_from_library(method) for method in methods)


def _padding_side(collate: Collator) -> str | None:
    if any(cls.__module__.startswith("trl.") for cls in type(collate).__mro__):
        return "right"
    return getattr(getattr(collate, "tokenizer", None), "padding_side", None)
