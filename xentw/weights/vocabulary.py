"""The classes of a model, and how often each is a training target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

_FILLER = re.compile(r"madeupword\d{4}")
# Real counts have a long tail. A share short of 1 allows for the symbols that a task adds, such as `<mask>`.
_DUMMY_SHARE = 0.9


class TokenDictionary(Protocol):
    """What is read of fairseq's `Dictionary`."""

    symbols: list[str]
    count: list[int]
    nspecial: int

    def __len__(self) -> int: ...
    def pad(self) -> int: ...
    def eos(self) -> int: ...
    def unk(self) -> int: ...


def printable(token: str) -> str:
    """A token may hold control codes, which a terminal would obey."""
    return token if token.isprintable() else ascii(token)


@dataclass(frozen=True)
class Vocabulary:
    """Class names and their counts, in index order. A count of 0 means "never seen, or not known"."""

    tokens: Sequence[str]
    counts: Sequence[float]
    pad: int | None = None
    unk: int | None = None
    reserved: frozenset[int] = frozenset()  # special symbols and fillers, as opposed to words
    stored_counts: Sequence[int] = ()  # as they stand in the dictionary, whether real or not
    is_of_labels: bool = False  # a classifier's

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.counts):
            raise ValueError(f"expected a count for each of {len(self.tokens)} tokens, got {len(self.counts)}")

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def words(self) -> list[int]:
        """The classes that are neither pad nor reserved."""
        return [index for index in range(len(self)) if index != self.pad and index not in self.reserved]

    @cached_property
    def indices(self) -> dict[str, int]:
        """The index that data uses for each token.

        A dictionary may repeat a token. Text then gets the later index, but fairseq keeps its own special symbols.
        """
        special = {self.tokens[index]: index for index in sorted(self.reserved, reverse=True)}
        return {token: special.get(token, index) for index, token in enumerate(self.tokens)}

    @classmethod
    def from_dictionary(cls, dictionary: TokenDictionary, counted: Sequence[float] | None = None) -> "Vocabulary":
        """A fairseq dictionary's classes, with the counts in `counted`, or else its own, less those that it makes up.

        A dictionary file has no line for the special symbols, and loading gives each the count 1. Here they have none,
        except `</s>`: it ends every sentence, so the count of the commonest word is a close estimate. Fillers such as
        `madeupword0000` have none either. If over 90% of the counted tokens share the top count, as is usual with
        SentencePiece, no count is believed.
        """
        size = len(dictionary)  # --output-dictionary-size shortens only its length
        tokens = tuple(dictionary.symbols[:size])
        stored_counts = tuple(dictionary.count[:size])
        fillers = (index for index, token in enumerate(tokens) if _FILLER.fullmatch(token))
        reserved = frozenset([*range(dictionary.nspecial), *fillers])
        if counted is None:
            counted = _believed_counts(stored_counts, reserved, dictionary.eos())
        return cls(
            tokens=tokens,
            counts=tuple(counted),
            pad=dictionary.pad(),
            unk=dictionary.unk(),
            reserved=reserved,
            stored_counts=stored_counts,
        )

    @classmethod
    def from_labels(
        cls, dictionary: TokenDictionary, counts: Sequence[float], classes: int | None = None
    ) -> "Vocabulary":
        """The classes of a classification head, from the label dictionary and the counts of its indices.

        A head has no class for the special symbols, and so no pad. `classes` is its size, if that is known.
        """
        first = dictionary.nspecial
        # The task adds `<mask>` to every dictionary that it loads.
        labels = [token for token in dictionary.symbols[first:] if not _FILLER.fullmatch(token) and token != "<mask>"]
        if classes is None:
            classes = len(labels)
        for index in reversed(range(first + classes, len(counts))):
            if counts[index]:
                label = dictionary.symbols[index]
                raise ValueError(f"the label {label!r} has no class, since --num-classes is {classes}")

        with_class = slice(first, first + min(classes, len(labels)))
        # A head may have spare classes. Their names hold a space, which no label does.
        spare = range(len(labels), classes)
        return cls(
            tokens=(*dictionary.symbols[with_class], *(f"class {index}" for index in spare)),
            counts=(*counts[with_class], *(0 for _ in spare)),
            reserved=frozenset(spare),
            stored_counts=tuple(dictionary.count[with_class]),
            is_of_labels=True,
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


def _believed_counts(stored_counts: Sequence[int], reserved: frozenset[int], eos: int) -> list[int]:
    counts = torch.tensor(stored_counts, dtype=torch.int64).clamp(min=0)
    counts[list(reserved)] = 0
    at_the_top = int((counts == counts.max()).sum())
    if at_the_top > _DUMMY_SHARE * int(counts.count_nonzero()):
        counts[:] = 0
    counts[eos] = counts.max()
    return counts.tolist()
