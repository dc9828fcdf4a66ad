"""Word links in the `i-j` format, and their error rate."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

Link = tuple[int, int]  # source word and target word, from 0

_LINK = re.compile(r"([0-9]{1,9})([-?pP])([0-9]{1,9})")
_FIELD = re.compile(r'[^\s,;"]+')


def parse_links(line: str, *, possible: bool = False) -> list[Link]:
    """The `i-j` links of one sentence pair. `possible=True` adds those that a reference marks `i?j` or `ipj`.

    >>> parse_links("0-0 2-1 3?1"), parse_links("0-0 2-1 3?1", possible=True)
    ([(0, 0), (2, 1)], [(0, 0), (2, 1), (3, 1)])
    """
    links = []
    for field in _FIELD.findall(line):
        match = _LINK.fullmatch(field)
        if match is None:
            raise ValueError(f"expected a link such as 3-4, got {field[:60]!r}")
        if possible or match[2] == "-":
            links.append((int(match[1]), int(match[3])))
    return links


def format_links(links: Iterable[Link]) -> str:
    """One sentence pair's links as a line of `i-j`, without the line break."""
    return " ".join(f"{source}-{target}" for source, target in links)


def read_links(path: str | Path, *, possible: bool = False) -> list[list[Link]]:
    """`parse_links` for each line of a file. An empty line is a sentence pair without links."""
    sentences = []
    # A byte that is not UTF-8 becomes a character that no link has, so the error gives its line.
    with Path(path).open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                sentences.append(parse_links(line, possible=possible))
            except ValueError as error:
                cause = "not UTF-8 text" if "\ufffd" in line or "\0" in line else error
                raise ValueError(f"{path}, line {number}: {cause}") from None
    return sentences


def write_links(path: str | Path, sentences: Iterable[Iterable[Link]], *, overwrite: bool = False) -> None:
    """Write a line for each sentence pair. An existing file raises `FileExistsError`, unless `overwrite` is set."""
    text = "".join(format_links(links) + "\n" for links in sentences)
    with Path(path).open("w" if overwrite else "x", encoding="utf-8") as file:
        file.write(text)


def alignment_error_rate(
    predicted: Sequence[Iterable[Link]],
    sure: Sequence[Iterable[Link]],
    possible: Sequence[Iterable[Link]] | None = None,
) -> float:
    """`1 - (|A & S| + |A & P|) / (|A| + |S|)` over a corpus (Och and Ney, 2003), and 0 when it has no links.

    Each argument holds the links of every sentence pair: `A` predicted, `S` sure, and `P` possible or sure.

    >>> alignment_error_rate([[(0, 0), (1, 1)]], sure=[[(0, 0), (2, 1)]])
    0.5
    """
    possible = sure if possible is None else possible
    for name, reference in (("sure", sure), ("possible", possible)):
        if len(reference) != len(predicted):
            raise ValueError(
                f"got predicted links for {len(predicted)} sentences, but {name} for {len(reference)}"
                " (in a file, an empty line is a sentence too)"
            )
    hits = total = 0
    for sentence in zip(predicted, sure, possible, strict=True):
        found, required, allowed = ({(int(source), int(target)) for source, target in links} for links in sentence)
        hits += len(found & required) + len(found & (allowed | required))
        total += len(found) + len(required)
    return 1 - hits / total if total else 0.0
