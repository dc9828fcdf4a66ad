"""The classes of a model, and how often each is a training target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_FILLER = re.compile(r"madeupword\d{4}")
# Real counts have a long tail. A share short of 1 allows for the symbols that a task adds, such as `<mask>`.
_DUMMY_SHARE = 0.9


@dataclass(frozen=True)
class Vocabulary:
    """Class names and their counts, in index order. A count of 0 means "never seen, or not known"."""

    tokens: Sequence[str]
    counts: Sequence[float]
    pad: int | None = None
    reserved: frozenset[int] = frozenset()  # special symbols and fillers, as opposed to words

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.counts):
            raise ValueError(f"expected a count for each of {len(self.tokens)} tokens, got {len(self.counts)}")

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def from_dictionary(cls, dictionary: Any, counted: Sequence[float] | None = None) -> "Vocabulary":
        """A fairseq dictionary's classes, with the counts in `counted`, or else its own, less those that it makes up.

        A dictionary file has no line for the special symbols, and loading gives each the count 1. Here they have none,
        except `</s>`: it ends every sentence, so the count of the commonest word is a close estimate.
        """
        tokens = tuple(dictionary.symbols[: len(dictionary)])  # --output-dictionary-size shortens only its length
        special = range(dictionary.nspecial)
        fillers = (index for index, token in enumerate(tokens) if _FILLER.fullmatch(token))
        reserved = frozenset([*special, *fillers])
        if counted is not None:
            return cls(tokens, tuple(counted), dictionary.pad(), reserved)
        counts = torch.tensor(dictionary.count[: len(tokens)], dtype=torch.int64).clamp(min=0)
        counts[list(reserved)] = 0
        if int((counts == counts.max()).sum()) > _DUMMY_SHARE * int(counts.count_nonzero()):
            counts[:] = 0
        counts[dictionary.eos()] = counts.max()
        return cls(tokens, tuple(counts.tolist()), dictionary.pad(), reserved)

    @classmethod
    def from_labels(cls, dictionary: Any, counts: Sequence[float], classes: int | None = None) -> "Vocabulary":
        """The classes of a classification head, from the label dictionary and the counts of its indices.

        A head has no class for the special symbols, and so no pad. `classes` is its size, if that is known.
        """
        first = dictionary.nspecial
        # The task adds `<mask>` to every dictionary that it loads.
        labels = [token for token in dictionary.symbols[first:] if not _FILLER.fullmatch(token) and token != "<mask>"]
        classes = len(labels) if classes is None else classes
        if extra := [index for index in range(first + classes, len(counts)) if counts[index]]:
            raise ValueError(f"the label {dictionary[extra[-1]]!r} has no class, since --num-classes is {classes}")
        # A head may have spare classes. Their names hold a space, which no label does.
        names = dictionary.symbols[first : first + min(classes, len(labels))]
        spare = range(len(names), classes)
        return cls(
            tokens=(*names, *(f"class {index}" for index in spare)),
            counts=(*counts[first : first + len(names)], *(0 for _ in spare)),
            reserved=frozenset(spare),
        )

    def target_counts(self, purpose: str, remedy: str) -> Tensor:
        """The counts as float64, with 0 for pad. Raises when there are none, saying what needed them."""
        counts = torch.tensor(self.counts, dtype=torch.float64)
        if self.pad is not None:
            counts[self.pad] = 0
        if not counts.any():
            raise ValueError(
                f"{purpose} needs token counts, but the dictionary has only dummy ones (the same count throughout, or"
                f" none above 0, as is usual with SentencePiece). Use --class-counts data if the task can be counted."
                f" {remedy}"
            )
        return counts
