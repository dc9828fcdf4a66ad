"""Focal loss (Lin et al., 2017): the loss times `(1 - p[y]) ** gamma`."""

import math

import torch
from torch import Tensor

from xentw._compat.torch import detached
from xentw.engine.terms.protocols import Coefficients, Row
from xentw.kernels.arithmetic import weigh


class Focal:
    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def loss(self, row: Row) -> Tensor:
        focus = _miss_to_the(self.gamma, row.nll)
        # The infinite losses go apart, so that autograd never multiplies one by a slope of 0.
        is_infinite = row.loss.abs() == math.inf
        return torch.where(is_infinite, weigh(detached(focus), row.loss), focus * _without_infinities(row.loss))

    def coefficients(self, row: Row, before: Coefficients) -> Coefficients:
        focus = _miss_to_the(self.gamma, row.nll)
        focus_slope = self.gamma * _miss_to_the(self.gamma - 1, row.nll) * (-row.nll).exp()
        along_nll = focus_slope * _without_infinities(row.loss)
        return Coefficients(a=focus * before.a + along_nll, b=focus * before.b, k=focus * before.k + along_nll)


def _miss_to_the(exponent: float, nll: Tensor) -> Tensor:
    """`(1 - p[y]) ** exponent`, with value and slope 0 at `p[y] = 1`, where a low exponent would give infinity."""
    miss = torch.where(nll > 1, 1 - (-nll).exp(), -torch.expm1(-nll))  # autograd's slope of expm1 is coarse far out
    certain = miss < torch.finfo(miss.dtype).tiny
    return (miss.masked_fill(certain, 1) ** exponent).masked_fill(certain, 0)


def _without_infinities(loss: Tensor) -> Tensor:
    return loss.masked_fill(loss.abs() == math.inf, 0)
