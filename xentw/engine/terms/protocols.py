"""The two kinds of term. Each is plain torch, and gives its value and its slopes.

The reference differentiates the value by autograd, and every backend uses the slopes, so the tests compare the two.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(kw_only=True)
class Row:
    """One number a position."""

    loss: Tensor  # before this term
    nll: Tensor
    logsumexp: Tensor  # of the logits over the temperature
    weight: Tensor  # position_weight * weight[y], and 0 where the position is ignored


@dataclass(kw_only=True)
class Coefficients:
    """A row's gradient is `k * softmax - a * onehot(y) - b * mass`.

    So a slope of the loss along `nll` adds to both `a` and `k`, and one along `logsumexp` adds to `k`.
    """

    a: Tensor
    b: Tensor
    k: Tensor


class RowTerm(Protocol):
    """A change to each position's cross entropy that needs only the row's statistics."""

    def loss(self, row: Row) -> Tensor:
        """The loss with this term."""

    def coefficients(self, row: Row, before: Coefficients) -> Coefficients:
        """Those of the loss with this term."""


@dataclass(kw_only=True)
class Distribution:
    """Rows x outcomes, perhaps only some of the outcomes. An impossible or padded one has 0 and -inf."""

    probs: Tensor
    log_probs: Tensor

    @staticmethod
    def of(log_probs: Tensor) -> "Distribution":
        return Distribution(probs=log_probs.exp(), log_probs=log_probs)


@dataclass(kw_only=True)
class KernelShares:
    """`forward * KL(t, s) + reverse * KL(s, t)`, which the kernels compute."""

    forward: float
    reverse: float
    mixture: float = 0.0  # unless 0, both KLs are against `(1 - mixture) * s + mixture * t`


@dataclass(kw_only=True)
class Parts:
    """For each outcome."""

    values: Tensor  # whose sum is the divergence
    slopes: Tensor  # of the value along `log s`. A multiple of `s` may be left out, since the softmax cancels it


class Divergence(Protocol):
    """A sum over outcomes of a function of the student's probability `s` and the teacher's `t`.

    An outcome that both call impossible must add 0, to the value and to the slope, and autograd's derivative of the
    value must be finite there: `(s.log_probs / 2).exp()` is, where `s.probs.sqrt()` is not.
    """

    kernel_shares: KernelShares | None  # None, unless it is such a sum of KLs

    def parts(self, s: Distribution, t: Distribution) -> Parts:
        """In new tensors, of the distributions' shape."""
