"""Every call in plain torch, differentiated by autograd.

It serves what the kernels cannot: soft targets, float64, double backward, `torch.func` and exporters. It shares its
coefficients and terms with the backends, so it is no independent check of them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives.objective import row_formula, row_terms
from xentw.engine.objectives.saved_teacher import with_the_others
from xentw.engine.outcome import LossOutput, weighted_and_reduced
from xentw.engine.sources import TopK, logits_of, mixed
from xentw.engine.terms import make_divergence
from xentw.engine.terms.kullback_leibler import relative_entropies
from xentw.engine.terms.protocols import Distribution, Row
from xentw.engine.values import faults_of
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import capped, class_mass, coefficients, poison, weigh
from xentw.kernels.interface import SAVED_PADDING, RowFormula, arithmetic_dtype


@dataclass(kw_only=True)
class _Targets:
    """With soft targets, each class has the loss that it would have as the target, and counts by its share."""

    checked: Tensor
    ignored: Tensor
    weights: Tensor  # of the target, as a column; or of each class
    shares: Tensor | None = None

    def pick(self, by_class: Tensor) -> Tensor:
        if self.shares is not None:
            return by_class
        return by_class.gather(1, self.checked.clamp(max=by_class.shape[1] - 1)[:, None])

    def merge(self, picked: Tensor) -> Tensor:
        merged = picked[:, 0] if self.shares is None else weigh(self.shares, picked).sum(1)
        return merged.masked_fill(self.ignored, 0)


def evaluate(call: Call, sides: list[Side]) -> LossOutput:
    if call.chosen is not None:
        lines = _token_scores(call, call.chosen, sides[0])
        return LossOutput(lines, torch.zeros_like(lines[0]), torch.zeros_like(lines[0]))
    formula, comparison = row_formula(call), call.comparison
    targets = _targets(call, formula)
    raw_first, raw_second = _scores(sides[0], targets.ignored), None
    broken = (targets.checked > call.classes) | _overflowed(raw_first)
    if comparison is not None and len(sides) > 1:
        raw_second = _scores(mixed(sides[1:], comparison.temperature), targets.ignored)
        broken = broken | _overflowed(raw_second)
    if call.top_classes is not None and call.top_log_probs is not None:
        faults = faults_of(call.top_classes, call.top_log_probs, call.classes)
        broken = broken | (torch.stack(list(faults.values())).any(0) & ~targets.ignored)
    weight = targets.weights[:, 0] if targets.shares is None else (targets.shares * targets.weights).sum(1)
    sound = poison(broken | (weight < 0), call.loss_dtype)[:, None]

    first = capped(raw_first * sound, formula.softcap)
    loss, nll = _cross_entropy(call, formula, first, targets)
    prediction = raw_first.argmax(1) if call.predict else None
    entropy = _entropy(_log_softmax(first, formula.scale)).masked_fill(targets.ignored, 0) if call.entropy else None
    if comparison is None:
        return weighted_and_reduced(LossOutput(loss, nll, weight, prediction, entropy), call, targets.ignored)

    cross_entropy, second_nll = loss, None
    if comparison.symmetric:
        assert raw_second is not None
        second = capped(raw_second * sound, formula.softcap)
        second_loss, second_nll = _cross_entropy(call, formula, second, targets)
        cross_entropy = loss + second_loss
        log_p, log_q = _log_softmax(first, formula.scale), _log_softmax(second, formula.scale)
        divergence = 0.5 * _kl(log_q, log_p) + 0.5 * _kl(log_p, log_q)
    else:
        divergence = _from_teacher(call, first, None if raw_second is None else raw_second * sound, targets.ignored)
    divergence = weigh(weight, divergence)
    loss = weigh(comparison.own_share(), cross_entropy) + weigh(comparison.alpha, divergence)
    output = LossOutput(loss, nll, weight, prediction, entropy, cross_entropy, divergence, second_nll)
    return weighted_and_reduced(output, call, targets.ignored)


def gradients(call: Call, sides: list[Side], upstream: Tensor) -> FlatTensors:
    """A backward pass for the kernels' forward one, with a graph if gradients are on."""
    if call.gradient_samples is not None:
        raise RuntimeError("gradient_samples has no double backward or batched gradients: a draw has no derivative")
    if call.is_spread:
        raise RuntimeError("a loss over shards of the classes has no double backward: gather the logits first")
    makes_a_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or a tensor that is given twice, or that another is made from, would count twice.
        aliases = [
            Side(side.rows.view_as(side.rows), _alias(side.weight), _alias(side.bias), side.dtype) for side in sides
        ]
        result = evaluate(call, aliases).loss
    tensors = [tensor for side in aliases for tensor in (side.rows, side.weight, side.bias)]
    wanted = [wants for side in sides for wants in (side.wants_rows, side.wants_weight, side.wants_bias)]
    leaves = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted and tensor is not None]
    found = iter(torch.autograd.grad(result, leaves, upstream, create_graph=makes_a_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _alias(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.view_as(tensor)


def _token_scores(call: Call, chosen: Tensor, side: Side) -> Tensor:
    """A line of log-probabilities for each chosen class, one of logsumexps, and then perhaps one of entropies."""
    formula = row_formula(call)
    chosen = arithmetic.check_targets(chosen, call.classes, formula.ignore_index)
    ignored = (chosen == call.classes).all(1)
    raw = _scores(side, ignored)
    sound = poison((chosen > call.classes).any(1) | _overflowed(raw), raw.dtype)
    log_probs, logsumexp = _normalised(capped(raw * sound[:, None], formula.softcap), formula.scale)
    picked = log_probs.gather(1, chosen.clamp(max=call.classes - 1)).masked_fill(chosen == call.classes, 0)
    lines = [picked.T, logsumexp.T.masked_fill(ignored, 0)]
    if call.entropy:
        lines.append(_entropy(log_probs).masked_fill(ignored, 0)[None])
    return torch.cat(lines)


def _targets(call: Call, formula: RowFormula) -> _Targets:
    target, classes, dtype = call.target, call.classes, call.loss_dtype
    if target.dim() == 1:
        checked = arithmetic.check_targets(target, classes, formula.ignore_index)
        weights = arithmetic.target_weight(checked, classes, formula, dtype)[:, None]
        return _Targets(checked=checked, ignored=checked == classes, weights=weights)
    every_class = torch.arange(classes, device=target.device)
    shares = target.masked_fill(arithmetic.check_targets(every_class, classes, formula.ignore_index) == classes, 0)
    ignored = (shares == 0).all(1)
    weights = arithmetic.target_weight(every_class, classes, formula, dtype)
    return _Targets(checked=torch.where(ignored, classes, 0), ignored=ignored, weights=weights, shares=shares)


def _scores(side: Side, ignored: Tensor) -> Tensor:
    """Positions x classes in float32 or better, and 0 where ignored."""
    if side.weight is not None:  # A NaN in an ignored row would reach the weight's gradient.
        side = Side(side.rows.masked_fill(ignored[:, None], 0), side.weight, side.bias, side.dtype)
    scores = logits_of(side)
    return scores.reshape(-1, scores.shape[-1]).to(arithmetic_dtype(side.dtype)).masked_fill(ignored[:, None], 0)


def _overflowed(scores: Tensor) -> Tensor:
    return ((scores != scores) | (scores == math.inf)).any(1)


def _normalised(scores: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The log-softmax and the logsumexp. The maximum goes first, so that scaling large scores loses nothing."""
    maximum = scores.detach().amax(1, keepdim=True)
    shifted = (scores - maximum) * scale
    log_sum = shifted.exp().sum(1, keepdim=True).log()
    return shifted - log_sum, maximum * scale + log_sum


def _log_softmax(scores: Tensor, scale: float) -> Tensor:
    log_probs, _ = _normalised(scores, scale)
    return log_probs


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return relative_entropies(Distribution.of(log_p), Distribution.of(log_q)).sum(1)


def _entropy(log_probs: Tensor) -> Tensor:
    probs = log_probs.exp()
    return -(probs * log_probs.masked_fill(probs == 0, 0)).sum(1)


def _cross_entropy(call: Call, formula: RowFormula, scores: Tensor, targets: _Targets) -> tuple[Tensor, Tensor]:
    """Each position's loss and nll."""
    log_probs, logsumexp = _normalised(scores, formula.scale) if formula.normalize else (scores, scores[:, :1])
    mass = class_mass(formula, call.classes, scores)
    if formula.share:
        smoothing = -(log_probs.masked_fill(mass == 0, 0) * mass).sum(1, keepdim=True)
    else:
        smoothing = torch.zeros_like(logsumexp)
    nll = targets.pick(-log_probs)
    a, b = coefficients(targets.weights, torch.ones_like(targets.weights), mass.sum(), formula)
    row = Row(loss=weigh(a, nll) + weigh(b, smoothing), nll=nll, logsumexp=logsumexp, weight=targets.weights)
    for term in row_terms(call):
        row.loss = term.loss(row)
    return targets.merge(row.loss), targets.merge(nll)


def _from_teacher(call: Call, student: Tensor, teacher: Tensor | None, ignored: Tensor) -> Tensor:
    """Each position's divergence, times the square of the temperature."""
    comparison = call.comparison
    assert comparison is not None
    scale = 1 / comparison.temperature
    if teacher is not None:
        log_s = _log_softmax(student[:, : teacher.shape[1]], scale)
        log_t = _log_softmax(capped(teacher, comparison.teacher_softcap or 0), scale)
    else:
        assert call.top_classes is not None
        assert call.top_log_probs is not None
        log_rest = None if call.top_log_rest is None else call.top_log_rest.masked_fill(ignored, 0)
        saved = TopK(call.top_classes, call.top_log_probs.masked_fill(ignored[:, None], -math.inf), log_rest)
        log_s = _on_saved_outcomes(_log_softmax(student, scale), saved)
        log_t = with_the_others(saved, log_s[:, -1])
    divergence = make_divergence(comparison.divergence, comparison.jsd_beta)
    parts = divergence.parts(Distribution.of(log_s), Distribution.of(log_t))
    return comparison.temperature**2 * parts.values.sum(1)


def _on_saved_outcomes(log_probs: Tensor, teacher: TopK) -> Tensor:
    """The student's log-probabilities of the teacher's K classes, and then of all the others together."""
    classes = log_probs.shape[1]
    present = ~(teacher.log_probs <= SAVED_PADDING)
    columns = teacher.classes.clamp(0, classes - 1)
    is_saved = torch.zeros_like(log_probs, dtype=torch.int32).scatter_add(1, columns, present.to(torch.int32)) > 0
    others = log_probs.masked_fill(is_saved, -math.inf)
    has_no_others = (others == -math.inf).all(1, keepdim=True)  # whose logsumexp would have a NaN gradient
    together = others.masked_fill(has_no_others, 0).logsumexp(1, keepdim=True).masked_fill(has_no_others, -math.inf)
    return torch.cat([log_probs.gather(1, columns).masked_fill(~present, -math.inf), together], 1)
