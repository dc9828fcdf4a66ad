"""A call on one device: arranged, routed and run."""

from dataclasses import replace

import torch
from torch import Tensor

from xentw.engine import autograd, operators, reference
from xentw.engine.arranging import arrange
from xentw.engine.call import Call, Request, Sources
from xentw.engine.options import check_options
from xentw.engine.outcome import Outcome, weighted_and_reduced
from xentw.engine.route import Path, Route, choose_route
from xentw.engine.shapes import Extent, extent_of
from xentw.engine.sources import Ensemble, Projection, Source, mixed_logits
from xentw.engine.statistics import ComparisonTable, Statistics
from xentw.engine.values import check_range, check_values
from xentw.kernels.interface import arithmetic_dtype


def evaluate(request: Request) -> Outcome:
    extent, call, sources = _arranged(request)
    return in_shape(run(call, sources), extent.positions, call.options.reduction)


def compute_loss(request: Request) -> Tensor:
    """`evaluate(request).loss`, without the views of the details, which would cost a tiny call a tenth of its time."""
    extent, call, sources = _arranged(request)
    route = choose_route(call, sources)
    if route.path is Path.REFERENCE or _has_learned_factors(call):
        loss = run(call, sources).loss
    else:
        loss, _ = _through_kernels(call, sources, route)
    return loss.view(extent.positions) if call.options.reduction == "none" else loss


def compute_scores(request: Request) -> tuple[Tensor, torch.Size]:
    """A line of log-probabilities for each chosen class, then perhaps the entropy; and the positions' shape."""
    extent, call, sources = _arranged(request)
    route = choose_route(call, sources)
    if route.path is not Path.REFERENCE:
        lines, _ = _through_kernels(call, sources, route)
        return lines, extent.positions
    lines = reference.token_scores(call, sources)
    if route.may_read_values:
        check_values(call, lines)
    return lines, extent.positions


def run(call: Call, sources: Sources) -> Outcome:
    """With one axis of positions."""
    route = choose_route(call, sources)
    if route.path is Path.REFERENCE:
        outcome = reference.evaluate(call, sources)
    elif _has_learned_factors(call):
        unweighted = replace(
            call, options=replace(call.options, reduction="none"), position_weight=None, denominator=None
        )
        loss, statistics = _through_kernels(unweighted, sources, route)
        ignored = statistics.rows.checked_target == call.classes
        outcome = weighted_and_reduced(_outcome(loss, statistics), call, ignored)
    else:
        return _outcome(*_through_kernels(call, sources, route))
    if route.may_read_values:
        check_values(call, outcome.loss)
    return outcome


def in_shape(outcome: Outcome, positions: torch.Size, reduction: str) -> Outcome:
    loss = outcome.loss.view(positions) if reduction == "none" else outcome.loss
    return outcome.changed(loss, lambda values: values.view(positions))


def _arranged(request: Request) -> tuple[Extent, Call, Sources]:
    check_options(request.options)
    extent = extent_of(request.input, request.dim, request.options)
    call, sources = arrange(request, extent)
    given = request.position_weight
    if given is not None and given.dtype == torch.float64 and choose_route(call, sources).may_read_values:
        check_range("position_weight", given, arithmetic_dtype(call.dtype))
    return extent, call, sources


def _has_learned_factors(call: Call) -> bool:
    """The kernels give no gradient for a position weight or a denominator, so autograd applies one that needs it."""
    if call.position_weight is not None and call.position_weight.requires_grad:
        return True
    return call.denominator is not None and call.denominator.requires_grad


def _through_kernels(call: Call, sources: Sources, route: Route) -> tuple[Tensor, Statistics]:
    if route.path is Path.KERNELS:
        return autograd.run(call, sources, route)
    return operators.run(call, _for_an_operator(call, sources))


def _for_an_operator(call: Call, sources: Sources) -> Sources:
    """An operator takes no ensemble, and cannot keep logits. Where they are the less memory, the graph makes them."""
    first, second, options = sources.first, sources.second, call.options
    if isinstance(second, Ensemble):
        assert call.comparison is not None
        second = mixed_logits(second, call.comparison.pair_temperature)
    may_keep = not options.recompute and options.gradient_samples is None and call.comparison is None
    if may_keep and isinstance(first, Projection) and call.wanted.weight and call.dtype.itemsize == 2:
        first = _logits_if_few(call, first)
    return Sources(first, second)


def _logits_if_few(call: Call, source: Projection) -> Source:
    hidden = source.hidden
    if call.target.shape[0] > 2 * hidden.shape[-1]:
        return source
    if call.options.ignore_index is not None:  # A NaN in an ignored row would reach the weight's gradient.
        hidden = hidden.masked_fill((call.target == call.options.ignore_index).view(*hidden.shape[:-1], 1), 0)
    call.wanted = replace(call.wanted, rows=True, weight=False, bias=False)
    return Projection(hidden, source.weight, source.bias).logits()


def _outcome(loss: Tensor, statistics: Statistics) -> Outcome:
    table = statistics.rows.table
    outcome = Outcome(
        loss=loss, nll=table.nll, weight=table.weight, prediction=statistics.rows.prediction, entropy=statistics.entropy
    )
    if statistics.term is not None:
        outcome.divergence = ComparisonTable(statistics.term).divergence
        outcome.cross_entropy = table.loss
    if statistics.second_rows is not None:
        outcome.cross_entropy = table.loss + statistics.second_rows.loss
        outcome.second_nll = statistics.second_rows.nll
    return outcome
