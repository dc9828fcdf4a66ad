"""A generated language pair with a long-tailed vocabulary, which a small model learns in a minute."""

import itertools
import random
from pathlib import Path

SOURCE, TARGET = "src", "tgt"

_SIZES = {"train": 20_000, "valid": 300, "test": 300}
_WORDS_OF_KIND = {"adjective": 200, "noun": 600, "verb": 200}


def _invent_words(consonants: str, generator: random.Random) -> list[str]:
    syllables = [consonant + vowel for consonant in consonants for vowel in "aeiou"]
    words = [first + second for first in syllables for second in syllables]
    return generator.sample(words, sum(_WORDS_OF_KIND.values()))


def write_corpus(folder: Path) -> None:
    """Each word has one translation, and its frequency follows Zipf's law.

    The source puts the verb before the object, and adjectives before their noun. The target does the opposite.
    """
    generator = random.Random(0)
    languages = [_invent_words(consonants, generator) for consonants in ("bdfglrvw", "hkmnpstz")]
    pairs = zip(*languages, strict=True)
    lexicon = {kind: list(itertools.islice(pairs, size)) for kind, size in _WORDS_OF_KIND.items()}
    shares = list(itertools.accumulate(1 / rank for rank in range(1, max(_WORDS_OF_KIND.values()) + 1)))

    def draw(kind: str, count: int = 1) -> list[tuple[str, str]]:
        return generator.choices(lexicon[kind], cum_weights=shares[: len(lexicon[kind])], k=count)

    def sentence() -> tuple[str, str]:
        subject, verb, thing = draw("noun"), draw("verb"), draw("noun")
        of_subject, of_thing = (draw("adjective", generator.randint(0, 2)) for _ in range(2))
        return (
            " ".join(word for word, _ in of_subject + subject + verb + of_thing + thing),
            " ".join(word for _, word in subject + of_subject + thing + of_thing + verb),
        )

    folder.mkdir()
    for split, size in _SIZES.items():
        sides = zip(*(sentence() for _ in range(size)), strict=True)
        for language, lines in zip((SOURCE, TARGET), sides, strict=True):
            (folder / f"{split}.{language}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
