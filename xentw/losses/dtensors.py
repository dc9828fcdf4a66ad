"""A call with DTensors: the engine runs on each rank's piece, and all ranks succeed or fail together.

A rank that finds a fault still takes part in every collective, with targets that make the loss NaN everywhere.
"""

import math
import warnings
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from xentw.engine.options import Options, check_options
from xentw.kernels import arithmetic
from xentw.kernels.tracing import is_recorded, needs_plain_torch
from xentw.losses import engine
from xentw.losses.inputs import arrange, check_targets, check_values, shape_of, tensors_of
from xentw.losses.layouts import Layout, Summed, summed
from xentw.losses.reference import Outcome
from xentw.losses.shards import gathered

_FAULTS = (ValueError, TypeError)
_DIFFERENT_ROWS = (
    "a plain tensor beside a DTensor must be the same on every rank, but the ranks' hidden states or scores differ. "
    "Under FSDP2, a sharded weight is no vocabulary shard: compute the loss inside the head's forward, where the "
    "weight is whole. If the ranks hold parts of one batch, say so with DTensor.from_local(hidden, mesh, [Shard(0)])"
)


def evaluate(
    options: Options, sources: list[Any], target: Any, dim: int | None, position_weight: Any, denominator: Any,
    details: bool, predict: bool,
) -> Outcome:  # fmt: skip
    weight, prior, denominator = map(_whole, (options.weight, options.smoothing_prior, denominator))
    options = options._replace(weight=weight, smoothing_prior=prior)
    spread = [(source, tensor) for source in sources for tensor in tensors_of(source) if isinstance(tensor, DTensor)]
    if not spread:
        call = (_whole(target), dim, _whole(position_weight), denominator, details, predict)
        return engine.evaluate(options, sources, *call)
    leader, mesh = spread[0][0], spread[0][1].device_mesh
    everyone = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    if not all(isinstance(tensors_of(source)[0], DTensor) for source in sources):
        _check_same_rows(sources, dim, options, everyone)
    shape, axis, _ = shape_of(sources, dim, options)
    positions, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    soft = isinstance(target, Tensor) and target.is_floating_point() and target.shape == shape
    layout = Layout(mesh, leader, len(shape), axis, whole_rows=soft or needs_plain_torch() or is_recorded())
    local = [layout.local_source(source) for source in sources]
    device, shard = tensors_of(local[0])[0].device, layout.shard(classes)
    looks = device.type == "cpu" and options.backend not in ("lean", "triton") and not is_recorded()

    # Whatever has to move between ranks moves before any of them can fail.
    target, position_weight = (
        given if layout.is_in_place(given, positions) else _whole(given) for given in (target, position_weight)
    )
    fault: Exception | None = None
    try:
        check_options(options)
        if target is not None or len(sources) == 1:
            check_targets(options, target, position_weight, shape, axis)
        own_target = layout.piece(target, layout.cuts if soft else layout.of_positions)
        own_weight = layout.piece(
            None if position_weight is None else position_weight.expand(positions), layout.of_positions
        )
        inputs, dtypes, own_shape = arrange(options, local, own_target, dim, own_weight, denominator, classes)
        if looks:
            check_values(options, inputs, classes, None)
        if layout.misfit:
            raise layout.misfit
    except _FAULTS as error:
        fault, options = error, options._replace(weight=None, smoothing_prior=None, ignore_index=None)
        check_options(options)
        unknown = torch.full(layout.local_shape(positions, layout.of_positions), -1, device=device)
        inputs, dtypes, own_shape = arrange(options, local, unknown, dim, None, None, classes)

    alone = not (layout.row_groups or layout.copy_groups)
    inner = options if alone or options.reduction == "none" else options._replace(reduction="sum")
    outcome = engine.run(inner, inputs, dtypes, own_shape, True, predict, shard)
    loss = outcome.loss if alone else _over_ranks(outcome, layout, options, inputs.denominator, fault is not None)
    loss = layout.replicated(layout.by_position(loss, positions) if options.reduction == "none" else loss)
    if looks and math.isnan(loss.to_local().sum().item()):  # on every rank or on none
        _raise_together(fault, inputs.target, layout, everyone)
    elif fault is not None:  # to raise here would leave the others waiting in their backward pass
        warnings.warn(f"xentw's loss is NaN on every rank: {fault}", RuntimeWarning, stacklevel=4)
    rest = outcome[1:] if details else ()
    return Outcome(
        loss, *[None if vector is None else layout.by_position(vector.detach(), positions) for vector in rest]
    )


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _over_ranks(outcome: Outcome, layout: Layout, options: Options, denominator: Tensor | None, failed: bool) -> Tensor:
    """Add up the ranks' rows. A fault on any rank, or a NaN in one copy alone, makes the loss NaN on all."""
    loss = outcome.loss
    totals = torch.stack([loss.sum(), outcome.weight.sum(), loss.new_full((), failed)])
    total, weight, faults = Summed.apply(totals, layout.row_groups)
    if layout.copy_groups:
        faults, broken, copies = summed(
            torch.stack([faults, total != total, torch.ones_like(total)]), layout.copy_groups
        )
        faults = faults + broken % copies
    if options.reduction != "none":
        loss = (
            total
            if options.reduction == "sum"
            else arithmetic.mean(total, weight if denominator is None else denominator)[0]
        )
    return loss * arithmetic.poison(faults != 0, loss.dtype)


def _raise_together(fault: Exception | None, target: Tensor, layout: Layout, everyone: list[Any]) -> None:
    """Find out whether a NaN comes from some rank's bad input. This alone sends anything but tensors."""
    reports = [] if fault is None else [f"on rank {dist.get_rank()}, {fault}"]
    marks = gathered(torch.tensor(zlib.crc32(repr(target.tolist()).encode())), layout.class_groups)
    if (marks != marks[0]).any():
        reports.append("ranks that share rows must have the same targets, but theirs differ")
    for group in everyone:
        lists: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(lists, reports, group)
        reports = [report for found in lists for report in found]
    if fault is not None:
        raise fault
    if reports:
        raise ValueError(min(reports))  # a named rank's comes first


def _check_same_rows(sources: list[Any], dim: int | None, options: Options, everyone: list[Any]) -> None:
    """Compare shapes and a sketch of the values. It has one size whatever they are, and the host waits for it."""
    plain = [values.detach() for values, *_ in map(tensors_of, sources) if not isinstance(values, DTensor)]
    device, fault = plain[0].device, None
    sketch = torch.zeros(10, device=device)
    try:
        sketch[0] = zlib.crc32(repr(shape_of(sources, dim, options)[0]).encode()) % 2**23
        with torch.autocast(device.type, enabled=False):
            for values in plain:
                rows = (values.flatten(0, -2) if values.dim() > 1 else values[None]).nan_to_num(0, 0, 0)
                rows = (rows @ torch.arange(1.0, rows.shape[1] + 1, device=device).sin().to(rows.dtype)).float()
                waves = torch.arange(1.0, 9, device=device)[:, None] * torch.arange(len(rows), device=device)
                sketch[1:] += torch.cat([rows.norm()[None], waves.cos().float() @ rows])
    except _FAULTS as error:
        fault, sketch[0] = error, -1
    sketches = gathered(sketch, everyone).cpu().nan_to_num(0, 0, 0)
    if fault is not None:
        raise fault
    gaps = (sketches - sketches[0]).abs()
    if gaps[:, 0].any() or (gaps > 1e-3 * sketches[0, 1]).any():
        raise ValueError(_DIFFERENT_ROWS)
