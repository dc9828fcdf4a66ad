"""Word alignments from attention."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from xentw.utils.links import Link

Side = Literal["left", "right"]

_NO_LINK = -2  # as in fairseq, -1 is the word of a pad that comes before all words


def get_token_to_word_mapping(tokens: torch.Tensor | Sequence[int], exclude_list: Iterable[int]) -> dict[int, int]:
    """For each position, the number of words up to and including it.

    Args:
        tokens: one sentence's indices, of shape `(length,)`.
        exclude_list: the indices that are not words, such as pad and `</s>`.

    Example:
        >>> get_token_to_word_mapping([1, 7, 8, 2], exclude_list=[1, 2])
        {0: 0, 1: 1, 2: 2, 3: 2}
    """
    excluded = list(exclude_list)
    indices = tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens
    return dict(enumerate(itertools.accumulate(int(token not in excluded) for token in indices)))


def extract_hard_alignments(
    attn: torch.Tensor,
    src_tokens: torch.Tensor,
    tgt_tokens: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[list[Link]]:
    """For each sentence of a batch, link every target word to the source word that it attends to most.

    There is one transfer from the device.

    Args:
        attn: attention weights, of shape `(batch, target, source)`.
        src_tokens: source indices, of shape `(batch, source)`.
        tgt_tokens: target indices, of shape `(batch, target)`.
        pad: the index of padding, which is neither linked nor counted.
        eos: the index of `</s>`, likewise.
        attention_padding: the side on which the columns of `attn` are padded, when `src_tokens` may be padded on the
            other. fairseq's LSTM, for one, moves the padding to the right before it attends.

    Returns:
        For each sentence, its links `(source word, target word)`, counted from 0.

    Example:
        >>> attn = torch.tensor([[[0.2, 0.7, 0.1], [0.8, 0.1, 0.1]], [[0.0, 0.4, 0.6], [0.0, 0.0, 1.0]]])
        >>> source = torch.tensor([[7, 8, 2], [1, 7, 2]])
        >>> target = torch.tensor([[9, 5], [9, 2]])
        >>> extract_hard_alignments(attn, source, target, pad=1, eos=2)
        [[(1, 0), (0, 1)], [(0, 0)]]
    """
    _check_shapes(attn, src_tokens, tgt_tokens, axes=("batch", "target", "source"))
    if attn.numel() == 0:
        return [[] for _ in range(len(attn))]
    source = _as_attended(src_tokens.to(attn.device), pad, attention_padding)
    target = tgt_tokens.to(attn.device)

    is_source_word = (source != pad) & (source != eos)  # batch x source
    is_target_word = (target != pad) & (target != eos)  # batch x target
    is_linked = is_target_word & is_source_word.any(dim=1, keepdim=True)
    attention_to_words = torch.where(is_source_word[:, None, :], attn.detach(), -torch.inf)
    best_columns = attention_to_words.max(dim=2).indices  # batch x target
    word_of_column = is_source_word.cumsum(dim=1) - 1  # batch x source
    best_words = torch.where(is_linked, word_of_column.gather(1, best_columns), _NO_LINK)

    alignments = []
    for sentence in best_words.tolist():
        source_words = [word for word in sentence if word != _NO_LINK]
        alignments.append([(source_word, target_word) for target_word, source_word in enumerate(source_words)])
    return alignments


def extract_hard_alignment(
    attn: torch.Tensor,
    src_sent: torch.Tensor,
    tgt_sent: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[Link]:
    """Link every target word of one sentence to the source word that it attends to most.

    Args:
        attn: attention weights, of shape `(target, source)`.
        src_sent: source indices, of shape `(source,)`.
        tgt_sent: target indices, of shape `(target,)`. Any further ones must be padding.
        pad: the index of padding, which is neither linked nor counted.
        eos: the index of `</s>`, likewise.
        attention_padding: as in `extract_hard_alignments`.

    Returns:
        The links `(source word, target word)`, counted from 0.

    Example:
        >>> attn = torch.tensor([[0.0, 0.1, 0.3, 0.6], [0.0, 0.0, 0.0, 1.0]])
        >>> extract_hard_alignment(attn, torch.tensor([1, 7, 8, 2]), torch.tensor([9, 2]), pad=1, eos=2)
        [(1, 0)]
    """
    target = _target_of(attn, src_sent, tgt_sent, pad)
    (links,) = extract_hard_alignments(attn[None], src_sent[None], target[None], pad, eos, attention_padding)
    return links


def extract_soft_alignment(
    attn: torch.Tensor,
    src_sent: torch.Tensor,
    tgt_sent: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[list[str]]:
    """The attention of one sentence without its padding.

    Args:
        attn: attention weights, of shape `(target, source)`.
        src_sent: source indices, of shape `(source,)`.
        tgt_sent: target indices, of shape `(target,)`. Any further ones must be padding.
        pad: the index of padding, whose rows and columns are left out.
        eos: the index of `</s>`. As in fairseq, its row and its column stay.
        attention_padding: as in `extract_hard_alignments`.

    Returns:
        A row for each target token. As in fairseq, the values are strings with six decimals.

    Example:
        >>> attn = torch.tensor([[0.0, 0.75, 0.25], [0.0, 0.5, 0.5]])
        >>> extract_soft_alignment(attn, torch.tensor([1, 7, 2]), torch.tensor([2, 1]), pad=1, eos=2)
        [['0.750000', '0.250000']]
    """
    rows = _target_of(attn, src_sent, tgt_sent, pad).cpu() != pad
    columns = _as_attended(src_sent.cpu(), pad, attention_padding) != pad
    if not columns.any():
        return []
    unpadded = attn.detach().cpu()[rows][:, columns]
    return [[f"{value:.6f}" for value in row] for row in unpadded.tolist()]


def _as_attended(source: torch.Tensor, pad: int, side: Side | None) -> torch.Tensor:
    """The source tokens in the order of the attention's columns."""
    if side is None:
        return source
    if side not in ("left", "right"):
        raise ValueError(f"attention_padding must be 'left', 'right' or None, got {side!r}")
    goes_last = source == pad if side == "right" else source != pad
    return source.gather(-1, goes_last.int().argsort(dim=-1, stable=True))


def _target_of(attn: torch.Tensor, source: torch.Tensor, target: torch.Tensor, pad: int) -> torch.Tensor:
    """One sentence's target, without the trailing pads for which a generator's attention has no rows."""
    if attn.dim() == 2 and target.dim() == 1 and (target[len(attn) :] == pad).all():
        target = target[: len(attn)]
    _check_shapes(attn, source, target, axes=("target", "source"))
    return target


def _check_shapes(attn: torch.Tensor, source: torch.Tensor, target: torch.Tensor, axes: Sequence[str]) -> None:
    if attn.dim() == len(axes):
        *batch, target_length, source_length = attn.shape
        if target.shape == (*batch, target_length) and source.shape == (*batch, source_length):
            return
    raise ValueError(
        f"expected attention of shape {' x '.join(axes)}, got {tuple(attn.shape)} for a target of shape"
        f" {tuple(target.shape)} and a source of shape {tuple(source.shape)}"
    )
