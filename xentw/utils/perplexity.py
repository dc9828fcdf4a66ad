"""Perplexity, and its median over sequences."""

import math
import statistics

import torch

# A bin's centre is within exp(1 / 128), or 0.8%, of every perplexity in it.
_BINS_PER_NAT = 64
_OVERFLOW_BIN = 32 * _BINS_PER_NAT  # perplexities from exp(32), about 8e13
_NAN_BIN = _OVERFLOW_BIN + 1


def perplexity(nll: float | torch.Tensor, base: float = math.e) -> float:
    """`base ** nll` for a mean negative log-likelihood, and `inf` where that overflows.

    The default suits nats, which every loss here returns. For the bits in fairseq's logs, pass `base=2`.

    >>> perplexity(3.0, base=2), perplexity(5000.0)
    (8.0, inf)
    """
    try:
        return math.pow(base, nll.item() if isinstance(nll, torch.Tensor) else nll)
    except OverflowError:
        return math.inf


def median_perplexity(nll: torch.Tensor, mask: torch.Tensor) -> float:
    """The median over sequences of exp(mean nats a kept token).

    `nll` is in nats and `mask` is true at kept tokens, both batch x time. Sequences with no kept token are left out.
    The result is NaN when none remains, or when a kept token's `nll` is NaN.

    >>> nll = torch.tensor([[2.0, 8.0], [3.0, 1e9], [50.0, 50.0]]).log()
    >>> round(median_perplexity(nll, torch.tensor([[True, True], [True, False], [True, True]])), 4)
    4.0
    """
    means, kept = _sequence_means(nll, mask)
    perplexities = [perplexity(mean) for mean in means[kept].tolist()]
    if not perplexities or any(map(math.isnan, perplexities)):
        return math.nan
    return statistics.median(perplexities)


def perplexity_histogram(nll: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Int64 counts of the sequences by perplexity. Unlike medians, these add up over batches and ranks.

    Takes the arguments of `median_perplexity`. Shapes are static, and nothing is read on the host.
    """
    means, kept = _sequence_means(nll, mask)
    bins = torch.where(means.isnan(), _NAN_BIN, (means * _BINS_PER_NAT).clamp(0, _OVERFLOW_BIN)).long()
    return torch.zeros(_NAN_BIN + 1, dtype=torch.int64, device=nll.device).scatter_add(0, bins, kept.long())


def median_from_histogram(histogram: torch.Tensor) -> float:
    """`median_perplexity` within 1%, from a sum of `perplexity_histogram`s. It is `inf` from about 8e13 up."""
    counts = torch.as_tensor(histogram).cpu().long()
    total = int(counts.sum())
    if total == 0 or counts[_NAN_BIN] > 0:
        return math.nan
    middle_ranks = torch.tensor([(total - 1) // 2, total // 2])
    bins = torch.searchsorted(counts.cumsum(0), middle_ranks, right=True).tolist()
    return sum(math.inf if index == _OVERFLOW_BIN else math.exp((index + 0.5) / _BINS_PER_NAT) for index in bins) / 2


def _sequence_means(nll: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's mean over its kept tokens, and whether it has any."""
    if nll.dim() != 2 or mask.shape != nll.shape:
        raise ValueError(f"expected nll and mask of one shape, batch x time; got {nll.shape} and {mask.shape}")
    mask = mask.bool()
    nll = nll.detach().to(torch.promote_types(nll.dtype, torch.float32))
    lengths = mask.sum(dim=1)
    return torch.where(mask, nll, 0).sum(dim=1) / lengths.clamp(min=1), lengths > 0
