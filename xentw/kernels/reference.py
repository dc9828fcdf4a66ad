"""The kernels in plain torch: any device and dtype, static shapes, no host sync, and double backward."""

import math

import torch
from torch import Tensor

from xentw.kernels.interface import Coefficients, Rows, Statistics, arithmetic_dtype


def log_probabilities(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """`lp` (positions x classes), and the maximum and log-sum of each position."""
    classes = rows.scores.shape[2]
    scores = rows.scores.flatten(0, 1).to(arithmetic_dtype(rows.scores.dtype))
    scores = torch.where((rows.target == classes)[:, None], 0.0, scores)
    # A product, not a `where`, so that the NaN reaches the gradient too.
    broken = (rows.target < 0) | (rows.target > classes) | (scores != scores).any(1)
    poison = torch.ones_like(broken, dtype=scores.dtype).masked_fill(broken, math.nan)
    scores = scores * poison[:, None]
    if not rows.normalize:
        return scores, poison * 0, poison * 0
    maximum = scores.detach().amax(1)
    shifted = (scores - maximum[:, None]) * rows.scale
    log_sum = shifted.exp().sum(1).log()
    return shifted - log_sum[:, None], maximum, log_sum


def smoothing_term(lp: Tensor, mass: Tensor | None) -> Tensor:
    if mass is None:
        return lp.new_zeros(lp.shape[0])
    return -(torch.where(mass == 0, 0.0, lp) * mass).sum(1)


def statistics(rows: Rows, find_best: bool) -> Statistics:
    classes = rows.scores.shape[2]
    lp, maximum, log_sum = log_probabilities(rows)
    nll = -lp.gather(1, rows.target.clamp(0, classes - 1)[:, None]).squeeze(1)
    ignored = rows.target == classes
    terms = [torch.where(ignored, 0.0, term) for term in (maximum, log_sum, nll, smoothing_term(lp, rows.mass))]
    best = rows.scores.detach().argmax(2).flatten().masked_fill(ignored, 0) if find_best else rows.target[:0]
    return Statistics(terms[0], terms[1], terms[2], terms[3], best)


def gradient(rows: Rows, maximum: Tensor, log_sum: Tensor, coefficients: Coefficients, out: Tensor) -> None:
    classes = rows.scores.shape[2]
    a, b, k, maximum, log_sum, target = (vector[:, None] for vector in (*coefficients, maximum, log_sum, rows.target))
    result = log_sum * 0 - torch.where(torch.arange(classes, device=out.device) == target, a, 0.0)
    if rows.normalize:
        result = result + k * ((rows.scores.flatten(0, 1) - maximum) * rows.scale - log_sum).exp()
    if rows.mass is not None:
        result = result - b * rows.mass
    out.copy_(torch.where(target == classes, 0.0, result).view(out.shape))
