"""Softmax in fp32 with a temperature, and perplexity."""

import math
import statistics

import torch


def softmax(x: torch.Tensor, dim: int, onnx_trace: bool = False, temperature: float = 1.0) -> torch.Tensor:
    """`softmax(x / temperature)` along `dim`, computed and returned in fp32.

    Args:
        x: scores of any shape and floating dtype. The result has that shape.
        dim: the axis of the classes.
        onnx_trace: accepted for fairseq's callers. The cast is always a step of its own, the form that exports.
        temperature: a finite number above 0. Above 1 it flattens the distribution.

    Example:
        >>> softmax(torch.tensor([1.0, 9.0]).log(), dim=0, temperature=2.0)
        tensor([0.2500, 0.7500])
    """
    return _tempered(x, temperature).softmax(dim)


def log_softmax(x: torch.Tensor, dim: int, onnx_trace: bool = False, temperature: float = 1.0) -> torch.Tensor:
    """`log_softmax(x / temperature)` along `dim`, computed and returned in fp32.

    Args:
        x: scores of any shape and floating dtype. The result has that shape.
        dim: the axis of the classes.
        onnx_trace: accepted for fairseq's callers. The cast is always a step of its own, the form that exports.
        temperature: a finite number above 0. Above 1 it flattens the distribution.

    Example:
        >>> log_softmax(torch.zeros(2, dtype=torch.bfloat16), dim=0)
        tensor([-0.6931, -0.6931])
    """
    return _tempered(x, temperature).log_softmax(dim)


def _tempered(x: torch.Tensor, temperature: float) -> torch.Tensor:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a finite number above 0, got {temperature}")
    # The cast comes first, since dividing by a small temperature overflows fp16.
    return x.float() if temperature == 1 else x.float() / temperature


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
