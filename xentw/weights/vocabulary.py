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
    counts: Sequence[int]
    pad: int | None = None
    reserved: frozenset[int] = frozenset()  # special symbols and fillers, as opposed to words

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.counts):
            raise ValueError(f"expected a count for each of {len(self.tokens)} tokens, got {len(self.counts)}")

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def from_dictionary(cls, dictionary: Any) -> "Vocabulary":
        """Read a fairseq dictionary, leaving out the counts that it makes up.

        A dictionary file has no line for the special symbols, and loading gives each the count 1. Here they have none,
        except `</s>`: it ends every sentence, so the count of the commonest word is a close estimate.
        """
        tokens = tuple(dictionary.symbols)
        special = range(dictionary.nspecial)
        fillers = (index for index, token in enumerate(tokens) if _FILLER.fullmatch(token))
        reserved = frozenset([*special, *fillers])
        counts = torch.tensor(dictionary.count, dtype=torch.int64).clamp(min=0)
        counts[list(reserved)] = 0
        if int((counts == counts.max()).sum()) > _DUMMY_SHARE * int(counts.count_nonzero()):
            counts[:] = 0
        counts[dictionary.eos()] = counts.max()
        return cls(tokens, tuple(counts.tolist()), dictionary.pad(), reserved)

    def target_counts(self, purpose: str, remedy: str) -> Tensor:
        """The counts as float64, with 0 for pad. Raises when there are none, saying what needed them."""
        counts = torch.tensor(self.counts, dtype=torch.float64)
        if self.pad is not None:
            counts[self.pad] = 0
        if not counts.any():
            raise ValueError(
                f"{purpose} needs token counts, but the dictionary has only dummy ones (the same count throughout, or"
                f" none above 0, as is usual with SentencePiece). {remedy}"
            )
        return counts
