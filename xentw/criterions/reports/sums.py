"""Logging outputs that sum over micro-batches and ranks, and the metrics made from their sums.

Outputs are float32 sums and int64 counts, whose keys and shapes depend on the flags alone.
"""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence

import torch
from fairseq.logging import metrics
from torch import Tensor

LoggingOutput = dict[str, Tensor | int | float]


def sum_outputs(logging_outputs: Sequence[LoggingOutput]) -> dict[str, Tensor]:
    """Each key's sum, in float64 on the CPU. A missing key counts as 0.

    A subclass may log anything else for its own `reduce_metrics`. What is no number, or changes shape, is left out.
    """
    columns: dict[str, list[Tensor]] = {}
    for output in logging_outputs:
        for key, value in output.items():
            if isinstance(value, Tensor):
                columns.setdefault(key, []).append(value.detach().cpu().double())
            elif isinstance(value, numbers.Real):
                columns.setdefault(key, []).append(torch.tensor(value, dtype=torch.float64))
    return {
        key: torch.stack(values).sum(0)
        for key, values in columns.items()
        if all(value.shape == values[0].shape for value in values)
    }


def log_mean(name: str, total: Tensor | float, count: Tensor | float, factor: float) -> None:
    """Log `factor * total / count`, weighted by `count`, so that fairseq's averages over updates are sums over sums."""
    count = float(count)
    metrics.log_scalar(name, factor * float(total) / count if count else 0.0, count, round=3)


def log_bits(name: str, nats: Tensor | float, count: Tensor | float) -> None:
    log_mean(name, nats, count, 1 / math.log(2))


def log_losses(totals: Mapping[str, Tensor], terms: Iterable[str]) -> None:
    """Log `loss`, `nll_loss` and those of `terms` that are in `totals`, in bits."""
    log_bits("loss", totals.get("loss", 0), totals.get("sample_size", 0))
    if "nll_loss" in totals:  # a task that builds its own logging output may have none
        log_bits("nll_loss", totals["nll_loss"], totals.get("ntargets", totals.get("ntokens", 0)))
    for name in dict.fromkeys(terms):
        if name in totals:
            log_bits(name, totals[name], totals["sample_size"])
