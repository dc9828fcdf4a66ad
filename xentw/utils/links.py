"""Word links in the `i-j` format, and their error rate."""

import errno
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from xentw import files

Link = tuple[int, int]  # source word and target word, from 0

_LINK = re.compile(r"(?P<source>[0-9]{1,9})(?P<mark>[-?pP])(?P<target>[0-9]{1,9})")
_FIELD = re.compile(r'[^\s,;"]+')


def parse_links(line: str, *, possible: bool = False) -> list[Link]:
    """The links `(source word, target word)` of one sentence pair.

    Args:
        line: links such as `0-0 2-1`, between spaces, commas or semicolons.
        possible: whether to add those that a reference marks as merely possible, with `i?j` or `ipj`.

    Example:
        >>> parse_links("0-0 2-1 3?1")
        [(0, 0), (2, 1)]
        >>> parse_links("0-0 2-1 3?1", possible=True)
        [(0, 0), (2, 1), (3, 1)]
    """
    links = []
    for field in _FIELD.findall(line):
        match = _LINK.fullmatch(field)
        if match is None:
            raise ValueError(f"expected a link such as 3-4, got {field[:60]!r}")
        if possible or match["mark"] == "-":
            links.append((int(match["source"]), int(match["target"])))
    return links


def format_links(links: Iterable[Link]) -> str:
    """One sentence pair's links as a line, without the line break.

    Args:
        links: pairs `(source word, target word)`.

    Example:
        >>> format_links([(0, 0), (2, 1)])
        '0-0 2-1'
    """
    return " ".join(f"{source}-{target}" for source, target in links)


def read_links(path: str | Path, *, possible: bool = False) -> list[list[Link]]:
    """The links of each sentence pair in a file.

    Args:
        path: a file with a line for each sentence pair. An empty line is a pair without links.
        possible: as in `parse_links`.

    Example:
        >>> _ = Path("reference.links").write_text("0-0 1?1\\n\\n1-0\\n")
        >>> read_links("reference.links")
        [[(0, 0)], [], [(1, 0)]]
    """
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
    """Write a file with a line for each sentence pair, whole or not at all.

    Args:
        path: the file to write.
        sentences: each sentence pair's links `(source word, target word)`.
        overwrite: whether to replace an existing file. Otherwise that raises `FileExistsError`.

    Example:
        >>> write_links("predicted.links", [[(0, 0), (2, 1)], [(1, 0)]])
        >>> Path("predicted.links").read_text().splitlines()
        ['0-0 2-1', '1-0']
    """
    text = "".join(format_links(links) + "\n" for links in sentences)
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    files.write_text(path, text)


def alignment_error_rate(
    predicted: Sequence[Iterable[Link]],
    sure: Sequence[Iterable[Link]],
    possible: Sequence[Iterable[Link]] | None = None,
) -> float:
    """`1 - (|A & S| + |A & P|) / (|A| + |S|)` over a corpus (Och and Ney, 2003), and 0 when it has no links.

    Args:
        predicted: `A`, the predicted links of each sentence pair.
        sure: `S`, the reference's sure links, for as many pairs.
        possible: `P`, its possible links. The sure ones count as possible, whether or not they are listed here.

    Example:
        >>> alignment_error_rate([[(0, 0), (1, 1)]], sure=[[(0, 0), (2, 1)]])
        0.5
    """
    if possible is None:
        possible = sure
    for name, reference in (("sure", sure), ("possible", possible)):
        if len(reference) != len(predicted):
            raise ValueError(
                f"got predicted links for {len(predicted)} sentences, but {name} for {len(reference)}"
                " (in a file, an empty line is a sentence too)"
            )
    hits = 0
    total = 0
    for predicted_links, sure_links, possible_links in zip(predicted, sure, possible, strict=True):
        found = _as_set(predicted_links)
        required = _as_set(sure_links)
        allowed = _as_set(possible_links) | required
        hits += len(found & required) + len(found & allowed)
        total += len(found) + len(required)
    return 1 - hits / total if total else 0.0


def _as_set(links: Iterable[Link]) -> set[Link]:
    """Links may come as the rows of a tensor, whose elements would be compared by identity."""
    return {(int(source), int(target)) for source, target in links}
