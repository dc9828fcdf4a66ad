"""Perplexity, and what the --report-* flags add to it: sums made on the device, and the metrics made from their totals.

Each tensor operation here is a launch on a GPU, so what can wait for the totals is done on the host.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.logging import metrics
from torch import Tensor

from xentw import LossOutput
from xentw.criterions.reports.sums import log_bits, log_mean
from xentw.losses.modules import ExactBuffers
from xentw.utils import perplexity
from xentw.weights import BANDS

# Checkpoints hold the histogram of the sentences' mean nll. A bin's centre is within 0.8% of each perplexity in it.
_HISTOGRAM = "_ppl_histogram"  # fairseq does not print a meter whose name starts with an underscore
_BINS_PER_NAT = 64
_OVERFLOW_BIN = 32 * _BINS_PER_NAT  # perplexities from exp(32), about 8e13
_NAN_BIN = _OVERFLOW_BIN + 1


class TokenReports(ExactBuffers):
    groups: Tensor | None  # classes x (each band, then all targets): 1 for a member
    edges: Tensor | None  # where each bin of the histogram starts

    def __init__(self, bands: Tensor | None, *, median_ppl: bool, pad: int) -> None:
        super().__init__()
        groups = edges = None
        if bands is not None:
            in_band = bands[:, None] == torch.arange(len(BANDS))  # a class may be in none
            groups = F.pad(in_band.long(), (0, 1), value=1)
            groups[pad] = 0
        if median_ppl:
            edges = torch.arange(_NAN_BIN) / _BINS_PER_NAT
            edges[0] = -math.inf
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("edges", edges, persistent=False)

    def forward(self, target: Tensor, kept: Tensor, outcome: LossOutput, *, accuracy: bool) -> dict[str, Tensor]:
        if not accuracy and self.groups is None and self.edges is None:
            return {}
        sums: dict[str, Tensor] = {}
        shape = (len(target), target.shape[1:].numel(), 1)
        nll = outcome.nll.detach().reshape(shape)
        members = kept.reshape(shape)  # sentences x positions x groups
        if self.groups is not None:
            # A target out of range has already made the loss NaN.
            members = F.embedding(target.reshape(shape[:2]).clamp(0, len(self.groups) - 1), self.groups)
        lengths = members.sum(1)
        if outcome.prediction is not None:
            tokens = lengths.sum(0)
            correct = (members * (outcome.prediction == target).reshape(shape)).sum((0, 1))
            if accuracy:
                sums |= {"n_correct": correct[-1], "total": tokens[-1]}
            if self.groups is not None:
                band_nll = torch.where(members[..., :-1] == 1, nll, 0).sum((0, 1))  # not a product: 0 * inf is NaN
                sums |= {"band_tokens": tokens[:-1], "band_nll": band_nll, "band_correct": correct[:-1]}
        if self.edges is not None:
            means = nll.sum(1) / lengths[:, -1:]  # NaN for a sentence with no target, which so reaches no edge
            sums["sentences_from_edge"] = (means >= self.edges).sum(0)
        return sums


def log_token_reports(totals: Mapping[str, Tensor]) -> None:
    if "nll_loss" in totals:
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
    if "sentences_from_edge" in totals:
        reached = totals["sentences_from_edge"]
        histogram = torch.cat([-reached.diff(), reached[-1:], totals["nll_loss"].isnan().double().view(1)])
        metrics.log_scalar(_HISTOGRAM, histogram)
        metrics.log_derived("median_ppl", _median_perplexity)


def _accuracy(meters: Any) -> float:
    """From the same two meters as stock's, so that an epoch resumed from its checkpoint is counted whole."""
    return round(100 * float(meters["n_correct"].sum) / (float(meters["total"].sum) or 1), 3)


def _median_perplexity(meters: Any) -> float | None:
    histogram = meters[_HISTOGRAM].sum
    if not isinstance(histogram, Tensor):
        return None
    counts = histogram.long()
    total = int(counts.sum())
    if total == 0 or counts[_NAN_BIN] > 0:
        return math.nan
    bins = torch.searchsorted(counts.cumsum(0), torch.tensor([(total - 1) // 2, total // 2]), right=True).tolist()
    middle = [math.inf if index == _OVERFLOW_BIN else math.exp((index + 0.5) / _BINS_PER_NAT) for index in bins]
    return round(sum(middle) / 2, 2)
