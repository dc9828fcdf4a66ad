"""A classifier's accuracy, balanced accuracy, macro-F1 and each label's precision, recall and F1, in percent.

None but the first is a mean over batches, so a meter keeps the counts until they are printed.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from fairseq.logging import metrics
from fairseq.logging.meters import MetersDict
from torch import Tensor

from xentw.criterions.reports.sums import log_mean

_KEY = "label_counts"
_METER = "_label_counts"
# Each score is the count of right answers over this mix of the true and the predicted counts.
_SHARE_OF_TRUE = {"precision": 0.0, "recall": 1.0, "f1": 0.5}


class _Counts(NamedTuple):
    """One number a class each. They are logged, and kept in checkpoints, as the rows of one tensor."""

    right: Tensor
    true: Tensor
    predicted: Tensor

    def chances(self, score: str) -> Tensor:
        """What `right` is divided by."""
        return _SHARE_OF_TRUE[score] * self.true + (1 - _SHARE_OF_TRUE[score]) * self.predicted


def label_counts(target: Tensor, prediction: Tensor, classes: int, names: Sequence[str] = ()) -> dict[str, Tensor]:
    """For each class: how often it is rightly predicted, true, and predicted. With `names`, each gets its own scores.

    The names travel in the key, because fairseq calls `reduce_metrics` on the class.
    """
    indices = torch.arange(classes, device=target.device)
    is_true = target[:, None] == indices
    is_predicted = prediction[:, None] == indices
    members = _Counts(right=is_true & is_predicted, true=is_true, predicted=is_predicted)
    return {"\n".join([_KEY, *names]): torch.stack(members).sum(1)}


def log_label_reports(totals: Mapping[str, Tensor]) -> None:
    for key, table in totals.items():
        kind, *names = key.split("\n")
        if kind != _KEY:
            continue
        counts = _Counts(*table)
        log_mean("accuracy", counts.right.sum(), counts.true.sum(), 100)
        metrics.log_scalar(_METER, table)
        metrics.log_derived("balanced_accuracy", functools.partial(_mean_score, "recall"))
        metrics.log_derived("macro_f1", functools.partial(_mean_score, "f1"))
        occurs = table.any(0).tolist()
        for index, name in enumerate(names):
            if not occurs[index]:
                continue
            for score in _SHARE_OF_TRUE:
                derive = functools.partial(_label_score, score, index)
                metrics.log_derived(f"{score}_{name}", derive, priority=30 + index / len(names))


def _mean_score(score: str, meters: MetersDict) -> float | None:
    """Over the classes for which the score is defined."""
    table = meters[_METER].sum
    if not isinstance(table, Tensor) or not table.any():
        return None
    counts = _Counts(*table)
    chances = counts.chances(score)
    return round(100 * float((counts.right / chances)[chances > 0].mean()), 3)


def _label_score(score: str, index: int, meters: MetersDict) -> float | None:
    table = meters[_METER].sum
    if not isinstance(table, Tensor):
        return None
    counts = _Counts(*table[:, index])
    chances = counts.chances(score)
    return round(100 * float(counts.right / chances), 3) if chances else 0.0
