"""Logging outputs that sum over micro-batches and ranks, and the metrics made from their sums.

Outputs are float32 sums and int64 counts, whose keys and shapes depend on the flags alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.logging import metrics
from torch import Tensor


def sum_outputs(logging_outputs: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Each key's sum, in float64 on the CPU. A missing key counts as 0."""
    totals: dict[str, Tensor] = {}
    for output in logging_outputs:
        for key, value in output.items():
            value = value.cpu().double() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            totals[key] = totals[key] + value if key in totals else value
    return totals


def log_mean(name: str, total: Tensor | float, count: Tensor | float, factor: float) -> None:
    """Log `factor * total / count`, weighted by `count`, so that fairseq's averages over updates are sums over sums."""
    count = float(count)
    metrics.log_scalar(name, factor * float(total) / count if count else 0.0, count, round=3)


def log_bits(name: str, nats: Tensor | float, count: Tensor | float) -> None:
    log_mean(name, nats, count, 1 / math.log(2))
