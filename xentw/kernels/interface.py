"""What a backend computes. It knows no loss option by name.

With `lp = log_softmax(softcap(scores) * scale)`, target `y`, `nll = -lp[y]` and a `mass` on each class:

    loss      = a * nll + b * sum(mass * -lp)
    gradient  = k * exp(lp) - a * onehot(y) - b * mass    with k = a + b * sum(mass), then back through cap and scale

A pair of rows with softmaxes `s` and `t` adds `forward * KL(t, s) + reverse * KL(s, t)`, and to the first's gradient

    forward * (s - t) + reverse * s * (log s - log t - KL(s, t))

Every backend keeps these rules:

- An ignored position has results and gradient 0, whatever its scores and its position weight hold.
- A target outside the classes, a negative weight, or a NaN among the scores makes the loss and the gradient NaN.
- A class with no mass adds nothing, even at -inf, and a weight of 0 cancels an infinite loss.

A *checked target* is the target if that is one of the `C` classes, `C` if it is ignored, and `C + 1` otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from xentw.kernels.tables import (
    ExtraGradientTable,
    LossTable,
    PairTable,
    RowTable,
    ShardPairTable,
    ShardTable,
    SoftmaxTable,
)

if TYPE_CHECKING:
    from xentw.kernels.sample import SampledGradient, SoftmaxGradient, TeacherEntries

NO_INDEX = 2**40 - 2**63  # the `ignore_index` that ignores nothing
MOST_ENTRIES = 1024  # chosen or saved classes a row that Triton's kernels take; each is compared with all the others
REST_ROUNDING = 2.0**-13  # a saved rest that leaves more than this of 1 unexplained is of other entries
SAVED_ROUNDING = 2.0**-6  # by so much a teacher's saved probabilities may miss a sum of 1 through rounding alone
SAVED_EXCESS = 2.0**-4  # a sum that is at most so much over 1 is taken as 1, and a larger one is a fault
SAVED_PADDING = -1000.0  # a saved log-probability of this or less is padding


@dataclass(kw_only=True, slots=True)
class RowFormula:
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
    divides_by_mass: bool  # `b` is divided by the sum of `prior`
    weighs_smoothing: bool  # `b` has `class_weight[y]` beside the position weight


@dataclass(kw_only=True, slots=True)
class PairFormula:
    """loss = own_share * (the rows' own losses) + alpha * weight * (forward * KL(t, s) + reverse * KL(s, t))"""

    scale: float
    forward: float
    reverse: float
    own_share: float
    alpha: float
    symmetric: bool  # the second row is treated as the first is: capped, with a loss of its own and a gradient
    second_softcap: float = 0.0  # a teacher's own, or 0 for none. A symmetric pair has the rows' cap on both
    mixture: float = 0.0  # unless 0, the KLs are of `t` and of `s` against `(1 - mixture) * s + mixture * t`


@dataclass(kw_only=True, slots=True)
class RowStatistics:
    table: RowTable
    checked_target: Tensor
    prediction: Tensor | None = None  # the first class with the highest score


@dataclass(kw_only=True, slots=True)
class ShardStatistics:
    table: ShardTable
    checked_target: Tensor  # among the shard's own classes
    prediction: Tensor | None = None


@dataclass(kw_only=True, slots=True)
class Pair:
    """Two tensors of scores of one shape, each with its classes side by side. Their dtypes may differ.

    A teacher may have just the first few of the classes. The CPU's kernels take neither that nor a `mixture`.
    """

    first: Tensor
    second: Tensor
    formula: PairFormula

    def compared(self) -> Tensor:
        """The first's scores of the classes that the second has."""
        classes = self.second.shape[-1]
        return self.first if self.first.shape[-1] == classes else self.first[..., :classes]

    def second_softcap(self, formula: RowFormula) -> float:
        return formula.softcap if self.formula.symmetric else self.formula.second_softcap


@dataclass(kw_only=True, slots=True)
class GradOutput:
    """The gradient is multiplied by both. None stands for 1."""

    values: Tensor | None = None  # contiguous: one number, or one a position
    factor: Tensor | float | None = None  # one number, as that backend's `mean` gives it or in a tensor


@dataclass(kw_only=True, slots=True)
class Mean:
    value: Tensor
    reciprocal: Tensor | float  # of the divisor


class Backend(Protocol):
    """Scores are [groups x] positions x classes, with any strides. Vectors are contiguous, one number a position.

    With `overwrite`, the scores are the engine's own buffer: positions x classes, with the classes side by side, and
    each row padded to a multiple of 16 bytes. Their memory may be used for the result, and so may the padding.
    """

    def row_statistics(
        self, scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, *, predict: bool
    ) -> RowStatistics: ...

    def shard_statistics(
        self, scores: Tensor, target: Tensor, formula: RowFormula, *, predict: bool
    ) -> ShardStatistics:
        """What can be known of rows from some of their classes."""

    def row_gradient(
        self, scores: Tensor, rows: RowStatistics, formula: RowFormula, grad_output: GradOutput, *, overwrite: bool
    ) -> Tensor:
        """The scores may be some of the classes. A checked target of `C + 1` then stands for one among the others."""

    def pair_statistics(
        self, pair: Pair, rows: RowStatistics, second_rows: RowTable | None, formula: RowFormula
    ) -> PairTable:
        """`second_rows` is given if the pair is symmetric."""

    def shard_pair_statistics(self, pair: Pair, checked_target: Tensor, formula: RowFormula) -> ShardPairTable: ...

    def pair_gradients(
        self,
        pair: Pair,
        rows: RowStatistics,
        second_rows: RowTable | None,
        table: PairTable,
        formula: RowFormula,
        grad_output: GradOutput,
        *,
        overwrite: bool,
    ) -> list[Tensor]:
        """The whole loss's gradient for the first scores, and for the second too if the pair is symmetric.

        A teacher's scores are never overwritten.
        """

    def softmax_statistics(
        self, scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float
    ) -> SoftmaxTable:
        """A softmax apart from the loss's, and its entropy. The scores are positions x classes, side by side.

        A row of nothing but -inf has the entropy 0.
        """

    def extended_gradient(
        self,
        scores: Tensor,
        rows: RowStatistics,
        formula: RowFormula,
        extra: ExtraGradientTable,
        *,
        extra_scale: float,
        overwrite: bool,
    ) -> Tensor:
        """`row_gradient` plus the extra part, in one pass. The tables already hold the upstream gradient.

        The scores are positions x classes, side by side. Where `lq` is above 0 the result may be anything.
        """

    def draw_entries(
        self,
        scores: Tensor,
        gradient: "SoftmaxGradient",
        checked_target: Tensor,
        uniform: Tensor,
        classes: Tensor,
        values: Tensor,
    ) -> None:
        """`sample.py` defines this kernel and the next three."""

    def take_entries(self, scores: Tensor, teacher: "TeacherEntries", classes: Tensor, values: Tensor) -> None: ...

    def sample_product(self, sample: "SampledGradient", weight: Tensor) -> Tensor: ...

    def transposed_sample_products(
        self, sample: "SampledGradient", class_count: int, tables: Sequence[Tensor]
    ) -> list[Tensor]: ...

    def mean(self, losses: LossTable, rows: RowTable, denominator: Tensor | None) -> Mean:
        """The losses' sum over the weights' sum or `denominator`. Over 0, both results are 0, or NaN."""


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
