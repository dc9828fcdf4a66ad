"""Word alignments from attention."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from xentw.utils.links import Link

Side = Literal["left", "right"]

_NO_LINK = -2  # as in fairseq, -1 is the word of a pad that comes before all words


def get_token_to_word_mapping(tokens: torch.Tensor | Sequence[int], exclude_list: Iterable[int]) -> dict[int, int]:
    """For each position, the number of words up to and including it. Tokens in `exclude_list` are not words.

    >>> get_token_to_word_mapping([1, 7, 8, 2], exclude_list=[1, 2])
    {0: 0, 1: 1, 2: 2, 3: 2}
    """
    excluded = list(exclude_list)
    mapping, words = {}, 0
    for position, token in enumerate(tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens):
        words += token not in excluded
        mapping[position] = words
    return mapping


def extract_hard_alignments(
    attn: torch.Tensor,
    src_tokens: torch.Tensor,
    tgt_tokens: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[list[Link]]:
    """For each sentence of a batch, link every target word to the source word that it attends to most.

    `attn` is batch x target x source. Links are `(source, target)`, counted from 0 over words: pad and `eos` are
    neither linked nor counted. There is one transfer from the device.

    `attention_padding` names the side on which the columns of `attn` are padded, when `src_tokens` may be padded on
    the other. fairseq's LSTM, for one, moves the padding to the right before it attends.
    """
    _check_shapes(attn, src_tokens, tgt_tokens, "batch x target x source")
    if attn.numel() == 0:
        return [[] for _ in range(len(attn))]
    source = _as_attended(src_tokens.to(attn.device), pad, attention_padding)
    target = tgt_tokens.to(attn.device)
    is_source_word = (source != pad) & (source != eos)  # batch x source
    is_linked = (target != pad) & (target != eos) & is_source_word.any(dim=1, keepdim=True)  # batch x target
    columns = torch.where(is_source_word[:, None, :], attn.detach(), -torch.inf).max(dim=2).indices
    source_words = (is_source_word.cumsum(dim=1) - 1).gather(1, columns)
    sentences = torch.where(is_linked, source_words, _NO_LINK).tolist()
    linked = ([word for word in sentence if word != _NO_LINK] for sentence in sentences)
    return [list(zip(words, range(len(words)), strict=True)) for words in linked]


def extract_hard_alignment(
    attn: torch.Tensor,
    src_sent: torch.Tensor,
    tgt_sent: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[Link]:
    """`extract_hard_alignments` for one sentence, whose `attn` is target x source.

    >>> attn = torch.tensor([[0.0, 0.1, 0.3, 0.6], [0.0, 0.0, 0.0, 1.0]])
    >>> extract_hard_alignment(attn, torch.tensor([1, 7, 8, 2]), torch.tensor([9, 2]), pad=1, eos=2)
    [(1, 0)]
    """
    tgt_sent = _target_of(attn, src_sent, tgt_sent, pad)
    return extract_hard_alignments(attn[None], src_sent[None], tgt_sent[None], pad, eos, attention_padding)[0]


def extract_soft_alignment(
    attn: torch.Tensor,
    src_sent: torch.Tensor,
    tgt_sent: torch.Tensor,
    pad: int,
    eos: int,
    attention_padding: Side | None = None,
) -> list[list[str]]:
    """The attention of one sentence without its padding: a row for each target token, `eos` included.

    As in fairseq, the values are strings with six decimals. The arguments are those of `extract_hard_alignment`.
    """
    rows = _target_of(attn, src_sent, tgt_sent, pad).cpu() != pad
    columns = _as_attended(src_sent.cpu(), pad, attention_padding) != pad
    if not columns.any():
        return []
    return [[f"{value:.6f}" for value in row] for row in attn.detach().cpu()[rows][:, columns].tolist()]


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
    _check_shapes(attn, source, target, "target x source")
    return target


def _check_shapes(attn: torch.Tensor, source: torch.Tensor, target: torch.Tensor, axes: str) -> None:
    has_the_axes = attn.dim() == len(axes.split(" x "))
    if not has_the_axes or target.shape != attn.shape[:-1] or source.shape != (*attn.shape[:-2], attn.shape[-1]):
        raise ValueError(
            f"expected attention of shape {axes}, got {tuple(attn.shape)} for a target of shape {tuple(target.shape)}"
            f" and a source of shape {tuple(source.shape)}"
        )
