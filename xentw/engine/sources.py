"""Where scores come from, and what a model's scores may be compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor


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
        log_rest: (...), the log of the probability of all other classes. Without it they share what is left of 1.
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


Logits: TypeAlias = Tensor
Source: TypeAlias = Logits | Projection


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A teacher whose probabilities are the mean of its members', each taken at the distillation temperature."""

    members: Sequence[Source]


@dataclass(kw_only=True)
class Distillation:
    """The settings are those of `xentw.distillation_loss`."""

    teacher: Source | Ensemble | TopK
    alpha: float = 0.5
    divergence: str = "forward_kl"
    temperature: float = 1.0
    jsd_beta: float = 0.5
    shared_classes: bool = False  # admit a teacher of more or fewer classes, and compare those that both have


@dataclass(kw_only=True)
class RDrop:
    second: Source
    alpha: float = 1.0


Pairing: TypeAlias = Distillation | RDrop


def rows_of(source: Source | Ensemble) -> Tensor:
    """A tensor of the source that has one row a position."""
    if isinstance(source, Ensemble):
        return rows_of(source.members[0])
    return source.hidden if isinstance(source, Projection) else source


def count_classes(source: Source | Ensemble) -> int:
    """Of a source whose classes come last."""
    if isinstance(source, Ensemble):
        return count_classes(source.members[0])
    return source.weight.shape[0] if isinstance(source, Projection) else source.shape[-1]


def tensors_of(source: Source | Ensemble | TopK | None) -> list[Tensor]:
    """For a question about them all, such as whether any is on another device."""
    if isinstance(source, Tensor):
        return [source]
    if isinstance(source, Projection):
        return [tensor for tensor in (source.hidden, source.weight, source.bias) if tensor is not None]
    if isinstance(source, Ensemble):
        return [tensor for member in source.members for tensor in tensors_of(member)]
    if isinstance(source, TopK):
        return [source.classes, source.log_probs]
    return []


def mapped(change: Callable[[Tensor], Tensor], source: Source) -> Source:
    """The source, with each of its tensors changed."""
    if not isinstance(source, Projection):
        return change(source)
    bias = None if source.bias is None else change(source.bias)
    return Projection(change(source.hidden), change(source.weight), bias)


def some_classes(source: Source, classes: slice) -> Source:
    """Views of a source whose classes come last."""
    if classes.start == 0 and classes.stop >= count_classes(source):
        return source
    if not isinstance(source, Projection):
        return source[..., classes]
    bias = None if source.bias is None else source.bias[classes]
    return Projection(source.hidden, source.weight[classes], bias)


def mixed_logits(ensemble: Ensemble, temperature: float) -> Tensor:
    """Positions x classes, in float32 or better. Over `temperature`, their softmax is the mean of the members'."""
    total = None
    for member in ensemble.members:
        logits = member.logits() if isinstance(member, Projection) else member
        logits = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32))
        log_probs = (logits / temperature).log_softmax(1)
        total = log_probs if total is None else torch.logaddexp(total, log_probs)
    assert total is not None
    return total * temperature
