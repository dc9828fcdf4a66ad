"""The two kernels of a backend. They know no loss option by name.

With `lp = log_softmax(scores * scale)`, target `y` and a vector `mass` over the classes, for each position:

    statistics:  nll = -lp[y]        smooth = -sum(mass * lp)
    gradient:    k * exp(lp) - a * onehot(y) - b * mass

Every backend keeps these rules:

- A position whose target equals the class count is ignored: its statistics and gradient are 0, whatever its scores.
- Any other target outside the classes, or a NaN among the scores, makes `nll`, `smooth` and the gradient NaN.
- A class with no mass adds nothing to `smooth`, even at -inf.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Rows(NamedTuple):
    scores: Tensor  # groups x positions x classes, with any strides
    target: Tensor  # one contiguous int64 a position
    mass: Tensor | None  # one contiguous number a class; None stands for zeros
    scale: float
    normalize: bool  # False: `scores` is `lp` itself, `scale` is 1, and the gradient has no `k` term


class Statistics(NamedTuple):
    """One number a position. The log of the normaliser is `maximum * scale + log_sum`, kept apart for precision."""

    maximum: Tensor
    log_sum: Tensor
    nll: Tensor
    smooth: Tensor
    best: Tensor  # the first class with the highest score; empty unless asked for


class Coefficients(NamedTuple):
    """One contiguous number a position."""

    a: Tensor
    b: Tensor
    k: Tensor


class Backend(Protocol):
    def statistics(self, rows: Rows, find_best: bool) -> Statistics: ...

    def gradient(self, rows: Rows, maximum: Tensor, log_sum: Tensor, coefficients: Coefficients, out: Tensor) -> None:
        """Write into `out`, which has `gradient_strides`, or is `rows.scores` itself: one group, not planar."""


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_planar(scores: Tensor) -> bool:
    """Whether neighbours in memory are positions of one class, as in N x C x H x W, rather than classes."""
    return scores.stride(1) == 1 and scores.stride(2) != 1


def empty_statistics(target: Tensor, find_best: bool) -> Statistics:
    maximum, log_sum, nll, smooth = (torch.empty_like(target, dtype=torch.float32) for _ in range(4))
    return Statistics(maximum, log_sum, nll, smooth, target.new_empty(target.shape[0] if find_best else 0))


def gradient_strides(scores: Tensor) -> tuple[int, int, int]:
    """A dense layout in the same order as `scores`, so that neither we nor autograd make a transposed copy."""
    _, positions, classes = scores.shape
    return (positions * classes, 1, positions) if is_planar(scores) else (positions * classes, classes, 1)
