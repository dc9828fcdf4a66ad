"""Class weights that can be read, but are not what was meant: misspelt tokens, counts, and labels in another order."""

import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from xentw.weights.numbers import shown
from xentw.weights.schemes import SCHEMES, scheme_weights
from xentw.weights.vocabulary import Vocabulary, printable

logger = logging.getLogger(__name__)

_WHOLE_LABEL = re.compile(r"-?\d{1,9}")


def check_spelling(path: Path, listed: Mapping[str, float], vocabulary: Vocabulary) -> None:
    """Raise if more than a tenth of the tokens are unknown, or if one may be a misspelt label."""
    unknown = [token for token in listed if token not in vocabulary.indices]
    if not unknown:
        return
    examples = ", ".join(map(shown, unknown[:5])) + (", ..." if len(unknown) > 5 else "")
    if vocabulary.is_of_labels:
        labels = [vocabulary.tokens[index] for index in vocabulary.words]
        if not all(label in listed for label in labels):
            in_any_case = {token.casefold(): listed[token] for token in unknown}
            meant = {label: listed.get(label, in_any_case.get(label.casefold(), 1)) for label in labels}
            raise ValueError(
                f"{path}: no label of this data is spelled {examples}."
                f" Use these lines, each with the weight that you mean:\n{_label_lines(meant)}"
            )
        logger.info("%s: left out, since they are no labels of this data: %s", path, examples)
        return

    finding = f"{path}: {len(unknown)} of {len(listed)} tokens are not in the dictionary"
    if 10 * len(unknown) > len(listed):
        raise ValueError(
            f"{finding}: {examples}. Delete them, or spell them as the target dictionary does, with its letter case and"
            " subword marks. `xentw weights` writes a file with the right ones"
        )
    logger.warning("%s, and are left out: %s", finding, examples)


def check_no_counts(
    path: Path, weights: Mapping[int, float], vocabulary: Vocabulary, *, heading: str = "", are_whole: bool = False
) -> None:
    """Raise if the weights are counts. `heading` is their column's, and `are_whole` says that none has a point."""
    words = [index for index in vocabulary.words if index in weights]
    values = [weights[index] for index in words]
    own_counts = (
        [counts[index] for index in words] for counts in (vocabulary.stored_counts, vocabulary.counts) if counts
    )
    if len(set(values)) > 1 and values in own_counts:
        remedy = ""
    elif heading.lower().startswith(("count", "freq")):
        remedy = ". If they are weights, head their column `weight`"
    elif are_whole and (path.name.startswith("dict.") or _fall_steeply(values)):
        remedy = ". If they are weights, write 19.0 for 19"
    else:
        return
    raise ValueError(
        f"{path} seems to hold counts, so the commonest classes would weigh most. To derive weights from counts, use"
        f" --class-weight-scheme in place of --class-weights{remedy}"
    )


def _fall_steeply(values: Sequence[float]) -> bool:
    """Whether many values fall down the dictionary, as the counts of any text in its language do."""
    quarter = len(values) // 4
    return len(set(values)) >= 10 and statistics.median(values[:quarter]) > 4 * statistics.median(values[-quarter:])


def ambiguous_order(vector: Sequence[float], vocabulary: Vocabulary) -> str | None:
    """What to tell of a classifier's vector, if fairseq's order of the labels and the usual one disagree on it.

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
        f"{_label_lines(as_sorted)}\n"
        "If it is in the order of the label dictionary, use these:\n"
        f"{_label_lines(as_fairseq)}"
    )


def _is_of_a_scheme(vector: Sequence[float], vocabulary: Vocabulary) -> bool:
    """Whether `xentw weights` writes this vector for these labels, which proves it to be in fairseq's order."""
    counts = torch.tensor(vocabulary.counts, dtype=torch.float64)
    if not counts.any():
        return False
    given = torch.tensor(vector, dtype=torch.float64)
    return any(torch.allclose(given, scheme_weights(counts, scheme), rtol=1e-9, atol=0) for scheme in SCHEMES)


def _label_lines(weights: Mapping[str, float]) -> str:
    """The lines of a class weights file, for a message."""
    return "\n".join(f"{printable(label)} {str(weight).removesuffix('.0')}" for label, weight in weights.items())
