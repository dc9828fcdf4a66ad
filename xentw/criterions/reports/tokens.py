"""Perplexity, and what the --report-* flags add to it: sums made on the device, and the metrics made from their totals.

Each tensor operation here is a launch on a GPU, so what can wait for the totals is done on the host.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from fairseq.logging import metrics
from fairseq.logging.meters import MetersDict
from torch import Tensor

from xentw import LossOutput
from xentw._compat.torch import ExactBuffers
from xentw.criterions.reports.sums import log_bits, log_mean
from xentw.utils import perplexity
from xentw.weights import BANDS

# Checkpoints hold the histogram of the sentences' mean nll. A bin's centre is within 0.8% of each perplexity in it.
_HISTOGRAM = "_ppl_histogram"  # fairseq does not print a meter whose name starts with an underscore
_BINS_PER_NAT = 64
_OVERFLOW_BIN = 32 * _BINS_PER_NAT  # perplexities from exp(32), about 8e13
_NAN_BIN = _OVERFLOW_BIN + 1

# The groups that targets are counted in.
_EACH_BAND = slice(len(BANDS))
_ALL_TARGETS = -1


class TokenReports(ExactBuffers):
    """Makes the sums behind accuracy, the frequency bands and the median perplexity, for those that are asked for."""

    groups: Tensor | None  # classes x (each band, then all targets): 1 for a member
    edges: Tensor | None  # where each bin of the histogram starts

    def __init__(self, bands: Tensor | None, *, median_ppl: bool, pad: int) -> None:
        """`bands` has each class's index into `BANDS`, or any other number for a class that is in none."""
        super().__init__()
        groups = edges = None
        if bands is not None:
            in_band = bands[:, None] == torch.arange(len(BANDS))
            groups = F.pad(in_band.long(), (0, 1), value=1)
            groups[pad] = 0
        if median_ppl:
            edges = torch.arange(_NAN_BIN) / _BINS_PER_NAT
            edges[0] = -math.inf
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("edges", edges, persistent=False)

    def forward(self, target: Tensor, kept: Tensor, outcome: LossOutput, *, accuracy: bool) -> dict[str, Tensor]:
        """All arguments have one row a sentence. `kept` marks the positions that have a target."""
        sentences, positions = len(target), target.shape[1:].numel()
        nll = outcome.nll.reshape(sentences, positions, 1)
        if self.groups is None:
            members = kept.reshape(sentences, positions, 1)
        else:
            # A target out of range has already made the loss NaN.
            classes = target.reshape(sentences, positions).clamp(0, len(self.groups) - 1)
            members = F.embedding(classes, self.groups)  # sentences x positions x groups
        lengths = members.sum(1)  # sentences x groups

        sums: dict[str, Tensor] = {}
        if outcome.prediction is not None:
            is_right = (outcome.prediction == target).reshape(sentences, positions, 1)
            tokens = lengths.sum(0)
            correct = (members * is_right).sum((0, 1))
            if accuracy:
                sums["n_correct"] = correct[_ALL_TARGETS]
                sums["total"] = tokens[_ALL_TARGETS]
            if self.groups is not None:
                in_band = members[..., _EACH_BAND] == 1
                sums["band_tokens"] = tokens[_EACH_BAND]
                sums["band_nll"] = torch.where(in_band, nll, 0).sum((0, 1))  # not a product: 0 * inf is NaN
                sums["band_correct"] = correct[_EACH_BAND]
        if self.edges is not None:
            # NaN for a sentence with no target, which so reaches no edge.
            means = nll.sum(1) / lengths[:, _ALL_TARGETS, None]
            sums["sentences_from_edge"] = (means >= self.edges).sum(0, dtype=torch.int32)
        return sums


def log_token_reports(totals: Mapping[str, Tensor]) -> None:
    if "nll_loss" in totals:
        metrics.log_derived("ppl", _perplexity)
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
        between_edges = -reached.diff()
        past_last_edge = reached[-1:]
        has_nan = totals["nll_loss"].isnan().double().view(1)
        histogram = torch.cat([between_edges, past_last_edge, has_nan])
        metrics.log_scalar(_HISTOGRAM, histogram)
        metrics.log_derived("median_ppl", _median_perplexity)


def _perplexity(meters: MetersDict) -> float:
    return round(perplexity(float(meters["nll_loss"].avg or 0), base=2), 2)


def _accuracy(meters: MetersDict) -> float:
    """From the same two meters as stock's, so that an epoch resumed from its checkpoint is counted whole."""
    return round(100 * float(meters["n_correct"].sum) / (float(meters["total"].sum) or 1), 3)


def _median_perplexity(meters: MetersDict) -> float | None:
    histogram = meters[_HISTOGRAM].sum
    if not isinstance(histogram, Tensor):
        return None
    counts = histogram.long()
    total = int(counts.sum())
    if total == 0 or counts[_NAN_BIN] > 0:
        return math.nan
    middle_ranks = torch.tensor([(total - 1) // 2, total // 2])
    bins = torch.searchsorted(counts.cumsum(0), middle_ranks, right=True).tolist()
    middle = [math.inf if index == _OVERFLOW_BIN else math.exp((index + 0.5) / _BINS_PER_NAT) for index in bins]
    return round(sum(middle) / 2, 2)
