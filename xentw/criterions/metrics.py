"""Logging outputs that sum over micro-batches and ranks, and the metrics made from their sums.

Outputs are float32 sums and int64 counts, whose keys and shapes depend on the flags alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.logging import metrics
from torch import Tensor

from xentw.utils.perplexity import median_from_histogram, perplexity
from xentw.weights import BANDS

_HISTOGRAM = "_ppl_histogram"  # fairseq does not print a meter whose name starts with an underscore


def band_outputs(band: Tensor, kept: Tensor, nll: Tensor, correct: Tensor) -> dict[str, Tensor]:
    """Sums for each frequency band, from one value a position."""
    members = (band.reshape(-1, 1) == torch.arange(len(BANDS), device=band.device)) & kept.reshape(-1, 1)
    return {
        "band_tokens": members.sum(0),
        "band_nll": torch.where(members, nll.reshape(-1, 1), 0.0).sum(0),
        "band_correct": (members & correct.reshape(-1, 1)).sum(0),
    }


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


def log_token_metrics(totals: Mapping[str, Tensor]) -> None:
    log_bits("loss", totals.get("loss", 0), totals.get("sample_size", 0))
    log_bits("nll_loss", totals.get("nll_loss", 0), totals.get("ntokens", 0))
    metrics.log_derived("ppl", lambda meters: round(perplexity(float(meters["nll_loss"].avg or 0), base=2), 2))
    if "total" in totals:
        metrics.log_scalar("total", int(totals["total"]))
        metrics.log_scalar("n_correct", int(totals["n_correct"]))
        metrics.log_derived("accuracy", _accuracy)
    if "band_tokens" in totals:
        sums = zip(BANDS, totals["band_tokens"], totals["band_nll"], totals["band_correct"], strict=True)
        for band, tokens, nll, correct in sums:
            if tokens:  # a band with no target has no score, which is not a score of 0
                log_bits(f"nll_{band}", nll, tokens)
                log_mean(f"accuracy_{band}", correct, tokens, 100)
    if "ppl_histogram" in totals:
        metrics.log_scalar(_HISTOGRAM, totals["ppl_histogram"])
        metrics.log_derived("median_ppl", _median_perplexity)


def _accuracy(meters: Any) -> float:
    """From the same two meters as stock's, so that an epoch resumed from its checkpoint is counted whole."""
    return round(100 * float(meters["n_correct"].sum) / (float(meters["total"].sum) or 1), 3)


def _median_perplexity(meters: Any) -> float | None:
    histogram = meters[_HISTOGRAM].sum
    return round(median_from_histogram(histogram), 2) if isinstance(histogram, Tensor) else None
