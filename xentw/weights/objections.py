"""Weights that can be read, but are almost surely not what the user meant."""

import itertools
import re
import statistics
from collections.abc import Mapping, Sequence

import torch

from xentw.weights.schemes import SCHEMES, scheme_weights
from xentw.weights.vocabulary import Vocabulary, printable

_MOST_LINES = 200
_WHOLE_LABEL = re.compile(r"-?\d{1,9}")


def ambiguous_order(vector: Sequence[float], vocabulary: Vocabulary) -> str | None:
    """The objection to a vector for a classifier, if fairseq's order of the labels and the usual one disagree on it.

    fairseq sorts labels by frequency. scikit-learn, pandas and R sort them by name, or by value if they are numbers.
    """
    if not vocabulary.is_of_labels:
        return None
    labels = [vocabulary.tokens[index] for index in vocabulary.words]
    are_numbers = all(map(_WHOLE_LABEL.fullmatch, labels))
    in_order = sorted(labels, key=int) if are_numbers else sorted(labels)
    as_fairseq = dict(zip(labels, vector, strict=False))  # a head may have spare classes
    as_sorted = dict(zip(in_order, vector, strict=False))
    if as_fairseq == as_sorted or _is_of_a_scheme(vector, vocabulary):
        return None
    return (
        "a vector does not say which label has which weight, and fairseq's order of these labels is not the sorted one."
        " If the vector is in sorted order, as scikit-learn's is, use a text file with these lines:\n"
        f"{label_lines(as_sorted)}\n"
        "If it is in the order of the label dictionary, use these:\n"
        f"{label_lines(as_fairseq)}"
    )


def _is_of_a_scheme(vector: Sequence[float], vocabulary: Vocabulary) -> bool:
    """Whether `xentw weights` writes this vector for these labels, which proves it to be in fairseq's order."""
    counts = torch.tensor(vocabulary.counts, dtype=torch.float64)
    if not counts.any():
        return False
    given = torch.tensor(vector, dtype=torch.float64)
    return any(torch.allclose(given, scheme_weights(counts, scheme), rtol=1e-9, atol=0) for scheme in SCHEMES)


def label_lines(weights: Mapping[str, float]) -> str:
    """The lines of a class weights file, for a message."""
    shown = itertools.islice(weights.items(), _MOST_LINES)
    lines = [f"{printable(label)} {str(weight).removesuffix('.0')}" for label, weight in shown]
    if len(weights) > _MOST_LINES:
        lines.append(f"and so on, for {len(weights) - _MOST_LINES} more")
    return "\n".join(lines)


def are_own_counts(weights: Mapping[int, float], vocabulary: Vocabulary) -> bool:
    """Whether the weights of these classes are the counts in the dictionary's file, or those in the data."""
    words = [index for index in vocabulary.words if index in weights]
    if len({weights[index] for index in words}) < 2:
        return False
    known_counts = filter(None, (vocabulary.stored_counts, vocabulary.counts))
    return any(all(weights[index] == counts[index] for index in words) for counts in known_counts)


def fall_like_counts(weights: Mapping[int, float], vocabulary: Vocabulary) -> bool:
    """Whether many weights fall steeply down the dictionary, as the counts of any text in its language do."""
    values = [weights[index] for index in vocabulary.words if index in weights]
    if len(set(values)) < 10:
        return False
    quarter = len(values) // 4
    return statistics.median(values[:quarter]) > 4 * statistics.median(values[-quarter:])
