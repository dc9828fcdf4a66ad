"""Ranks succeed or fail together: finding out what differs between them, and raising on all."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from xentw.engine.sharded.collectives import Groups, gathered

_WAVES = 8  # the numbers in a sketch that depend on the order of the rows
_DIFFERENT_ROWS = (
    "a plain tensor beside a DTensor must be the same on every rank, but the ranks' hidden states or scores differ. "
    "Under FSDP2, a sharded weight is no vocabulary shard: compute the loss inside the head's forward, where the "
    "weight is whole. If the ranks hold parts of one batch, say so with DTensor.from_local(hidden, mesh, [Shard(0)])"
)


def raise_together(fault: Exception | None, target: Tensor, class_groups: Groups, everyone: Groups) -> None:
    """Find out whether a NaN comes from some rank's bad input. This alone sends anything but tensors."""
    reports = [] if fault is None else [f"on rank {dist.get_rank()}, {fault}"]
    marks = gathered(torch.tensor(_checksum(target.tolist())), class_groups)
    if (marks != marks[0]).any():
        reports.append("ranks that share rows must have the same targets, but theirs differ")
    for group in everyone:
        of_each_rank: list[list[str]] = [[] for _ in range(dist.get_world_size(group))]
        dist.all_gather_object(of_each_rank, reports, group)
        reports = [report for found in of_each_rank for report in found]
    if fault is not None:
        raise fault
    if reports:
        raise ValueError(min(reports))  # a named rank's comes first


def check_same_rows(plain: list[Tensor], shape: torch.Size | Exception, everyone: Groups) -> None:
    """Compare the scores' shape and a sketch of the plain tensors' values. The host waits for it.

    A rank that could not work out the shape gives its fault, which is raised once the others have their answer.
    """
    device = plain[0].device
    shape_mark = torch.full((1,), -1.0, device=device)
    sketch = torch.zeros(1 + _WAVES, device=device)
    if not isinstance(shape, Exception):
        shape_mark.fill_(_checksum(shape) % 2**23)
        with torch.autocast(device.type, enabled=False):
            for values in plain:
                sketch += _sketch(values.detach())
    received = gathered(torch.cat([shape_mark, sketch]), everyone).cpu().nan_to_num(0, 0, 0)
    if isinstance(shape, Exception):
        raise shape
    shape_marks, norms, waves = received.split([1, 1, _WAVES], 1)
    gaps = torch.cat([norms - norms[0], waves - waves[0]], 1).abs()
    if (shape_marks != shape_marks[0]).any() or (gaps > 1e-3 * norms[0]).any():
        raise ValueError(_DIFFERENT_ROWS)


def _sketch(values: Tensor) -> Tensor:
    """A norm, and then the waves."""
    device = values.device
    rows = (values.flatten(0, -2) if values.dim() > 1 else values[None]).nan_to_num(0, 0, 0)
    rows = (rows @ torch.arange(1.0, rows.shape[1] + 1, device=device).sin().to(rows.dtype)).float()
    waves = torch.arange(1.0, _WAVES + 1, device=device)[:, None] * torch.arange(len(rows), device=device)
    return torch.cat([rows.norm()[None], waves.cos().float() @ rows])


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())
