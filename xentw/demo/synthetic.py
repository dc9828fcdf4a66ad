"""A generated language pair with a long-tailed vocabulary, which a small model learns in a minute."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from xentw import files

SOURCE = "src"
TARGET = "tgt"

_SIZES = {"train": 20_000, "valid": 300, "test": 300}
_WORDS_OF_KIND = {"adjective": 200, "noun": 600, "verb": 200}


@dataclass(frozen=True)
class _Pair:
    """A word or a sentence, and its translation."""

    source: str
    target: str


class _Language:
    """Each word has one translation, and its frequency follows Zipf's law."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        source_words = self._invent_words("bdfglrvw")
        target_words = self._invent_words("hkmnpstz")
        words = map(_Pair, source_words, target_words)
        self._lexicon = {kind: list(itertools.islice(words, size)) for kind, size in _WORDS_OF_KIND.items()}
        ranks = range(1, max(_WORDS_OF_KIND.values()) + 1)
        self._cumulative_shares = list(itertools.accumulate(1 / rank for rank in ranks))

    def sentence(self) -> _Pair:
        """The source puts the verb before the object, and adjectives before their noun. The target does neither."""
        subject = self._draw("noun")
        verb = self._draw("verb")
        thing = self._draw("noun")
        of_subject = self._draw("adjective", self._random.randint(0, 2))
        of_thing = self._draw("adjective", self._random.randint(0, 2))
        return _Pair(
            source=" ".join(word.source for word in of_subject + subject + verb + of_thing + thing),
            target=" ".join(word.target for word in subject + of_subject + thing + of_thing + verb),
        )

    def _invent_words(self, consonants: str) -> list[str]:
        syllables = [consonant + vowel for consonant in consonants for vowel in "aeiou"]
        words = [first + second for first in syllables for second in syllables]
        return self._random.sample(words, sum(_WORDS_OF_KIND.values()))

    def _draw(self, kind: str, count: int = 1) -> list[_Pair]:
        words = self._lexicon[kind]
        return self._random.choices(words, cum_weights=self._cumulative_shares[: len(words)], k=count)


def write_corpus(folder: Path) -> None:
    """Make `folder`, and write `train`, `valid` and `test` into it, the same each time."""
    language = _Language()
    folder.mkdir()
    for split, size in _SIZES.items():
        pairs = [language.sentence() for _ in range(size)]
        files.write_text(folder / f"{split}.{SOURCE}", "".join(f"{pair.source}\n" for pair in pairs))
        files.write_text(folder / f"{split}.{TARGET}", "".join(f"{pair.target}\n" for pair in pairs))
