"""The loss in plain torch, differentiated by autograd. It is the oracle, and serves what the kernels cannot:

soft targets, float64, double backward, `torch.func` and exporters.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.engine.options import Options
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import capped, class_mass, coefficients, poison, weigh
from xentw.kernels.interface import Rule, arithmetic_dtype
from xentw.kernels.tracing import detached
from xentw.losses.formula import position_loss
from xentw.losses.inputs import Inputs
from xentw.losses.plan import make_pair, make_rule


class Outcome(NamedTuple):
    """A loss, and for each position what the same pass learned. All are 0 at ignored positions."""

    loss: Tensor
    nll: Any = None  # neither weighted nor smoothed
    weight: Any = None  # position_weight * weight[y]
    prediction: Tensor | None = None
    cross_entropy: Tensor | None = None  # of a pair: the sides' own weighted losses, without `1 - alpha`
    divergence: Tensor | None = None  # of a pair: its weighted term, without `alpha`
    second_nll: Tensor | None = None  # of R-Drop


def evaluate(options: Options, inputs: Inputs, dtypes: list[torch.dtype], predict: bool) -> Outcome:
    target, classes, dtype = inputs.target, inputs.classes(), arithmetic_dtype(dtypes[0])
    rule, shares = make_rule(options, classes, dtype, target.device), None
    if target.dim() > 1:  # weigh the loss that each class would have as the target by its share
        every = torch.arange(classes, device=target.device)
        shares = target.masked_fill(arithmetic.slots(every, classes, rule.ignore_index) == classes, 0)
        slot, weights = (shares == 0).all(1) * classes, arithmetic.target_weight(every, classes, rule, dtype)
    else:
        slot = arithmetic.slots(target, classes, rule.ignore_index)
        weights = arithmetic.target_weight(slot, classes, rule, dtype)[:, None]
    ignored, pair = slot == classes, make_pair(options) if len(dtypes) > 1 else None
    raw = [
        _scores(inputs, side, dtypes[side]).to(dtype).masked_fill(ignored[:, None], 0) for side in range(len(dtypes))
    ]
    broken = slot > classes
    for side in raw:
        broken = broken | ((side != side) | (side == math.inf)).any(1)
    sound = poison(broken, dtype)[:, None]

    def own(scores: Tensor) -> tuple[Tensor, Tensor]:
        nlls, smooth, mass, logsumexp = _statistics(scores, rule)
        nlls = nlls if shares is not None else nlls.gather(1, slot.clamp(max=classes - 1)[:, None])
        a, b = coefficients(weights, torch.ones_like(weights), mass, rule)
        losses = position_loss(options, weigh(a, nlls) + weigh(b, smooth), nlls, logsumexp, torch.ones_like(weights))
        losses, nlls = (x[:, 0] if shares is None else weigh(shares, x).sum(1) for x in (losses, nlls))
        return losses.masked_fill(ignored, 0), nlls.masked_fill(ignored, 0)

    first = capped(raw[0] * sound, rule.softcap)
    weight = weights[:, 0] if shares is None else (shares * weights).sum(1)
    loss, nll = own(first)
    outcome = Outcome(loss, nll, weight, raw[0].argmax(1) if predict else None)
    if pair is not None:
        second = capped(raw[1] * sound, rule.softcap if pair.both else 0)
        second_loss, second_nll = own(second) if pair.both else (0, None)
        log_s, log_t = _log_softmax(first, pair.scale)[0], _log_softmax(second, pair.scale)[0]
        whole, divergence = arithmetic.pair_losses(
            loss + second_loss, weight, _kl(log_t, log_s), _kl(log_s, log_t), pair
        )
        outcome = Outcome(whole, nll, weight, outcome.prediction, loss + second_loss, divergence, second_nll)
    return reduced(outcome, inputs, ignored, options.reduction)


def gradients(
    options: Options, inputs: Inputs, dtypes: list[torch.dtype], upstream: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A backward pass for the kernels' forward one, with a graph if gradients are on."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or a tensor that is given twice, or that another is made from, would count twice.
        sides = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in inputs.sides)
        loss = evaluate(options, inputs._replace(sides=sides), dtypes, False).loss
    leaves: Any = [tensor for tensor, want in zip(sides, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(loss, leaves, upstream, create_graph=graph))
    return [next(found) if want else None for want in wanted]


def reduced(outcome: Outcome, inputs: Inputs, ignored: Tensor, reduction: str) -> Outcome:
    """Apply the position weights and the reduction."""
    loss, nll, weight, prediction, own, divergence, second_nll = outcome
    if inputs.position_weight is not None:
        factor = inputs.position_weight.masked_fill(ignored, 0)
        loss, weight = weigh(factor, loss), factor * weight
        if own is not None and divergence is not None:
            own, divergence = weigh(factor, own), weigh(factor, divergence)
    if reduction == "mean":
        loss = arithmetic.mean(loss, weight if inputs.denominator is None else inputs.denominator)[0]
    return Outcome(loss.sum() if reduction == "sum" else loss, nll, weight, prediction, own, divergence, second_nll)


def _scores(inputs: Inputs, side: int, dtype: torch.dtype) -> Tensor:
    values, weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in inputs.sides[3 * side :][:3])
    assert values is not None
    return (values if weight is None else F.linear(values, weight, bias)).reshape(-1, inputs.classes())


def _log_softmax(scores: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """And the logsumexp. The maximum goes first, so that scaling large scores loses nothing."""
    maximum = scores.detach().amax(1, keepdim=True)
    shifted = (scores - maximum) * scale
    log_sum = shifted.exp().sum(1, keepdim=True).log()
    return shifted - log_sum, maximum * scale + log_sum


def _statistics(scores: Tensor, rule: Rule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each class's nll, their sum by mass, the sum of the mass, and the logsumexp."""
    lp, logsumexp = _log_softmax(scores, rule.scale) if rule.normalize else (scores, scores[:, :1])
    mass = class_mass(rule, scores.shape[1], scores)
    smooth = -(lp.masked_fill(mass == 0, 0) * mass).sum(1, keepdim=True) if rule.share else torch.zeros_like(logsumexp)
    return -lp, smooth, mass.sum(), logsumexp


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    gap = (log_p - log_q).masked_fill(p == 0, 0)
    return (torch.where(gap == math.inf, detached(p), p) * gap).sum(1)  # autograd would make NaN of 0 * inf
