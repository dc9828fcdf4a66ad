"""Count the tokens of binarised data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xentw.weights.vocabulary import Vocabulary

_TOKENS_AT_ONCE = 2**22


def count_tokens(dataset: Any, classes: int) -> np.ndarray:
    """How often each index occurs in what fairseq's `load_indexed_dataset` returned."""
    counts = np.zeros(classes, dtype=np.int64)
    for tokens in _runs(dataset):
        if len(tokens) and tokens.max() >= classes:
            raise ValueError(
                f"the data holds the index {tokens.max()}, but its dictionary has {classes} entries;"
                " it was binarised with another dictionary"
            )
        np.add.at(counts, tokens, 1)
    return counts


def label_vocabulary(dictionary: Any, counts: np.ndarray, classes: int | None = None) -> Vocabulary:
    """The classes of a classification head, from the label dictionary and the counts of its indices.

    A head has no class for the special symbols, and so no pad. `classes` is its size, if that is known.
    """
    vocabulary = Vocabulary.from_dictionary(dictionary)
    first = dictionary.nspecial
    labels = [index for index in range(first, len(vocabulary)) if index not in vocabulary.reserved]
    classes = len(labels) if classes is None else classes
    if counts[first + classes :].any():
        extra = vocabulary.tokens[np.flatnonzero(counts)[-1]]
        raise ValueError(f"the label {extra!r} has no class, since --num-classes is {classes}")
    # A head may have spare classes. Their names hold a space, which no label does.
    names = [*vocabulary.tokens[first : first + min(classes, len(labels))]]
    spare = range(len(names), classes)
    return Vocabulary(
        tokens=(*names, *(f"class {index}" for index in spare)),
        counts=(*counts[first : first + len(names)].tolist(), *(0 for _ in spare)),
        reserved=frozenset(spare),
    )


def _runs(dataset: Any) -> Iterator[np.ndarray]:
    if hasattr(dataset, "datasets"):  # train, train1, ...
        for part in dataset.datasets:
            yield from _runs(part)
    elif type(dataset).__name__ == "MMapIndexedDataset":
        # Its file is all the tokens end to end, which is hundreds of times faster to read than sentence by sentence.
        tokens = np.memmap(f"{dataset._path}.bin", dtype=dataset._index.dtype, mode="r")
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            yield np.asarray(tokens[start : start + _TOKENS_AT_ONCE])
    else:
        if getattr(dataset, "supports_prefetch", False):
            dataset.prefetch(range(len(dataset)))
        for index in range(len(dataset)):
            yield dataset[index].numpy()
