"""The records of a call: as it is requested, and as the engine takes it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from xentw.engine.options import Options
from xentw.engine.sources import Ensemble, Pairing, Projection, Source, TopK


@dataclass(kw_only=True)
class Request:
    """What a public function was given. Nothing has been checked."""

    options: Options
    input: Source
    target: Tensor | None = None  # only distillation and `chosen` may leave it out
    dim: int | None = None
    position_weight: Tensor | None = None
    denominator: float | Tensor | None = None
    pairing: Pairing | None = None
    chosen: Tensor | None = None  # in place of a loss, give the log-probabilities of these classes
    predict: bool = False
    entropy: bool = False


@dataclass(kw_only=True)
class Comparison:
    """A pairing, less its tensors."""

    symmetric: bool  # R-Drop: the mean of both KLs, and the second source has a cross entropy and a gradient too
    alpha: float
    pair_temperature: float
    compared_classes: int  # the first so many of the first source's
    divergence: str = "forward_kl"  # from a teacher
    divergence_parameter: float = 0.0

    def own_share(self) -> float:
        """What multiplies the cross entropy."""
        return 1.0 if self.symmetric else 1 - self.alpha


@dataclass(kw_only=True)
class ClassShard:
    """One rank's classes, in a call with DTensors."""

    groups: list[ProcessGroup]  # over which the classes are spread; perhaps none
    first: int  # this rank's first class
    all_classes: int  # of all ranks
    widest: int  # the most that any rank has


@dataclass(kw_only=True, frozen=True)
class Wanted:
    """Which tensors of a source get a gradient."""

    rows: bool = False  # the logits or the hidden states
    weight: bool = False
    bias: bool = False

    def any(self) -> bool:
        return self.rows or self.weight or self.bias


NOTHING = Wanted()
ROWS_ONLY = Wanted(rows=True)


@dataclass(kw_only=True)
class Call:
    """A checked request, with its positions flattened. It is small enough to keep until the backward pass."""

    options: Options
    classes: int  # on this rank
    target: Tensor  # int64, one a position; or positions x classes of shares
    position_weight: Tensor | None
    denominator: Tensor | None
    dtype: torch.dtype  # of the first source's scores
    wanted: Wanted
    second_wanted: Wanted
    predict: bool
    entropy: bool
    comparison: Comparison | None = None
    second_dtype: torch.dtype | None = None
    shares_head: bool = False  # both sources have one weight and bias, and the first gets their whole gradient
    top_k: TopK | None = None  # positions x K
    chosen: Tensor | None = None  # positions x K
    shard: ClassShard | None = None

    def wants_gradients(self) -> bool:
        return self.wanted.any() or self.second_wanted.any()

    def spread_classes(self) -> ClassShard | None:
        """The shard, if other ranks have other classes."""
        return self.shard if self.shard is not None and self.shard.groups else None


@dataclass
class Sources:
    """A call's large tensors, with the classes last. Autograd must be the one to save them."""

    first: Source
    second: Source | Ensemble | None = None

    def is_fused(self) -> bool:
        """Whether some scores have yet to be computed."""
        return isinstance(self.first, Projection) or isinstance(self.second, (Projection, Ensemble))


@dataclass(kw_only=True)
class SourceGradients:
    rows: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass
class CallGradients:
    first: SourceGradients
    second: SourceGradients | None = None
