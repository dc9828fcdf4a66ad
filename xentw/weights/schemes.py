"""Class weights as a function of training counts. To add a scheme, write its function and list it in `_SCHEMES`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The loss is computed in fp32. Anything larger is infinite there, and anything smaller loses digits or becomes 0.
LARGEST_WEIGHT = torch.finfo(torch.float32).max
SMALLEST_WEIGHT = torch.finfo(torch.float32).tiny


def _average_token_weighs_one(weights: Tensor, counts: Tensor) -> Tensor:
    return weights / ((weights * counts).sum() / counts.sum())


def _from_one_to_e(log_gain: Tensor) -> Tensor:
    """`1 + (e - 1) * g / max(g)`, from `log g`, because `g` itself underflows for a large `T`."""
    return 1 + (math.e - 1) * torch.exp(log_gain - log_gain.max())


def _inverse(counts: Tensor) -> Tensor:
    return _average_token_weighs_one(1 / counts, counts)


def _inverse_sqrt(counts: Tensor) -> Tensor:
    return _average_token_weighs_one(1 / torch.sqrt(counts), counts)


def _effective_number(counts: Tensor, beta: float) -> Tensor:
    """Cui et al., 2019."""
    return _average_token_weighs_one((1 - beta) / (1 - beta**counts), counts)


def _exponential(counts: Tensor, decay: float) -> Tensor:
    """Gu et al., 2020: `g = exp(-T * f)`."""
    frequency = counts / counts.quantile(0.5)
    return _from_one_to_e(-decay * frequency)


def _chi_square(counts: Tensor, decay: float) -> Tensor:
    """Gu et al., 2020: `g = f ** 2 * exp(-T * f)`."""
    frequency = counts / counts.quantile(0.5)
    return _from_one_to_e(2 * torch.log(frequency) - decay * frequency)


@dataclass(frozen=True)
class _Parameter:
    default: float
    accepts: Callable[[float], bool]
    expected: str


_BETA = _Parameter(default=0.999, accepts=lambda beta: 0 <= beta < 1, expected="beta, at least 0 and below 1")
_DECAY = _Parameter(default=1.75, accepts=lambda decay: 0 < decay < math.inf, expected="T, a finite number above 0")

_SCHEMES: dict[str, Callable[..., Tensor]] = {
    "inverse": _inverse,
    "inverse_sqrt": _inverse_sqrt,
    "effective_number": _effective_number,
    "exponential": _exponential,
    "chi_square": _chi_square,
}
_PARAMETERS = {"effective_number": _BETA, "exponential": _DECAY, "chi_square": _DECAY}
SCHEMES = tuple(_SCHEMES)


def scheme_arguments(scheme: str, param: float | None) -> tuple[float, ...]:
    """Check a scheme's name and parameter, and return what its function takes after the counts."""
    if scheme not in _SCHEMES:
        raise ValueError(f"unknown class weight scheme {scheme!r}; expected one of {', '.join(SCHEMES)}")
    parameter = _PARAMETERS.get(scheme)
    if parameter is None:
        if param is not None:
            raise ValueError(f"the class weight scheme {scheme} takes no parameter, got {param}")
        return ()
    if param is None:
        return (parameter.default,)
    if not parameter.accepts(param):
        raise ValueError(f"the parameter of the class weight scheme {scheme} is {parameter.expected}; got {param}")
    return (param,)


def scheme_weights(counts: Tensor, scheme: str, param: float | None = None) -> Tensor:
    """`class_weights` in float64, for counts that have been checked."""
    arguments = scheme_arguments(scheme, param)
    seen = counts > 0
    weights = _SCHEMES[scheme](counts[seen], *arguments)
    if not ((weights >= SMALLEST_WEIGHT) & (weights <= LARGEST_WEIGHT)).all():
        counted = f"counts from {counts[seen].min():g} to {counts.max():g}"
        raise ValueError(f"the class weight scheme {scheme} gives weights that fp32 cannot hold, for {counted}")
    return torch.ones_like(counts).masked_scatter(seen, weights)


def class_weights(counts: Tensor | Sequence[float], scheme: str, param: float | None = None) -> Tensor:
    """One float32 weight a class, from how often each is a training target, on the device of `counts`.

    With `n` a class's count, and `f` its count over the median one, the weight is, by `scheme`:

        inverse             1 / n                            scaled so that the mean target weighs 1
        inverse_sqrt        1 / sqrt(n)                      the same
        effective_number    (1 - beta) / (1 - beta ** n)     the same; `param` is beta, by default 0.999
        exponential         1 + (e - 1) * g / max(g)         g = exp(-T * f); `param` is T, by default 1.75
        chi_square          the same                         g = f ** 2 * exp(-T * f)

    A class whose count is 0 weighs 1, and has no effect on the others.

    Args:
        counts: one number a class, in index order, as a tensor of shape (classes,) or a list.
        scheme: one of the names above.
        param: beta or T. The first two schemes take none.

    Returns:
        A tensor of shape (classes,), for the `weight` of a loss.

    >>> class_weights([3, 1], "inverse")
    tensor([0.6667, 2.0000])
    """
    if isinstance(counts, Mapping):  # torch would look up the keys 0, 1, ..., and a `Counter` has them all
        raise TypeError("counts must be a tensor or a list, with one count for each class in index order")
    given = counts.detach() if isinstance(counts, Tensor) else torch.tensor(counts, dtype=torch.float64)
    exact = given.cpu().double()
    if exact.dim() != 1:
        raise ValueError(f"counts must be a vector with one count for each class, got shape {tuple(exact.shape)}")
    bad = (~exact.isfinite() | (exact < 0)).nonzero().flatten().tolist()
    if bad:
        raise ValueError(f"counts must be finite and not negative, got {exact[bad[0]].item()} for class {bad[0]}")
    if not exact.any():
        raise ValueError("counts must have a class whose count is above 0")
    return scheme_weights(exact, scheme, param).to(given.device, torch.float32)
