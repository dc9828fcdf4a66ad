"""Where scores come from, and what a model's scores may be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.engine.call import Side
from xentw.kernels.interface import arithmetic_dtype


@dataclass(frozen=True, eq=False)
class Projection:
    """Stands for the logits `F.linear(hidden, weight, bias)`, which a loss then computes as it needs them.

    Args:
        hidden: (..., width), one row a position.
        weight: (classes, width).
        bias: (classes,), or None.

    >>> import torch
    >>> Projection(torch.ones(2, 3, 8), torch.ones(100, 8)).logits().shape
    torch.Size([2, 3, 100])
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def logits(self) -> Tensor:
        """All of them: (..., classes)."""
        return F.linear(self.hidden, self.weight, self.bias)


class _Entries(NamedTuple):
    classes: Tensor
    log_probs: Tensor


class TopK(_Entries):
    """A saved teacher: each position's likeliest classes. `xentw.top_k` makes one. It unpacks into its first two.

    Args:
        classes: (..., K) integers, which differ within a position.
        log_probs: (..., K), normalised over all classes at the distillation temperature. An entry of -1000 or less is
            padding.
        log_rest: (...), the log of the probability of all other classes. Without it, or where it is too little to
            complete the entries, they share what is left of 1.
        temperature: that of `log_probs`. If it is given, distilling at another raises.

    >>> import torch
    >>> teacher = TopK(classes=torch.tensor([[0, 2]]), log_probs=torch.tensor([[0.6, 0.3]]).log())
    >>> teacher.log_probs.exp().sum()  # the other classes share what is left
    tensor(0.9000)
    """

    log_rest: Tensor | None = None
    temperature: float | None = None

    def __new__(
        cls, classes: Tensor, log_probs: Tensor, log_rest: Tensor | None = None, temperature: float | None = None
    ) -> "TopK":
        top = super().__new__(cls, classes, log_probs)
        top.log_rest = log_rest
        top.temperature = temperature
        return top


Source: TypeAlias = Tensor | Projection  # logits, or what stands for them


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A teacher whose probabilities are the mean of its members', each taken at the distillation temperature."""

    members: Sequence[Source]


Second: TypeAlias = Source | Ensemble | TopK  # a teacher, or R-Drop's second pass


def rows_of(source: Source | Ensemble) -> Tensor:
    """A tensor of the source that has one row a position."""
    if isinstance(source, Ensemble):
        return rows_of(source.members[0])
    return source.hidden if isinstance(source, Projection) else source


def logits_of(side: Side) -> Tensor:
    """All of a side's scores, in plain torch."""
    rows = side.rows.to(side.dtype)
    if side.weight is None:
        return rows
    return F.linear(rows, side.weight.to(side.dtype), None if side.bias is None else side.bias.to(side.dtype))


def mixed(members: Sequence[Side], temperature: float) -> Side:
    """An ensemble as one side, in float32 or better. Over `temperature`, its softmax is the mean of the members'."""
    first, *others = members
    if not others:
        return first
    dtype = arithmetic_dtype(first.dtype)
    total = (logits_of(first).to(dtype) / temperature).log_softmax(-1)
    for member in others:
        total = torch.logaddexp(total, (logits_of(member).to(dtype) / temperature).log_softmax(-1))
    return Side(total * temperature, None, None, dtype)
