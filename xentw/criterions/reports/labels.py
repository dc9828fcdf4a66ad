"""A classifier's accuracy, balanced accuracy, macro-F1 and each label's precision, recall and F1, in percent.

None but the first is a mean over batches, so a meter keeps the counts until they are printed.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.logging import metrics
from torch import Tensor

from xentw.criterions.reports.sums import log_mean

_KEY = "label_counts"
_METER = "_label_counts"
# Each score is the count of right answers over this mix of the true and the predicted counts.
_SHARE_OF_TRUE = {"precision": 0.0, "recall": 1.0, "f1": 0.5}


def label_counts(target: Tensor, prediction: Tensor, classes: int, names: Sequence[str] = ()) -> dict[str, Tensor]:
    """For each class: how often it is rightly predicted, true, and predicted. With `names`, each gets its own scores.

    The names travel in the key, because fairseq calls `reduce_metrics` on the class.
    """
    indices = torch.arange(classes, device=target.device)
    is_true, is_predicted = target[:, None] == indices, prediction[:, None] == indices
    return {"\n".join([_KEY, *names]): torch.stack([is_true & is_predicted, is_true, is_predicted]).sum(1)}


def log_label_reports(totals: Mapping[str, Tensor]) -> None:
    for key, counts in totals.items():
        kind, *names = key.split("\n")
        if kind != _KEY:
            continue
        log_mean("accuracy", counts[0].sum(), counts[1].sum(), 100)
        metrics.log_scalar(_METER, counts)
        metrics.log_derived("balanced_accuracy", functools.partial(_mean_score, "recall"))
        metrics.log_derived("macro_f1", functools.partial(_mean_score, "f1"))
        for index in counts.any(0)[: len(names)].nonzero().view(-1).tolist():
            for score in _SHARE_OF_TRUE:
                derive = functools.partial(_label_score, score, index)
                metrics.log_derived(f"{score}_{names[index]}", derive, priority=30 + index / len(names))


def _fraction(score: str, counts: Tensor) -> tuple[Tensor, Tensor]:
    right, true, predicted = counts
    return right, _SHARE_OF_TRUE[score] * true + (1 - _SHARE_OF_TRUE[score]) * predicted


def _mean_score(score: str, meters: Any) -> float | None:
    """Over the classes for which the score is defined."""
    counts = meters[_METER].sum
    if not isinstance(counts, Tensor) or not counts.any():
        return None
    right, chances = _fraction(score, counts)
    return round(100 * float((right / chances)[chances > 0].mean()), 3)


def _label_score(score: str, index: int, meters: Any) -> float | None:
    counts = meters[_METER].sum
    if not isinstance(counts, Tensor):
        return None
    right, chances = _fraction(score, counts[:, index])
    return round(100 * float(right / chances), 3) if chances else 0.0
