"""From subword pieces back to words."""

from collections.abc import Iterable, Sequence
from typing import Literal

from xentw.utils.links import Link

Style = Literal["bpe", "sentencepiece"]

_CONTINUES = "@@"
_STARTS = "\N{LOWER ONE EIGHTH BLOCK}"


def merge_subwords(pieces: Sequence[str], style: Style) -> tuple[list[str], list[int]]:
    """The words that the pieces spell, and the index of each piece's word.

    In the style "bpe", a piece that ends in `@@` goes on in the next. In "sentencepiece", `▁` starts a word.

    >>> merge_subwords(["un@@", "tie", "it"], "bpe")
    (['untie', 'it'], [0, 0, 1])
    """
    if style not in ("bpe", "sentencepiece"):
        raise ValueError(f"style must be 'bpe' or 'sentencepiece', got {style!r}")
    if isinstance(pieces, str):
        raise TypeError("pieces must be a list of strings, got one string; split it first")
    words: list[str] = []
    indices = []
    for position, piece in enumerate(pieces):
        if style == "bpe":
            starts_word, text = not pieces[position - 1].endswith(_CONTINUES), piece.removesuffix(_CONTINUES)
        else:
            starts_word, text = piece.startswith(_STARTS), piece.removeprefix(_STARTS)
        if starts_word or not words:
            words.append("")
        words[-1] += text
        indices.append(len(words) - 1)
    return words, indices


def merge_subword_links(
    links: Iterable[Link], src_pieces: Sequence[str], tgt_pieces: Sequence[str], style: Style
) -> list[Link]:
    """Sorted links between words, from links between pieces. Two words are linked when any of their pieces are.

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
