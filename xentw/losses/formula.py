"""The terms that are not linear in a row's statistics, and their slopes. With `linear` from a kernel:

loss = (1 - p[y]) ** focal_gamma * linear + position_weight * z_loss * logsumexp ** 2
"""

import math

import torch
from torch import Tensor

from xentw.engine.options import Options
from xentw.kernels.arithmetic import weigh
from xentw.kernels.tracing import detached


def is_linear(options: Options) -> bool:
    """Whether a kernel's loss is the whole of it."""
    return not (options.focal_gamma or options.z_loss)


def position_loss(options: Options, loss: Tensor, nll: Tensor, logsumexp: Tensor, position_weight: Tensor) -> Tensor:
    if options.focal_gamma:
        focus = _miss_to_the(options.focal_gamma, nll)
        # The infinite losses go apart, so that autograd never multiplies one by a slope of 0.
        loss = torch.where(loss.abs() == math.inf, weigh(detached(focus), loss), focus * _without_infinities(loss))
    return loss + options.z_loss * position_weight * logsumexp**2 if options.z_loss else loss


def with_terms(options: Options, table: Tensor, position_weight: Tensor) -> Tensor:
    """A kernel's table, with the loss and the gradient's coefficients of `position_loss`."""
    linear, weight, nll, maximum, log_sum, a, b, k = table.unbind()
    logsumexp = maximum / options.temperature + log_sum
    if gamma := options.focal_gamma:
        focus = _miss_to_the(gamma, nll)
        through_focus = gamma * _miss_to_the(gamma - 1, nll) * (-nll).exp() * _without_infinities(linear)
        a, b, k = focus * a + through_focus, focus * b, focus * k + through_focus
    if options.z_loss:
        k = k + 2 * options.z_loss * position_weight * logsumexp
    loss = position_loss(options, linear, nll, logsumexp, position_weight)
    return torch.stack([loss, weight, nll, maximum, log_sum, a, b, k])


def _miss_to_the(exponent: float, nll: Tensor) -> Tensor:
    """`(1 - p[y]) ** exponent`, with value and slope 0 at `p[y] = 1`, where a low exponent would give infinity."""
    miss = torch.where(nll > 1, 1 - (-nll).exp(), -torch.expm1(-nll))  # autograd's slope of expm1 is coarse far out
    certain = miss < torch.finfo(miss.dtype).tiny
    return (miss.masked_fill(certain, 1) ** exponent).masked_fill(certain, 0)


def _without_infinities(loss: Tensor) -> Tensor:
    return loss.masked_fill(loss.abs() == math.inf, 0)
