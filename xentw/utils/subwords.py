"""From subword pieces back to words."""

from collections.abc import Iterable, Sequence
from typing import Literal

from xentw.utils.links import Link

Style = Literal["bpe", "sentencepiece"]

_CONTINUES = "@@"
_STARTS = "\N{LOWER ONE EIGHTH BLOCK}"


def merge_subwords(pieces: Sequence[str], style: Style) -> tuple[list[str], list[int]]:
    """The words that the pieces spell, and the index of each piece's word.

    Args:
        pieces: one sentence's pieces.
        style: "bpe", where a piece that ends in `@@` goes on in the next, or "sentencepiece", where `▁` starts a word.

    Returns:
        The words, and a list as long as `pieces`.

    Example:
        >>> merge_subwords(["un@@", "tie", "it"], "bpe")
        (['untie', 'it'], [0, 0, 1])
    """
    if style not in ("bpe", "sentencepiece"):
        raise ValueError(f"style must be 'bpe' or 'sentencepiece', got {style!r}")
    if isinstance(pieces, str):
        raise TypeError("pieces must be a list of strings, got one string; split it first")
    words: list[str] = []
    indices = []
    previous = ""
    for piece in pieces:
        if style == "bpe":
            starts_word = not previous.endswith(_CONTINUES)
            text = piece.removesuffix(_CONTINUES)
        else:
            starts_word = piece.startswith(_STARTS)
            text = piece.removeprefix(_STARTS)
        previous = piece
        if starts_word or not words:
            words.append("")
        words[-1] += text
        indices.append(len(words) - 1)
    return words, indices


def merge_subword_links(
    links: Iterable[Link], src_pieces: Sequence[str], tgt_pieces: Sequence[str], style: Style
) -> list[Link]:
    """Sorted links between words, from links between pieces. Two words are linked when any of their pieces are.

    Args:
        links: pairs `(source piece, target piece)`, counted from 0.
        src_pieces: the source sentence's pieces.
        tgt_pieces: the target sentence's pieces.
        style: as in `merge_subwords`.

    Example:
        >>> merge_subword_links([(0, 0), (1, 0), (2, 1)], ["un@@", "tie", "it"], ["löse", "es"], "bpe")
        [(0, 0), (1, 1)]
    """
    _, source_words = merge_subwords(src_pieces, style)
    _, target_words = merge_subwords(tgt_pieces, style)
    merged = set()
    for source, target in links:
        if not (0 <= source < len(src_pieces) and 0 <= target < len(tgt_pieces)):
            raise ValueError(
                f"the link {source}-{target} lies outside {len(src_pieces)} source and {len(tgt_pieces)} target pieces"
            )
        merged.add((source_words[source], target_words[target]))
    return sorted(merged)
