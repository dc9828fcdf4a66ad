"""A call with DTensors: the engine runs on each rank's piece, and all ranks succeed or fail together.

A rank that finds a fault still takes part in every collective, with targets that make the loss NaN everywhere.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from xentw._compat.torch import is_recorded, needs_plain_torch
from xentw.engine.arranging import arrange, check_fit, check_options, extent_of, tensors_of
from xentw.engine.call import Call, Side
from xentw.engine.objectives.teaching import is_a_sum_of_kls
from xentw.engine.outcome import LossOutput, with_details
from xentw.engine.route import has_values_at_hand
from xentw.engine.sharded.agreement import check_same_rows, raise_together
from xentw.engine.sharded.collectives import Groups, Summed, summed
from xentw.engine.sharded.layouts import Layout
from xentw.engine.sources import Ensemble, Second, Source, TopK, rows_of
from xentw.engine.values import check_values
from xentw.kernels import arithmetic

_FAULTS = (ValueError, TypeError)
Value = TypeVar("Value")
Runner = Callable[[Call, list[Side]], tuple[Tensor, LossOutput | None]]  # of an arranged call with plain tensors


def evaluate(call: Call, input: Source, second: Second | None, run: Runner) -> tuple[Tensor, LossOutput | None]:
    if call.gives_scores:
        raise ValueError("token_scores takes no DTensors: give it each rank's own rows, with all their classes")
    if isinstance(second, (TopK, Ensemble)):
        raise ValueError(f"a {type(second).__name__} teacher takes no DTensors: give the loss each rank's own rows")
    call.weight, call.smoothing_prior = _whole(call.weight), _whole(call.smoothing_prior)
    call.denominator = _whole(call.denominator)
    sources = [input] if second is None else [input, second]
    spread = [(source, tensor) for source in sources for tensor in tensors_of(source) if isinstance(tensor, DTensor)]
    if not spread:
        call.target, call.position_weight = _whole(call.target), _whole(call.position_weight)
        return run(call, arrange(call, input, second))

    leader, tensor = spread[0]
    mesh = tensor.device_mesh
    everyone = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    shape, axis = _agreed_shape(call, sources, everyone)
    is_soft = isinstance(call.target, Tensor) and call.target.is_floating_point() and call.target.shape == shape
    layout = Layout(mesh, leader, shape, axis, whole_rows=is_soft or needs_plain_torch() or is_recorded())

    # Whatever has to move between ranks moves before any of them can fail.
    piece = layout.local_source(input)
    second_piece = None if second is None else layout.local_source(second)
    if not layout.is_in_place(call.target):
        call.target = _whole(call.target)
    if not layout.is_in_place(call.position_weight):
        call.position_weight = _whole(call.position_weight)
    device = rows_of(piece).device
    may_read_values = has_values_at_hand(call.backend, device) and not is_recorded()
    fault = None
    try:
        own = _own_call(call, layout, is_soft=is_soft)
        sides = arrange(own, piece, second_piece)
        if may_read_values:
            check_values(own, None)
        if layout.misfit:
            raise layout.misfit
    except _FAULTS as error:
        fault = error
        own = _poisoned_call(call, layout, device)
        sides = arrange(own, piece, second_piece)
    _refuse_what_cannot_be_spread(own, layout)

    output = _run_over_ranks(own, sides, layout, run, failed=fault is not None)
    assert isinstance(output.loss, DTensor)
    if may_read_values and math.isnan(output.loss.to_local().sum().item()):  # on every rank or on none
        raise_together(fault, own.target, layout.class_groups, everyone)
    elif fault is not None:  # To raise here would leave the others waiting in their backward pass.
        warnings.warn(f"xentw's loss is NaN on every rank: {fault}", RuntimeWarning, stacklevel=4)
    return output.loss, output


def _whole(value: Value) -> Value:
    return value.full_tensor() if isinstance(value, DTensor) else value  # type: ignore[return-value]


def _agreed_shape(call: Call, sources: list[Source], everyone: Groups) -> tuple[torch.Size, int]:
    """The shape and the class axis of the whole scores, once the ranks have compared their plain tensors."""

    def checked() -> tuple[torch.Size, int]:
        shape, axis, _ = extent_of(sources[0], call.dim, call.input_kind)
        other, other_axis, _ = extent_of(sources[-1], call.dim, call.input_kind)
        if (other, other_axis) != (shape, axis):
            raise ValueError(f"both sides must have one shape and class axis, not {tuple(shape)} and {tuple(other)}")
        return shape, axis

    plain = [rows_of(source) for source in sources if not isinstance(rows_of(source), DTensor)]
    if plain:
        found: torch.Size | Exception
        try:
            found, _ = checked()
        except _FAULTS as error:
            found = error
        check_same_rows(plain, found, everyone)
    return checked()


def _own_call(call: Call, layout: Layout, *, is_soft: bool) -> Call:
    """This rank's call. It raises for a fault, which other ranks may not have."""
    check_options(call)
    check_fit(call, layout.positions, layout.axis, layout.classes)
    target = layout.piece(call.target, layout.of_scores if is_soft else layout.of_positions)
    position_weight = call.position_weight
    if position_weight is not None:
        position_weight = layout.piece(position_weight.expand(layout.positions), layout.of_positions)
    return replace(call, target=target, position_weight=position_weight, shard=layout.shard())


def _poisoned_call(call: Call, layout: Layout, device: torch.device) -> Call:
    """A call with the same collectives, whose every target is out of range."""
    target = torch.full(layout.local_shape(layout.positions, layout.of_positions), -1, device=device)
    unweighted = replace(call, weight=None, smoothing_prior=None, position_weight=None, denominator=None)
    return replace(unweighted, target=target, ignore_index=None, shard=layout.shard())


def _refuse_what_cannot_be_spread(call: Call, layout: Layout) -> None:
    if layout.copy_groups and call.gradient_samples is not None and call.wants_gradients:
        raise ValueError(
            "gradient_samples cannot serve this call: ranks that hold copies of the same rows would draw different "
            "gradients, and their parameters would drift apart. Shard the rows"
        )
    if not call.is_spread:
        return
    comparison = call.comparison
    if comparison is not None and not is_a_sum_of_kls(comparison):
        raise ValueError(
            f"the divergence {comparison.divergence!r} cannot run over shards of the classes: gather the logits, "
            "or use 'forward_kl' or 'reverse_kl'"
        )
    if call.entropy:
        raise ValueError("the entropy cannot be computed over shards of the classes: gather the logits first")


def _run_over_ranks(call: Call, sides: list[Side], layout: Layout, run: Runner, *, failed: bool) -> LossOutput:
    has_all_rows = not (layout.row_groups or layout.copy_groups)
    reduction = "sum" if call.reduction == "mean" and not has_all_rows else call.reduction
    _, output = run(replace(call, reduction=reduction, details=True), sides)
    assert output is not None
    loss = output.loss if has_all_rows else _over_ranks(output, layout, call, failed=failed)
    if call.reduction == "none":
        loss = layout.by_position(loss)
    return with_details(output, layout.replicated(loss), lambda values: layout.by_position(values.detach()))


def _over_ranks(output: LossOutput, layout: Layout, call: Call, *, failed: bool) -> Tensor:
    """Add up the ranks' rows. A fault on any rank, or a NaN in one copy alone, makes the loss NaN on all."""
    loss = output.loss
    own = torch.stack([loss.sum(), output.weight.sum(), loss.new_full((), failed)])
    total, weight, faults = Summed.apply(own, layout.row_groups)
    if layout.copy_groups:
        own = torch.stack([faults, total != total, torch.ones_like(total)])
        faults, broken_copies, copies = summed(own, layout.copy_groups)
        faults = faults + broken_copies % copies
    if call.reduction == "sum":
        loss = total
    elif call.reduction == "mean":
        loss = arithmetic.mean(total, weight if call.divisor is None else call.divisor).value
    return loss * arithmetic.poison(faults != 0, loss.dtype)
