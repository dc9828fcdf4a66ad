"""A call with DTensors: the engine runs on each rank's piece, and all ranks succeed or fail together.

A rank that finds a fault still takes part in every collective, with targets that make the loss NaN everywhere.
"""

import math
import warnings
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from xentw._compat.torch import is_recorded, needs_plain_torch
from xentw.engine import local
from xentw.engine.arranging import arrange, check_fit, second_of
from xentw.engine.call import Call, Request, Sources
from xentw.engine.objectives import objective_class
from xentw.engine.objectives.block_divergence import BlockDivergence
from xentw.engine.options import check_options
from xentw.engine.outcome import Outcome
from xentw.engine.route import has_values_at_hand
from xentw.engine.shapes import Extent, extent_of, extent_of_second
from xentw.engine.sharded.agreement import check_same_rows, raise_together
from xentw.engine.sharded.collectives import Groups, Summed, summed
from xentw.engine.sharded.layouts import Layout
from xentw.engine.sources import Ensemble, RDrop, Source, TopK, rows_of, tensors_of
from xentw.engine.values import check_values
from xentw.kernels import arithmetic

_FAULTS = (ValueError, TypeError)
Value = TypeVar("Value")


def evaluate(request: Request) -> Outcome:
    options = request.options
    options = replace(options, weight=_whole(options.weight), smoothing_prior=_whole(options.smoothing_prior))
    request = replace(request, options=options, denominator=_whole(request.denominator))
    sources = _live_sources(request)
    spread = [source for source in sources if any(isinstance(tensor, DTensor) for tensor in tensors_of(source))]
    if not spread:
        request = replace(request, target=_whole(request.target), position_weight=_whole(request.position_weight))
        return local.evaluate(request)

    leader = spread[0]
    mesh = next(tensor.device_mesh for tensor in tensors_of(leader) if isinstance(tensor, DTensor))
    everyone = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    extent = _agreed_extent(request, sources, everyone)
    whole_rows = _has_soft_targets(request, extent) or needs_plain_torch() or is_recorded()
    layout = Layout(mesh, leader, extent, whole_rows=whole_rows)

    # Whatever has to move between ranks moves before any of them can fail.
    pieces = _with_local_sources(request, layout)
    if not layout.is_in_place(request.target):
        request = replace(request, target=_whole(request.target))
    if not layout.is_in_place(request.position_weight):
        request = replace(request, position_weight=_whole(request.position_weight))
    own_extent = extent_of(pieces.input, request.dim, options)
    may_read_values = has_values_at_hand(options.backend, rows_of(pieces.input).device) and not is_recorded()
    fault = None
    try:
        call, own_sources = _sound_call(request, pieces, layout, own_extent, may_read_values)
    except _FAULTS as error:
        fault = error
        call, own_sources = _poisoned_call(pieces, layout, own_extent)
    _refuse_what_cannot_be_spread(call, layout)

    outcome = _run(call, own_sources, layout, own_extent, failed=fault is not None)
    assert isinstance(outcome.loss, DTensor)
    if may_read_values and math.isnan(outcome.loss.to_local().sum().item()):  # on every rank or on none
        raise_together(fault, call.target, layout.class_groups, everyone)
    elif fault is not None:  # To raise here would leave the others waiting in their backward pass.
        warnings.warn(f"xentw's loss is NaN on every rank: {fault}", RuntimeWarning, stacklevel=4)
    return outcome


def _whole(value: Value) -> Value:
    return value.full_tensor() if isinstance(value, DTensor) else value  # type: ignore[return-value]


def _live_sources(request: Request) -> list[Source]:
    second = second_of(request)
    if isinstance(second, (TopK, Ensemble)):
        raise ValueError(f"a {type(second).__name__} teacher takes no DTensors: give the loss each rank's own rows")
    return [request.input] if second is None else [request.input, second]


def _agreed_extent(request: Request, sources: list[Source], everyone: Groups) -> Extent:
    def checked_extent() -> Extent:
        extent = extent_of(request.input, request.dim, request.options)
        for second in sources[1:]:
            extent_of_second(second, extent, request.dim, request.options, any_classes=False)
        return extent

    plain = [rows_of(source) for source in sources if not isinstance(rows_of(source), DTensor)]
    if plain:
        shape: torch.Size | Exception
        try:
            shape = checked_extent().shape
        except _FAULTS as error:
            shape = error
        check_same_rows(plain, shape, everyone)
    return checked_extent()


def _has_soft_targets(request: Request, extent: Extent) -> bool:
    target = request.target
    return isinstance(target, Tensor) and target.is_floating_point() and target.shape == extent.shape


def _with_local_sources(request: Request, layout: Layout) -> Request:
    first, pairing = layout.local_source(request.input), request.pairing
    if isinstance(pairing, RDrop):
        pairing = replace(pairing, second=layout.local_source(pairing.second))
    elif pairing is not None:
        assert not isinstance(pairing.teacher, (TopK, Ensemble))
        pairing = replace(pairing, teacher=layout.local_source(pairing.teacher))
    return replace(request, input=first, pairing=pairing)


def _sound_call(
    request: Request, pieces: Request, layout: Layout, own_extent: Extent, may_read_values: bool
) -> tuple[Call, Sources]:
    """This rank's call. It raises for a fault, which other ranks may not have."""
    check_options(request.options)
    check_fit(request, layout.extent)
    target, position_weight = request.target, request.position_weight
    if target is not None:
        is_soft = _has_soft_targets(request, layout.extent)
        target = layout.piece(target, layout.of_scores if is_soft else layout.of_positions)
    if position_weight is not None:
        position_weight = layout.piece(position_weight.expand(layout.extent.positions), layout.of_positions)
    call, sources = arrange(replace(pieces, target=target, position_weight=position_weight), own_extent, layout.shard())
    if may_read_values:
        check_values(call, None)
    if layout.misfit:
        raise layout.misfit
    return call, sources


def _poisoned_call(pieces: Request, layout: Layout, own_extent: Extent) -> tuple[Call, Sources]:
    """A call with the same collectives, whose every target is out of range."""
    options = replace(pieces.options, weight=None, smoothing_prior=None, ignore_index=None)
    check_options(options)
    target = torch.full(own_extent.positions, -1, device=rows_of(pieces.input).device)
    poisoned = replace(pieces, options=options, target=target, position_weight=None, denominator=None)
    return arrange(poisoned, own_extent, layout.shard())


def _refuse_what_cannot_be_spread(call: Call, layout: Layout) -> None:
    if layout.copy_groups and call.options.gradient_samples is not None and call.wants_gradients():
        raise ValueError(
            "gradient_samples cannot serve this call: ranks that hold copies of the same rows would draw different "
            "gradients, and their parameters would drift apart. Shard the rows"
        )
    if call.spread_classes() is None:
        return
    if call.comparison is not None and objective_class(call) is BlockDivergence:
        raise ValueError(
            f"the divergence {call.comparison.divergence!r} cannot run over shards of the classes: gather the logits, "
            "or use 'forward_kl' or 'reverse_kl'"
        )
    if call.entropy:
        raise ValueError("the entropy cannot be computed over shards of the classes: gather the logits first")


def _run(call: Call, sources: Sources, layout: Layout, own_extent: Extent, *, failed: bool) -> Outcome:
    reduction = call.options.reduction
    has_all_rows = not (layout.row_groups or layout.copy_groups)
    inner = call
    if not has_all_rows and reduction == "mean":
        inner = replace(call, options=replace(call.options, reduction="sum"))
    outcome = local.in_shape(local.run(inner, sources), own_extent.positions, reduction)
    loss = outcome.loss if has_all_rows else _over_ranks(outcome, layout, call, failed=failed)
    if reduction == "none":
        loss = layout.by_position(loss)
    return outcome.changed(layout.replicated(loss), lambda values: layout.by_position(values.detach()))


def _over_ranks(outcome: Outcome, layout: Layout, call: Call, *, failed: bool) -> Tensor:
    """Add up the ranks' rows. A fault on any rank, or a NaN in one copy alone, makes the loss NaN on all."""
    loss = outcome.loss
    own = torch.stack([loss.sum(), outcome.weight.sum(), loss.new_full((), failed)])
    total, weight, faults = Summed.apply(own, layout.row_groups)
    if layout.copy_groups:
        own = torch.stack([faults, total != total, torch.ones_like(total)])
        faults, broken_copies, copies = summed(own, layout.copy_groups)
        faults = faults + broken_copies % copies
    if call.options.reduction == "sum":
        loss = total
    elif call.options.reduction == "mean":
        loss = arithmetic.mean(total, weight if call.denominator is None else call.denominator).value
    return loss * arithmetic.poison(faults != 0, loss.dtype)
