"""Every call in plain torch, differentiated by autograd.

It serves what the kernels cannot: soft targets, float64, double backward, `torch.func` and exporters. It shares its
coefficients and terms with the backends, so it is no independent check of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call, Sources
from xentw.engine.flattening import FlatTensors, unflatten_sources
from xentw.engine.formulas import row_formula
from xentw.engine.objectives.saved_teacher import with_the_others
from xentw.engine.outcome import Outcome, weighted_and_reduced
from xentw.engine.sources import Ensemble, Projection, Source, TopK, mapped, mixed_logits
from xentw.engine.terms import make_divergence, row_terms
from xentw.engine.terms.kullback_leibler import relative_entropies
from xentw.engine.terms.protocols import Distribution, Row
from xentw.engine.values import faults_of
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import capped, class_mass, coefficients, poison, weigh
from xentw.kernels.interface import RowFormula, arithmetic_dtype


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


@dataclass(kw_only=True)
class _CrossEntropy:
    loss: Tensor
    nll: Tensor


def evaluate(call: Call, sources: Sources) -> Outcome:
    formula, dtype, comparison = row_formula(call), arithmetic_dtype(call.dtype), call.comparison
    targets = _targets(call, formula)
    raw_first = _scores(sources.first, call.dtype, targets.ignored)
    raw_second = _second_scores(call, sources.second, targets.ignored)
    broken = (targets.checked > call.classes) | _overflowed(raw_first)
    if raw_second is not None:
        broken = broken | _overflowed(raw_second)
    if call.top_k is not None:
        broken = broken | (torch.stack(list(faults_of(call.top_k, call.classes).values())).any(0) & ~targets.ignored)
    weight = targets.weights[:, 0] if targets.shares is None else (targets.shares * targets.weights).sum(1)
    sound = poison(broken | (weight < 0), dtype)[:, None]

    first = capped(raw_first * sound, formula.softcap)
    own = _cross_entropy(call, formula, first, targets)
    outcome = Outcome(loss=own.loss, nll=own.nll, weight=weight)
    if call.predict:
        outcome.prediction = raw_first.argmax(1)
    if call.entropy:
        outcome.entropy = _entropy(_log_softmax(first, formula.scale)).masked_fill(targets.ignored, 0)
    if comparison is None:
        return weighted_and_reduced(outcome, call, targets.ignored)

    outcome.cross_entropy = own.loss
    if comparison.symmetric:
        assert raw_second is not None
        second = capped(raw_second * sound, formula.softcap)
        other = _cross_entropy(call, formula, second, targets)
        outcome.cross_entropy, outcome.second_nll = own.loss + other.loss, other.nll
        log_p, log_q = _log_softmax(first, formula.scale), _log_softmax(second, formula.scale)
        divergence = 0.5 * _kl(log_q, log_p) + 0.5 * _kl(log_p, log_q)
    else:
        divergence = _from_teacher(call, first, None if raw_second is None else raw_second * sound, targets.ignored)
    outcome.divergence = weigh(weight, divergence)
    outcome.loss = weigh(comparison.own_share(), outcome.cross_entropy) + weigh(comparison.alpha, outcome.divergence)
    return weighted_and_reduced(outcome, call, targets.ignored)


def token_scores(call: Call, sources: Sources) -> Tensor:
    """A line for each chosen class, and then perhaps one of entropies."""
    assert call.chosen is not None
    formula = row_formula(call)
    chosen = arithmetic.check_targets(call.chosen, call.classes, formula.ignore_index)
    ignored = (chosen == call.classes).all(1)
    raw = _scores(sources.first, call.dtype, ignored)
    sound = poison((chosen > call.classes).any(1) | _overflowed(raw), raw.dtype)
    log_probs = _log_softmax(capped(raw * sound[:, None], formula.softcap), formula.scale)
    lines = log_probs.gather(1, chosen.clamp(max=call.classes - 1)).masked_fill(chosen == call.classes, 0).T
    if not call.entropy:
        return lines
    return torch.cat([lines, _entropy(log_probs).masked_fill(ignored, 0)[None]])


def gradients(
    call: Call, tensors: FlatTensors, ensemble: Ensemble | None, upstream: Tensor, wanted: Sequence[bool]
) -> FlatTensors:
    """A backward pass for the kernels' forward one, with a graph if gradients are on."""
    if call.options.gradient_samples is not None:
        raise RuntimeError("gradient_samples has no double backward or batched gradients: a draw has no derivative")
    makes_a_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or a tensor that is given twice, or that another is made from, would count twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        sources = unflatten_sources(aliases, ensemble)
        result = evaluate(call, sources).loss if call.chosen is None else token_scores(call, sources)
    leaves = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted and alias is not None]
    found = iter(torch.autograd.grad(result, leaves, upstream, create_graph=makes_a_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _targets(call: Call, formula: RowFormula) -> _Targets:
    target, classes, dtype = call.target, call.classes, arithmetic_dtype(call.dtype)
    if target.dim() == 1:
        checked = arithmetic.check_targets(target, classes, formula.ignore_index)
        weights = arithmetic.target_weight(checked, classes, formula, dtype)[:, None]
        return _Targets(checked=checked, ignored=checked == classes, weights=weights)
    every_class = torch.arange(classes, device=target.device)
    shares = target.masked_fill(arithmetic.check_targets(every_class, classes, formula.ignore_index) == classes, 0)
    ignored = (shares == 0).all(1)
    weights = arithmetic.target_weight(every_class, classes, formula, dtype)
    return _Targets(checked=torch.where(ignored, classes, 0), ignored=ignored, weights=weights, shares=shares)


def _scores(source: Source, dtype: torch.dtype, ignored: Tensor) -> Tensor:
    """Positions x classes in float32 or better, and 0 where ignored."""
    source = mapped(lambda tensor: tensor.to(dtype), source)
    if isinstance(source, Projection):  # A NaN in an ignored row would reach the weight's gradient.
        hidden = source.hidden.masked_fill(ignored.view(*source.hidden.shape[:-1], 1), 0)
        source = Projection(hidden, source.weight, source.bias).logits()
    return source.reshape(-1, source.shape[-1]).to(arithmetic_dtype(dtype)).masked_fill(ignored[:, None], 0)


def _second_scores(call: Call, second: Source | Ensemble | None, ignored: Tensor) -> Tensor | None:
    if second is None:
        return None
    assert call.comparison is not None
    assert call.second_dtype is not None
    if isinstance(second, Ensemble):
        second = mixed_logits(second, call.comparison.pair_temperature)
    return _scores(second, call.second_dtype, ignored)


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


def _cross_entropy(call: Call, formula: RowFormula, scores: Tensor, targets: _Targets) -> _CrossEntropy:
    log_probs, logsumexp = _normalised(scores, formula.scale) if formula.normalize else (scores, scores[:, :1])
    mass = class_mass(formula, call.classes, scores)
    if formula.share:
        smoothing = -(log_probs.masked_fill(mass == 0, 0) * mass).sum(1, keepdim=True)
    else:
        smoothing = torch.zeros_like(logsumexp)
    nll = targets.pick(-log_probs)
    a, b = coefficients(targets.weights, torch.ones_like(targets.weights), mass.sum(), formula)
    row = Row(loss=weigh(a, nll) + weigh(b, smoothing), nll=nll, logsumexp=logsumexp, weight=targets.weights)
    for term in row_terms(call.options):
        row.loss = term.loss(row)
    return _CrossEntropy(loss=targets.merge(row.loss), nll=targets.merge(nll))


def _from_teacher(call: Call, student: Tensor, teacher: Tensor | None, ignored: Tensor) -> Tensor:
    """Each position's divergence, times the square of the temperature."""
    comparison = call.comparison
    assert comparison is not None
    scale = 1 / comparison.pair_temperature
    if teacher is not None:
        log_s = _log_softmax(student[:, : teacher.shape[1]], scale)
        log_t = _log_softmax(teacher, scale)
    else:
        assert call.top_k is not None
        saved = TopK(call.top_k.classes, call.top_k.log_probs.masked_fill(ignored[:, None], -math.inf))
        log_s = _on_saved_outcomes(_log_softmax(student, scale), saved)
        log_t = with_the_others(saved.log_probs, log_s[:, -1])
    divergence = make_divergence(comparison.divergence, comparison.divergence_parameter)
    parts = divergence.parts(Distribution.of(log_s), Distribution.of(log_t))
    return comparison.pair_temperature**2 * parts.values.sum(1)


def _on_saved_outcomes(log_probs: Tensor, teacher: TopK) -> Tensor:
    """The student's log-probabilities of the teacher's K classes, and then of all the others together."""
    classes = log_probs.shape[1]
    present = teacher.log_probs != -math.inf
    columns = teacher.classes.clamp(0, classes - 1)
    is_saved = torch.zeros_like(log_probs, dtype=torch.int32).scatter_add(1, columns, present.to(torch.int32)) > 0
    others = log_probs.masked_fill(is_saved, -math.inf)
    has_no_others = (others == -math.inf).all(1, keepdim=True)  # whose logsumexp would have a NaN gradient
    together = others.masked_fill(has_no_others, 0).logsumexp(1, keepdim=True).masked_fill(has_no_others, -math.inf)
    return torch.cat([log_probs.gather(1, columns).masked_fill(~present, -math.inf), together], 1)
