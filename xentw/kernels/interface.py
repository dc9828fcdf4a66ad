"""What a backend computes. It knows no loss option by name.

With `lp = log_softmax(softcap(scores) * scale)`, target `y`, `nll = -lp[y]` and a `mass` on each class:

    loss      = a * nll + b * sum(mass * -lp)
    gradient  = k * exp(lp) - a * onehot(y) - b * mass    with k = a + b * sum(mass), then back through cap and scale

A pair of rows with softmaxes `s` and `t` adds `forward * KL(t, s) + reverse * KL(s, t)`, and to the first's gradient

    forward * (s - t) + reverse * s * (log s - log t - KL(s, t))

Every backend keeps these rules:

- An ignored position has results and gradient 0, whatever its scores and its position weight hold.
- A target outside the classes, or a NaN among the scores, makes the loss, `nll` and the gradient NaN.
- A class with no mass adds nothing, even at -inf, and a weight of 0 cancels an infinite loss.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

NO_INDEX = 2**40 - 2**63  # the `ignore_index` that ignores nothing

# The lines of a table, each one number a position. The log of the normaliser is MAXIMUM * scale + LOG_SUM, kept apart
# for precision.
LOSS, WEIGHT, NLL, MAXIMUM, LOG_SUM, A, B, K = range(LINES := 8)
# A partial table has instead the target's distance below the maximum (0 if it is elsewhere), the sum of mass times
# distance, and the sum of mass.
DISTANCE, SPREAD, MASS = NLL, B, K
# A pair's table has LOSS (the whole), the first row's MAXIMUM and LOG_SUM at the pair's scale, and these. In a partial
# one, FORWARD is the mean under `t` of the first's distance less the second's, and REVERSE the opposite under `s`.
DIVERGENCE, FORWARD, REVERSE, SECOND_MAXIMUM, SECOND_LOG_SUM = 1, 2, 5, 6, 7


class Rule(NamedTuple):
    """How a position's `a`, `b` and `mass` follow from its target. Tensors are contiguous, one number a class."""

    class_weight: Tensor | None  # a = confidence * class_weight[y] * position weight
    prior: Tensor | None  # mass = share * prior, and 0 at `pad`; None stands for ones
    ignore_index: int
    pad: int  # negative for none
    confidence: float
    share: float
    scale: float
    softcap: float  # 0 for none
    normalize: bool  # False: `scores` is `lp` itself, `scale` is 1, and the gradient has no `k` term
    relative: bool  # `b` is divided by the sum of `prior`
    weighted: bool  # `b` has `class_weight[y]` beside the position weight
    partial: bool = False  # the scores are one shard of the classes: stop before the loss


class Pair(NamedTuple):
    """loss = gain * (the rows' own losses) + alpha * weight * (forward * KL(t, s) + reverse * KL(s, t))"""

    scale: float
    forward: float
    reverse: float
    gain: float
    alpha: float
    both: bool  # the second row is treated as the first is: capped, with a loss of its own and a gradient


class Measures(NamedTuple):
    """What the forward pass learns, and all that the backward pass needs beside the scores. Positions come last."""

    table: Tensor
    slot: Tensor  # the target; the class count if it is ignored, and one more if it is not among the classes
    best: Tensor | None = None  # the first class with the highest score
    second_table: Tensor | None = None
    pair_table: Tensor | None = None

    @property
    def whole_table(self) -> Tensor:
        """The one whose LOSS is the whole loss."""
        return self.table if self.pair_table is None else self.pair_table


class Upstream(NamedTuple):
    """The gradient is multiplied by both. None stands for 1."""

    each: Tensor | None  # one contiguous number, or one a position
    factor: Tensor | float | None  # one number, as that backend's `mean` gives it or in a tensor


class Backend(Protocol):
    """Scores are [groups x] positions x classes, with any strides. Vectors are contiguous, one number a position."""

    def statistics(
        self, scores: Tensor, target: Tensor, position_weight: Tensor | None, rule: Rule, predict: bool
    ) -> Measures: ...

    def gradient(self, scores: Tensor, measures: Measures, rule: Rule, upstream: Upstream, overwrite: bool) -> Tensor:
        """With `overwrite`, `scores` is one group that is not planar, and its memory may be used for the result."""

    def pair_statistics(self, first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair) -> Tensor:
        """The pair's table. The scores of a pair have their classes side by side."""

    def pair_gradients(
        self, first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair, upstream: Upstream,
        overwrite: bool,
    ) -> list[Tensor]:  # fmt: skip
        """The whole gradient of the first and, with `pair.both`, of the second."""

    def mean(self, measures: Measures, denominator: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """The losses' sum over the weights' sum or `denominator`, and one over that. Over 0, both are 0, or NaN."""


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_planar(scores: Tensor) -> bool:
    """Whether neighbours in memory are positions of one class, as in N x C x H x W, rather than classes."""
    strides = scores.stride()
    return strides[-2] == 1 and strides[-1] != 1


def gradient_strides(shape: torch.Size, planar: bool) -> tuple[int, ...]:
    """A dense layout in the scores' own order, so that neither we nor autograd make a transposed copy."""
    positions, classes = shape[-2], shape[-1]
    return ((positions * classes, 1, positions) if planar else (positions * classes, classes, 1))[-len(shape) :]
