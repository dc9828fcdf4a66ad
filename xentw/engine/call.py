"""The records of a call: what is asked for, and the tensors that its scores come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from xentw.engine.options import Options

Plan = Literal["measure", "keep", "accumulate", "recompute", "sample"]
Rows = slice | Tensor  # some of a call's positions
FlatTensors = Sequence[Tensor | None]  # the rows, the weight and the bias of each side in turn


@dataclass(kw_only=True)
class Comparison:
    """How scores are compared with second ones: a teacher's, as `xentw.distillation_loss` describes, or R-Drop's."""

    alpha: float = 0.5
    divergence: str = "forward_kl"
    jsd_beta: float = 0.5
    temperature: float = 1.0
    teacher_softcap: float | None = None
    shared_classes: bool = False  # admit a teacher of more or fewer classes, and compare those that both have
    # R-Drop: the mean of both KLs, at the call's own temperature. The second side has a loss and a gradient too.
    symmetric: bool = False
    with_cross_entropy: bool = True  # False leaves the divergence alone

    def own_share(self) -> float:
        """The factor of the cross entropy."""
        if not self.with_cross_entropy:
            return 0.0
        return 1.0 if self.symmetric else 1 - self.alpha


@dataclass(kw_only=True)
class ClassShard:
    """One rank's classes, in a call with DTensors."""

    groups: list[ProcessGroup]  # over which the classes are spread; perhaps none
    first: int  # this rank's first class
    all_classes: int  # of all ranks
    widest: int  # the most that any rank has


@dataclass(kw_only=True)
class Call(Options):
    """All of a call but its scores. A public function makes one, and the engine fills in the rest as it goes."""

    target: Tensor  # once arranged: int64, one a position; or positions x classes of shares
    dim: int | None = None
    position_weight: Tensor | None = None  # once arranged: one a position
    denominator: float | Tensor | None = None
    comparison: Comparison | None = None
    gives_scores: bool = False  # in place of a loss, the log-probabilities of the classes in `target`
    details: bool = False  # also give what the same pass learns about each position
    predict: bool = False
    entropy: bool = False
    shard: ClassShard | None = None

    # Set by `arrange`.
    positions: tuple[int, ...] = ()  # their shape, as the caller has them
    classes: int = 0  # on this rank
    all_classes: int = 0
    compared_classes: int = 0  # the first so many are compared with the second side's
    dtype: torch.dtype = torch.float32  # of the first side's scores
    loss_dtype: torch.dtype = torch.float32  # of the arithmetic: float32, or float64 for float64 scores
    divisor: Tensor | None = None  # `denominator`, on the device
    chosen: Tensor | None = None  # positions x K, if the call gives scores
    top_classes: Tensor | None = None  # positions x K, of a teacher that is a `TopK`
    top_log_probs: Tensor | None = None
    top_log_rest: Tensor | None = None  # one a position, if it is known
    is_fused: bool = False  # a side is a projection, or an ensemble is to be mixed
    is_spread: bool = False  # other ranks have other classes
    shares_head: bool = False  # both sides have one weight and bias, and the first gets their whole gradient
    wants_gradients: bool = False

    # Set by `choose_route`, which also resolves the backend "auto".
    may_read_values: bool = False  # at no cost: to raise for a bad one, and to skip ignored rows
    may_wait: bool = False  # a large call may sync once, to find the ignored rows
    may_keep_logits: bool = False  # logits may be kept for the backward pass to overwrite

    uniforms: Tensor | None = None  # the random numbers of a sampled gradient, which `entry.py` draws

    # Set by `plans.choose`, for a fused call only.
    plan: Plan = "measure"
    kept: Tensor | None = None  # the positions that are projected; None for all
    projected: int = 0  # how many they are
    projects_ignored: bool = False  # some of those may be ignored


@dataclass
class Side:
    """Where scores come from: `rows` are the logits, or with a `weight` the hidden states. The classes come last.

    A call has a first side, and perhaps a second. An ensemble's members are the sides after the first.
    """

    rows: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype  # of the scores, which under autocast is not that of the tensors
    wants_rows: bool = False  # which of the three get a gradient
    wants_weight: bool = False
    wants_bias: bool = False


@dataclass
class SideGradients:
    """The gradients of a side's tensors, or None where none is wanted."""

    rows: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
