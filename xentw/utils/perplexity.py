"""Perplexity, and its median over sequences."""

import math
import statistics

import torch


def perplexity(nll: float | torch.Tensor, base: float = math.e) -> float:
    """`base ** nll` for a mean negative log-likelihood, and `inf` where that overflows.

    Args:
        nll: a number, or a tensor of one element.
        base: the default suits nats, which every loss here returns. For the bits in fairseq's logs, pass 2.

    Example:
        >>> perplexity(3.0, base=2)
        8.0
        >>> perplexity(5000.0)
        inf
    """
    try:
        return math.pow(base, nll.item() if isinstance(nll, torch.Tensor) else nll)
    except OverflowError:
        return math.inf


def median_perplexity(nll: torch.Tensor, mask: torch.Tensor) -> float:
    """The median over sequences of exp(mean nats a kept token).

    Args:
        nll: each token's negative log-likelihood in nats, of shape `(batch, time)`.
        mask: true at kept tokens, of the same shape. Sequences with no kept token are left out.

    Returns:
        The median. It is NaN when no sequence remains, or when a kept token's `nll` is NaN.

    Example:
        >>> nll = torch.tensor([[2.0, 8.0], [3.0, 1e9], [50.0, 50.0]]).log()
        >>> round(median_perplexity(nll, torch.tensor([[True, True], [True, False], [True, True]])), 4)
        4.0
    """
    if nll.dim() != 2 or mask.shape != nll.shape:
        raise ValueError(f"expected nll and mask of one shape, batch x time; got {nll.shape} and {mask.shape}")
    is_kept = mask.bool()
    nats = nll.detach().to(torch.promote_types(nll.dtype, torch.float32))
    totals = torch.where(is_kept, nats, 0).sum(dim=1)  # batch
    lengths = is_kept.sum(dim=1)  # batch
    means = (totals / lengths)[lengths > 0]

    perplexities = [perplexity(mean) for mean in means.tolist()]
    if not perplexities or any(map(math.isnan, perplexities)):
        return math.nan
    return statistics.median(perplexities)
