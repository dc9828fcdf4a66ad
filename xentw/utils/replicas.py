"""Sums of logging outputs over micro-batches and data-parallel replicas, for training loops outside fairseq."""

import hashlib
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Log = Mapping[str, Any]

# A collective on buffers of different sizes hangs or crashes, so the first one has this size whatever a rank logged.
_FIRST_COLLECTIVE_SIZE = 1024


def reduce_logging_outputs(
    logs: Log | Iterable[Log], group: "dist.ProcessGroup | list[list[int]] | None" = None
) -> dict[str, Any]:
    """Sum logging outputs by name, over this replica's micro-batches and then over all replicas.

    Every replica must call it. It waits for the device, and takes one collective (two past about 1,000 numbers). Sums
    are made on the host in float64, so counts are exact up to 2**53 even where the device has no 64-bit arithmetic.

    Args:
        logs: one mapping, or one for each micro-batch, from names to numbers, tensors or arrays. A name that a
            micro-batch lacks counts as 0 there.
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
        sums, fractional = _sum_micro_batches([logs] if isinstance(logs, Mapping) else logs)
    except (TypeError, ValueError):
        if gather is not None:  # The others are waiting: show them a layout that none of them has.
            gather(torch.full((_FIRST_COLLECTIVE_SIZE,), -1, dtype=torch.float64))
        raise
    if gather is not None:
        sums, fractional = _sum_replicas(sums, fractional, gather)
    typed = {name: total if name in fractional else total.long() for name, total in sums.items()}
    return {name: total if total.dim() else total.item() for name, total in typed.items()}


def _sum_micro_batches(logs: Iterable[Log]) -> tuple[dict[str, Tensor], set[str]]:
    """Return float64 sums on the host, and the names of those that are not counts."""
    entries = [entry for log in logs for entry in log.items()]
    if any(torch.is_tensor(value) and value.device.type == "xla" for _, value in entries):
        sys.modules["torch_xla"].sync()  # Otherwise each value would run the pending graph again.
    sums: dict[str, Tensor] = {}
    fractional = set()
    for name, value in entries:
        tensor = _on_host(name, value)
        if tensor.is_floating_point():
            fractional.add(name)
        total = sums.setdefault(name, torch.zeros(tensor.shape, dtype=torch.float64))
        if total.shape != tensor.shape:
            shapes = f"{tuple(total.shape)} and {tuple(tensor.shape)}"
            raise ValueError(f"logging output {name!r} has the shapes {shapes} in different micro-batches")
        total += tensor
    return sums, fractional


def _on_host(name: str, value: Any) -> Tensor:
    import numpy as np  # Not at the top: the losses import with torch alone.

    if not isinstance(value, Tensor | np.ndarray | np.bool_ | numbers.Real):
        raise TypeError(f"logging output {name!r} is a {type(value).__name__}; expected a number or a tensor")
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _sum_replicas(
    sums: dict[str, Tensor], fractional: set[str], gather: Callable[[Tensor], Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    names = sorted(sums)
    layout = {name: tuple(sums[name].shape) for name in names}
    fingerprint = int.from_bytes(hashlib.sha256(repr(layout).encode()).digest()[:6], "big")
    # Types are voted on, not compared: a replica with nothing to do may log a loss of 0 rather than 0.0.
    header = torch.tensor([fingerprint, *(name in fractional for name in names)], dtype=torch.float64)
    row = torch.cat([header, *(sums[name].flatten() for name in names)])

    first, rest = row[:_FIRST_COLLECTIVE_SIZE], row[_FIRST_COLLECTIVE_SIZE:]
    rows = gather(torch.nn.functional.pad(first, (0, _FIRST_COLLECTIVE_SIZE - len(first))))  # (replicas, size)
    if differing := (rows[:, 0] != fingerprint).nonzero().flatten().tolist():
        raise ValueError(f"the logging outputs of replicas {differing} differ in name or shape from these: {layout}")
    if len(rest):
        rows = torch.cat([rows, gather(rest)], dim=1)

    _, votes, *parts = rows.sum(0)[: len(row)].split([1, len(names), *(sums[name].numel() for name in names)])
    totals = dict(zip(names, parts, strict=True))
    fractional = {name for name, vote in zip(names, votes.tolist(), strict=True) if vote}
    return {name: totals[name].view(layout[name]) for name in sums}, fractional


def _find_gather(group: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a function that stacks every replica's float64 CPU vector, or None in a single process."""
    if isinstance(group, list):
        collective = _gather_xla
    elif group is not None or (dist.is_available() and dist.is_initialized()):
        collective = _gather_distributed
    elif _has_xla_replicas():
        collective = _gather_xla
    else:
        return None
    # The bits travel as int32, which every device moves unchanged.
    return lambda row: collective(row.view(torch.int32), group).cpu().view(torch.float64).view(-1, len(row))


def _has_xla_replicas() -> bool:
    # Asking for the world size would start XLA in a process that has only imported it, as fairseq does.
    xla = sys.modules.get("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized() and xla.runtime.world_size() > 1


def _gather_distributed(row: Tensor, group: Any) -> Tensor:
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]  # "cpu:gloo,cuda:nccl"
    row = row.to("cpu" if "cpu" in devices else devices[0])
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, row, group=group)
    return torch.cat(rows)


def _gather_xla(row: Tensor, group: Any) -> Tensor:
    import torch_xla
    from torch_xla.core.xla_model import all_gather

    torch_xla.sync()  # Keeps the caller's pending work out of the collective's graph, which then compiles once.
    rows = all_gather(row.to(torch_xla.device()), groups=group)
    torch_xla.sync()
    return rows
