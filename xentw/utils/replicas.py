"""Sums of logging outputs over micro-batches and data-parallel replicas, for training loops outside fairseq."""

import functools
import hashlib
import numbers
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from xentw._compat.torch import xla_has_started

Log = Mapping[str, object]
Group: TypeAlias = "dist.ProcessGroup | list[list[int]] | None"
Gather = Callable[[Tensor], Tensor]  # from this replica's float64 CPU vector to every replica's, as rows

# A collective on buffers of different sizes hangs or crashes, so the first one has this size whatever a rank logged.
_FIRST_COLLECTIVE_SIZE = 1024


def reduce_logging_outputs(logs: Log | Iterable[Log], group: Group = None) -> dict[str, int | float | Tensor]:
    """Sum logging outputs by name, over this replica's micro-batches and then over all replicas.

    Every replica must call it. It waits for the device, and takes one collective (two past about 1,000 numbers). Sums
    are made on the host in float64, so counts are exact up to 2**53 even where the device has no 64-bit arithmetic.

    Args:
        logs: one mapping, or one for each micro-batch, from names to numbers, tensors or arrays. A name has one
            shape throughout, and counts as 0 in a micro-batch that lacks it.
        group: a `torch.distributed` process group, or torch-xla's lists of replica ordinals. By default, the default
            process group if there is one, or else all XLA replicas, or else this process alone.

    Returns:
        The same sums on every replica: `int` or `float` for scalars, and otherwise int64 or float64 CPU tensors.

    Raises:
        ValueError: on every replica, if their names or shapes differ.

    Example:
        >>> reduce_logging_outputs([{"loss": torch.tensor(6.0), "ntokens": 3}, {"loss": 2.0, "ntokens": 5}])
        {'loss': 8.0, 'ntokens': 8}
    """
    gather = _find_gather(group)
    try:
        sums = _sum_micro_batches([logs] if isinstance(logs, Mapping) else logs)
    except (TypeError, ValueError):
        if gather is not None:  # The others are waiting: show them a layout that none of them has.
            gather(torch.full((_FIRST_COLLECTIVE_SIZE,), -1, dtype=torch.float64))
        raise
    if gather is not None:
        sums = _sum_replicas(sums, gather)

    return {name: total.item() if total.dim() == 0 else total for name, total in sums.items()}


def _sum_micro_batches(logs: Iterable[Log]) -> dict[str, Tensor]:
    """On the host, in int64 for counts and otherwise in float64."""
    entries = [entry for log in logs for entry in log.items()]
    if any(isinstance(value, Tensor) and value.device.type == "xla" for _, value in entries):
        sys.modules["torch_xla"].sync()  # Otherwise each value would run the pending graph again.
    sums: dict[str, Tensor] = {}
    for name, value in entries:
        tensor = _on_host(name, value)
        total = sums.get(name, torch.zeros(tensor.shape, dtype=torch.int64))
        if total.shape != tensor.shape:
            shapes = f"{tuple(total.shape)} and {tuple(tensor.shape)}"
            raise ValueError(f"logging output {name!r} has the shapes {shapes} in different micro-batches")
        sums[name] = total + (tensor.double() if tensor.is_floating_point() else tensor.long())
    return sums


def _on_host(name: str, value: object) -> Tensor:
    import numpy as np  # Not at the top: the losses import with torch alone.

    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.bool_ | numbers.Real):
        return torch.from_numpy(np.array(value))
    raise TypeError(f"logging output {name!r} is a {type(value).__name__}; expected a number or a tensor")


def _sum_replicas(sums: dict[str, Tensor], gather: Gather) -> dict[str, Tensor]:
    """Each replica sends one row: a fingerprint of its names and shapes, a vote on each name's type, and the values."""
    names = sorted(sums)
    layout = {name: tuple(sums[name].shape) for name in names}
    fingerprint = int.from_bytes(hashlib.sha256(repr(layout).encode()).digest()[:6], "big")  # exact in float64
    # Types are voted on, not compared: a replica with nothing to do may log a loss of 0 rather than 0.0.
    own_votes = [sums[name].is_floating_point() for name in names]
    own_values = [sums[name].double().flatten() for name in names]
    row = torch.cat([torch.tensor([fingerprint, *own_votes], dtype=torch.float64), *own_values])

    first = row[:_FIRST_COLLECTIVE_SIZE]
    rest = row[_FIRST_COLLECTIVE_SIZE:]
    rows = gather(torch.nn.functional.pad(first, (0, _FIRST_COLLECTIVE_SIZE - len(first))))  # replicas x size
    fingerprints = rows[:, 0]
    if differing := (fingerprints != fingerprint).nonzero().flatten().tolist():
        raise ValueError(f"the logging outputs of replicas {differing} differ in name or shape from these: {layout}")
    if len(rest):
        rows = torch.cat([rows, gather(rest)], dim=1)

    summed = rows.sum(dim=0)[: len(row)]
    _, votes, *values = summed.split([1, len(names), *map(len, own_values)])
    totals = {}
    for name, vote, value in zip(names, votes.tolist(), values, strict=True):
        totals[name] = (value if vote else value.long()).view(layout[name])
    return {name: totals[name] for name in sums}


def _find_gather(group: Group) -> Gather | None:
    """None in a single process."""
    collective: Callable[[Tensor], Tensor]
    if isinstance(group, list):
        collective = functools.partial(_gather_xla, groups=group)
    elif group is not None or (dist.is_available() and dist.is_initialized()):
        collective = functools.partial(_gather_distributed, group=group)
    elif _has_xla_replicas():
        collective = functools.partial(_gather_xla, groups=None)
    else:
        return None

    def gather(row: Tensor) -> Tensor:
        bits = collective(row.view(torch.int32))  # Every device moves int32 unchanged.
        return bits.cpu().view(torch.float64).view(-1, len(row))

    return gather


def _has_xla_replicas() -> bool:
    # Asking for the world size would start XLA in a process that has only imported it, as fairseq does.
    return xla_has_started() and sys.modules["torch_xla"].runtime.world_size() > 1


def _gather_distributed(row: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    devices = re.findall(r"(\w+):", dist.get_backend_config(group))  # such as "cpu:gloo,cuda:nccl"
    row = row.to("cpu" if "cpu" in devices else devices[0])
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, row, group=group)
    return torch.cat(rows)


def _gather_xla(row: Tensor, groups: list[list[int]] | None) -> Tensor:
    import torch_xla
    from torch_xla.core.xla_model import all_gather

    torch_xla.sync()  # Keeps the caller's pending work out of the collective's graph, which then compiles once.
    rows = all_gather(row.to(torch_xla.device()), groups=groups)
    torch_xla.sync()
    return rows
