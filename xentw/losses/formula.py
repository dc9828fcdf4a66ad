"""The loss of one position, and its derivative. Every entry point and backend gets both from here.

With `nll = -lp[y]` and `smooth = -sum(mass * lp)` from a kernel:

    loss = (1 - p[y]) ** focal_gamma * (a * nll + b * smooth) + z_loss * logsumexp ** 2

A convention is a choice of `a`, `b` and `mass`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xentw.kernels import Coefficients, Rows, Statistics
from xentw.kernels.tracing import can_look_at
from xentw.losses.options import LossOptions

_PROBABILITY_FLOOR = 1e-20


class Formula(NamedTuple):
    a: Tensor  # one number a position
    b: Tensor
    mass: Tensor | None  # one number a class; None without smoothing
    scale: float  # 1 / temperature
    normalize: bool  # False for log-probabilities that are taken as given
    focal_gamma: float
    z_loss: float


def build_formula(options: LossOptions, class_weight: Tensor, target_weight: Tensor) -> Formula:
    """`class_weight` is `w`, and `target_weight` is `w[y]`."""
    smoothing, classes = float(options.label_smoothing), class_weight.shape[0]
    confidence, mass = 1 - smoothing, None
    if smoothing > 0:
        if options.smoothing_prior is not None:
            mass = smoothing * _shares_without_pad(options.smoothing_prior.to(class_weight), options.ignore_index)
        elif options.convention == "nonpad":
            each = smoothing / max(classes - _has_pad(classes, options.ignore_index), 1)
            mass = without_pad(torch.full_like(class_weight, each), options.ignore_index)
        elif options.convention == "weighted":
            mass = smoothing * _shares_without_pad(class_weight, options.ignore_index)
        elif options.convention == "fairseq":
            each = smoothing / max(classes - 1, 1)
            confidence, mass = confidence - each, torch.full_like(class_weight, each)
        else:
            mass = smoothing / classes * class_weight
    weighs_whole_position = options.convention in ("nonpad", "fairseq")
    return Formula(
        a=confidence * target_weight,
        b=target_weight if weighs_whole_position else torch.ones_like(target_weight),
        mass=mass,
        scale=1 / float(options.temperature),
        normalize=options.input_kind == "logits" or bool(options.temperature != 1),
        focal_gamma=float(options.focal_gamma),
        z_loss=float(options.z_loss),
    )


def position_loss(formula: Formula, statistics: Statistics) -> Tensor:
    loss = _smoothed_loss(formula, statistics)
    if formula.focal_gamma:
        focus = _miss_to_the(formula.focal_gamma, statistics.nll)
        # The infinite losses go apart, so that autograd never multiplies one by a slope of 0.
        loss = torch.where(loss.isinf(), weigh(focus.detach(), loss), focus * _without_infinities(loss))
    if formula.z_loss:
        loss = loss + formula.z_loss * _logsumexp(formula, statistics) ** 2
    return loss


def position_slopes(formula: Formula, statistics: Statistics) -> tuple[Tensor, Tensor, Tensor | None]:
    """The derivatives of `position_loss` with respect to `nll`, `smooth` and `logsumexp`."""
    a, b, gamma = formula.a, formula.b, formula.focal_gamma
    if gamma:
        focus = _miss_to_the(gamma, statistics.nll)
        focus_slope = gamma * _miss_to_the(gamma - 1, statistics.nll) * (-statistics.nll).exp()
        a, b = focus * a + focus_slope * _without_infinities(_smoothed_loss(formula, statistics)), focus * b
    return a, b, 2 * formula.z_loss * _logsumexp(formula, statistics) if formula.z_loss else None


def gradient_coefficients(rows: Rows, a: Tensor, b: Tensor, z: Tensor | None) -> Coefficients:
    """Carry derivatives with respect to `nll`, `smooth` and `logsumexp` back to the scores."""
    k = a if rows.mass is None else a.addcmul(b, rows.mass.sum())
    if z is not None:
        k = k + z
    return Coefficients(a, b, k) if rows.scale == 1 else Coefficients(a * rows.scale, b * rows.scale, k * rows.scale)


def weigh(weight: Tensor, loss: Tensor) -> Tensor:
    """`weight * loss`, except that a weight of 0 cancels an infinite loss. NaN stays NaN."""
    if can_look_at(loss) and _all_finite(loss):  # the usual case, and much faster than `where`
        return weight * loss
    return weight * torch.where((weight == 0) & loss.isinf(), 0.0, loss)


def floored_log(probabilities: Tensor) -> Tensor:
    """A finite log, with no gradient below the floor. Not by `clamp`, which on XLA turns NaN into its bound."""
    return probabilities.masked_fill(probabilities < _PROBABILITY_FLOOR, _PROBABILITY_FLOOR).log()


def without_pad(vector: Tensor, ignore_index: int | None) -> Tensor:
    """Zero the pad class, if there is one, along the last axis."""
    if _has_pad(vector.shape[-1], ignore_index):
        vector = vector.clone()
        vector[..., ignore_index].zero_()
    return vector


def _has_pad(classes: int, ignore_index: int | None) -> int:
    return 1 if ignore_index is not None and 0 <= ignore_index < classes else 0


def _shares_without_pad(vector: Tensor, ignore_index: int | None) -> Tensor:
    vector = without_pad(vector, ignore_index)
    return vector / vector.sum().clamp(min=torch.finfo(vector.dtype).tiny)


def _smoothed_loss(formula: Formula, statistics: Statistics) -> Tensor:
    if formula.mass is None:
        return weigh(formula.a, statistics.nll)
    if can_look_at(statistics.nll):  # one check for both terms
        loss = (formula.a * statistics.nll).addcmul_(formula.b, statistics.smooth)
        if _all_finite(loss):
            return loss
    return weigh(formula.a, statistics.nll) + weigh(formula.b, statistics.smooth)


def _all_finite(loss: Tensor) -> bool:
    return math.isfinite((loss.detach() if loss.requires_grad else loss).sum())


def _miss_to_the(exponent: float, nll: Tensor) -> Tensor:
    """`(1 - p[y]) ** exponent`, with value and slope 0 at `p[y] = 1`, where a low exponent would give infinity."""
    miss = torch.where(nll > 1, 1 - (-nll).exp(), -torch.expm1(-nll))  # autograd's slope of expm1 is coarse far out
    certain = miss < torch.finfo(miss.dtype).tiny
    return (miss.masked_fill(certain, 1) ** exponent).masked_fill(certain, 0)


def _logsumexp(formula: Formula, statistics: Statistics) -> Tensor:
    return statistics.maximum * formula.scale + statistics.log_sum


def _without_infinities(loss: Tensor) -> Tensor:
    return loss.masked_fill(loss.isinf(), 0)
