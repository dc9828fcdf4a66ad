"""Perplexity, and its median over sequences."""

import math
import statistics

import torch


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


def _sequence_means(nll: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's mean over its kept tokens, and whether it has any."""
    if nll.dim() != 2 or mask.shape != nll.shape:
        raise ValueError(f"expected nll and mask of one shape, batch x time; got {nll.shape} and {mask.shape}")
    mask = mask.bool()
    nll = nll.detach().to(torch.promote_types(nll.dtype, torch.float32))
    lengths = mask.sum(dim=1)
    return torch.where(mask, nll, 0).sum(dim=1) / lengths.clamp(min=1), lengths > 0
