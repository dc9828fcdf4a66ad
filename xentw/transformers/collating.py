"""Padding and packing xentw's columns as the user's data collator does the labels."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import TopK
from xentw._compat.transformers import Collator
from xentw.transformers.batches import (
    COLUMNS,
    IS_CHECKED,
    POSITION_WEIGHT,
    TEACHER_CLASSES,
    TEACHER_LOG_PROBS,
    TEACHER_LOG_REST,
    Batch,
    labels_of,
    without_columns,
)
from xentw.transformers.labels import IGNORED

Example = Mapping[str, Any]  # a row of the user's data set
LABEL_COLUMNS = ("labels", "label", "label_ids")  # transformers' collators take each for the labels
_MOST_PROBABILITY = 1.05  # of a label's saved classes together: 1, and what rounding to bfloat16 can add
_CHECKED_IN_ADVANCE = 100  # examples of a data set. To read all of a saved teacher can take as long as an epoch.


@dataclass(frozen=True, kw_only=True)
class ColumnCollator:
    """The user's collator, with xentw's columns added to its batches."""

    collate: Collator
    check_saved: Callable[[Example], None]  # raises if the example's saved teacher was made for another student
    is_training: bool = False

    def __call__(self, examples: list[Any]) -> Any:
        present = {name for row in examples if isinstance(row, Mapping) for name in COLUMNS if name in row}
        if not present:
            return self.collate(examples)
        batch = self._collated(examples)
        found = batch if isinstance(batch, Mapping) else {}
        lacks_weights = POSITION_WEIGHT in present and POSITION_WEIGHT not in found
        is_taught = bool(present - {POSITION_WEIGHT})
        lacks_teacher = is_taught and TEACHER_CLASSES not in found
        would_lose_columns = self.is_training and (lacks_weights or lacks_teacher)
        if not isinstance(found.get("labels"), Tensor) and not would_lose_columns:
            return batch
        shape = labels_of(found).shape
        added = {}
        if lacks_weights:
            added[POSITION_WEIGHT] = self._weights(examples, shape)
        if lacks_teacher:
            added |= self._teacher(examples, shape)
        if added and not _runs_library_code(self.collate) and not _keeps_order(examples, batch):
            raise ValueError(
                "the data collator's batch does not show the examples in their order, so their columns might go to "
                f"other examples: let it return {' and '.join(added)} too"
            )
        if is_taught:
            for example in examples:
                self.check_saved(example)
            added[IS_CHECKED] = torch.ones(shape[0], dtype=torch.bool)
        return {**batch, **added}

    def check_in_advance(self, dataset: Any) -> None:
        """Check the columns of some examples from all over the data set, to find a bad part before it is reached."""
        for example in _spread_examples(dataset):
            self.check_saved(example)
            if not _runs_library_code(self.collate):  # The user's own may read the columns in any form.
                continue
            if _checked_weight(example).dim():
                label_weights_of(example)
            if TEACHER_CLASSES in example:
                _checked_teacher(example)

    def _collated(self, examples: list[Example]) -> Any:
        """Call the collator. The user's own is shown the columns, which those of transformers and TRL cannot pad."""
        stripped = [without_columns(example) for example in examples]
        if _runs_library_code(self.collate):
            return self.collate(stripped)
        try:
            return self.collate([dict(example) for example in examples])
        except (ValueError, TypeError, RuntimeError):  # A subclass has handed them on to its base class.
            if not any(_is_from_library(cls) for cls in type(self.collate).__mro__):
                raise
            return self.collate(stripped)

    def _weights(self, examples: list[Example], shape: torch.Size) -> Tensor:
        weights = [_checked_weight(example) for example in examples]
        if len(weights) == shape[0] and all(weight.dim() == 0 for weight in weights):
            return torch.stack(weights)
        return self._laid_out(POSITION_WEIGHT, [label_weights_of(example) for example in examples], shape, blank=0)

    def _teacher(self, examples: list[Example], shape: torch.Size) -> dict[str, Tensor]:
        tops = [_checked_teacher(example) for example in examples]
        k = max(top.classes.shape[1] for top in tops)
        classes = [F.pad(top.classes, (0, k - top.classes.shape[1])) for top in tops]
        log_probs = [F.pad(top.log_probs, (0, k - top.classes.shape[1]), value=-math.inf) for top in tops]
        columns = {
            TEACHER_CLASSES: self._laid_out(TEACHER_CLASSES, classes, shape, blank=0),
            TEACHER_LOG_PROBS: self._laid_out(TEACHER_LOG_PROBS, log_probs, shape, blank=-math.inf),
        }
        rests = [top.log_rest for top in tops if top.log_rest is not None]
        if len(rests) == len(tops):
            columns[TEACHER_LOG_REST] = self._laid_out(TEACHER_LOG_REST, rests, shape, blank=0)
        return columns

    def _laid_out(self, name: str, rows: list[Tensor], shape: torch.Size, *, blank: float) -> Tensor:
        """`rows` has a tensor for each example, with its labels on the first axis. `shape` is the batch's labels'."""
        joined = torch.cat(rows)
        other_axes = joined.shape[1:]
        if len(joined) == shape.numel():  # of one length, or joined into one row
            return joined.view(*shape, *other_axes)
        if are_joined(rows, shape):
            rows = [joined]
        side = _padding_side(self.collate)
        if side is None or len(shape) != 2 or len(rows) != shape[0] or any(len(row) > shape[1] for row in rows):
            raise ValueError(f"cannot tell how the data collator lays out the labels: let it return {name} too")
        padded = joined.new_full((*shape, *other_axes), blank)
        for place, row in zip(padded, rows, strict=True):
            start = len(place) - len(row) if side == "left" else 0
            place[start : start + len(row)] = row
        return padded


def _spread_examples(dataset: Any) -> Iterator[Example]:
    """Evenly spaced examples of a list or a plain `datasets.Dataset`. To read other data sets may have side effects."""
    names = getattr(dataset, "column_names", None) or []
    is_plain = hasattr(dataset, "format") and dataset.format["type"] != "custom"
    if set(names) & set(COLUMNS) and is_plain:
        dataset = dataset.with_format(None, [name for name in names if name in (*COLUMNS, *LABEL_COLUMNS, "input_ids")])
    elif not isinstance(dataset, list):
        return
    for index in range(len(dataset) - 1, -1, -max(1, len(dataset) // _CHECKED_IN_ADVANCE)):
        example = dataset[index]
        if isinstance(example, Mapping):
            yield example


def _checked_weight(example: Example) -> Tensor:
    """The example's weight or weights. One that has none, as after joining two data sets, weighs 1."""
    value = example.get(POSITION_WEIGHT)
    entries = [1.0] if value is None else as_list(value)
    if not all(isinstance(entry, (int, float, list)) for entry in entries):
        raise ValueError(f"every example's {POSITION_WEIGHT} must be numbers, not {value!r}")
    weight = torch.as_tensor(1.0 if value is None else value, dtype=torch.float32)
    if not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(f"every example's {POSITION_WEIGHT} must be finite and at least 0, not {value!r}")
    return weight


def label_weights_of(example: Example) -> Tensor:
    """A weight for each of the example's flattened labels."""
    weight, shape = _checked_weight(example), label_shape(example)
    if weight.dim() and weight.shape not in (shape, (shape.numel(),)):
        raise ValueError(
            f"an example has {shape.numel()} labels, but a {POSITION_WEIGHT} of shape {tuple(weight.shape)}"
        )
    return weight.flatten().expand(shape.numel())


def _checked_teacher(example: Example) -> TopK:
    """The example's saved teacher, with a row for each of its flattened labels."""
    if example.get(TEACHER_CLASSES) is None or example.get(TEACHER_LOG_PROBS) is None:
        raise ValueError(f"a saved teacher needs both {TEACHER_CLASSES} and {TEACHER_LOG_PROBS} in every example")
    class_lists, log_prob_lists = _lists(example[TEACHER_CLASSES]), _lists(example[TEACHER_LOG_PROBS])
    if list(map(len, class_lists)) != list(map(len, log_prob_lists)):
        raise ValueError(f"{TEACHER_CLASSES} and {TEACHER_LOG_PROBS} must have lists of the same lengths")
    classes = _table(class_lists, blank=0)
    log_probs = _table([_without_nulls(entries) for entries in log_prob_lists], blank=-math.inf).float()
    count = label_shape(example).numel()
    if classes.shape != log_probs.shape or classes.shape[:-1].numel() != count:
        raise ValueError(
            f"an example has {count} labels, so {TEACHER_CLASSES} and {TEACHER_LOG_PROBS} need as many lists, "
            f"but they have shapes {tuple(classes.shape)} and {tuple(log_probs.shape)}"
        )
    if classes.is_floating_point():
        raise ValueError(f"{TEACHER_CLASSES} must be integers, not {classes.dtype}")
    total = log_probs.exp().sum(-1).flatten()
    if not (total <= _MOST_PROBABILITY).all():
        raise ValueError(
            f"a label's {TEACHER_LOG_PROBS} add up to a probability of {total.max():g}: "
            "they must be natural logarithms of probabilities, not logits or probabilities"
        )
    # The rest only adds precision. It is left out where it does not complete the classes, as when those were cut.
    log_rest = torch.tensor(_without_nulls(as_list(example.get(TEACHER_LOG_REST))))
    completes = len(log_rest) == count and bool(((total + log_rest.exp() - 1).abs() < 1e-5).all())
    return TopK(classes.reshape(count, -1), log_probs.reshape(count, -1), log_rest if completes else None)


def as_list(value: Any) -> list[Any]:
    """A column's entries as Python values. None has no entries, and a number is one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _lists(value: Any) -> list[list[Any]]:
    """A list for each label. A classifier's one list need not be wrapped in another."""
    entries = as_list(value)
    if any(isinstance(entry, (int, float)) for entry in entries):
        return [entries]
    return [as_list(entry) for entry in entries]


def _without_nulls(log_probs: list[Any]) -> list[Any]:
    """Restore -inf, which JSON writes as null."""
    return [-math.inf if entry is None else entry for entry in log_probs] if None in log_probs else log_probs


def _table(lists: list[list[Any]], *, blank: float) -> Tensor:
    """Stack the lists, and fill the short ones up with `blank`."""
    width = max([1, *map(len, lists)])
    return torch.tensor([entries + [blank] * (width - len(entries)) for entries in lists])


def label_shape(example: Example) -> torch.Size:
    """The shape of the example's labels, or of its input, from which a language model's collator makes them."""
    labels = next((example[name] for name in (*LABEL_COLUMNS, "input_ids") if name in example), ())
    return torch.as_tensor(labels).shape


def are_joined(examples: Sequence[object], shape: torch.Size) -> bool:
    """Whether labels of this shape hold all the examples in one row."""
    return len(shape) == 2 and shape[0] == 1 and len(examples) > 1


def _keeps_order(examples: list[Example], batch: Batch) -> bool:
    """Whether each row of the batch starts or ends as its example does, in the input or else in the labels."""
    if len(examples) == 1:
        return True
    inputs = [name for name in ("input_ids", "input_features", "pixel_values") if name in batch]
    name = next((name for name in (*inputs, *LABEL_COLUMNS) if name in examples[0]), None)
    if name is None or isinstance(examples[0][name], str):
        return False
    rows = torch.as_tensor(batch[name if name in inputs else "labels"])
    expected = [torch.as_tensor(example[name], dtype=rows.dtype).flatten() for example in examples]
    if are_joined(examples, rows.shape):
        expected = [torch.cat(expected)]
    versions = [rows]
    if name == "input_ids" and batch["labels"].shape == rows.shape:  # A masked model's labels have the hidden tokens.
        versions.append(torch.where(batch["labels"] == IGNORED, rows, batch["labels"]))
    return len(rows) == len(expected) and any(all(map(_starts_or_ends_with, rows, expected)) for rows in versions)


def _starts_or_ends_with(row: Tensor, values: Tensor) -> bool:
    row = row.flatten()
    length = min(len(row), len(values))
    return torch.equal(row[:length], values[:length]) or torch.equal(row[-length:], values[-length:])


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
