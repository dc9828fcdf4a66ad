"""Class weights as a function of training counts. To add a scheme, write its function and list it in `_SCHEMES`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xentw.weights.vocabulary import Vocabulary


def _average_token_weighs_one(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return weights / np.average(weights, weights=counts)


def _from_one_to_e(log_gain: np.ndarray) -> np.ndarray:
    """`1 + (e - 1) * g / max(g)`, from `log g`, because `g` itself underflows for a large `T`."""
    return 1 + (math.e - 1) * np.exp(log_gain - log_gain.max())


def _inverse(counts: np.ndarray) -> np.ndarray:
    return _average_token_weighs_one(1 / counts, counts)


def _inverse_sqrt(counts: np.ndarray) -> np.ndarray:
    return _average_token_weighs_one(1 / np.sqrt(counts), counts)


def _effective_number(counts: np.ndarray, beta: float) -> np.ndarray:
    """Cui et al., 2019."""
    return _average_token_weighs_one((1 - beta) / (1 - beta**counts), counts)


def _exponential(counts: np.ndarray, decay: float) -> np.ndarray:
    """Gu et al., 2020: `g = exp(-T * f)`."""
    frequency = counts / np.median(counts)
    return _from_one_to_e(-decay * frequency)


def _chi_square(counts: np.ndarray, decay: float) -> np.ndarray:
    """Gu et al., 2020: `g = f ** 2 * exp(-T * f)`."""
    frequency = counts / np.median(counts)
    return _from_one_to_e(2 * np.log(frequency) - decay * frequency)


@dataclass(frozen=True)
class _Parameter:
    default: float
    accepts: Callable[[float], bool]
    expected: str


_BETA = _Parameter(0.999, lambda beta: 0 <= beta < 1, "beta, at least 0 and below 1")
_DECAY = _Parameter(1.75, lambda decay: 0 < decay < math.inf, "T, a finite number above 0")

_SCHEMES: dict[str, tuple[Callable[..., np.ndarray], _Parameter | None]] = {
    "inverse": (_inverse, None),
    "inverse_sqrt": (_inverse_sqrt, None),
    "effective_number": (_effective_number, _BETA),
    "exponential": (_exponential, _DECAY),
    "chi_square": (_chi_square, _DECAY),
}
SCHEMES = tuple(_SCHEMES)


def scheme_arguments(scheme: str, param: float | None) -> tuple[float, ...]:
    """Check a scheme's name and parameter, and return what its function takes after the counts."""
    if scheme not in _SCHEMES:
        raise ValueError(f"unknown class weight scheme {scheme!r}; expected one of {', '.join(SCHEMES)}")
    _, parameter = _SCHEMES[scheme]
    if parameter is None:
        if param is not None:
            raise ValueError(f"the class weight scheme {scheme} takes no parameter, got {param}")
        return ()
    if param is None:
        return (parameter.default,)
    if not parameter.accepts(param):
        raise ValueError(f"the parameter of the class weight scheme {scheme} is {parameter.expected}; got {param}")
    return (param,)


def scheme_weights(vocabulary: Vocabulary, scheme: str, param: float | None = None) -> np.ndarray:
    """One float64 weight a class. A class without a count weighs 1, and has no effect on the others."""
    arguments = scheme_arguments(scheme, param)
    counts = vocabulary.target_counts(
        f"the class weight scheme {scheme}",
        f"Count the training data with `xentw weights DATA --scheme {scheme} -o FILE`, and use --class-weights FILE.",
    )
    function, _ = _SCHEMES[scheme]
    weights = np.ones(len(vocabulary))
    weights[counts > 0] = function(counts[counts > 0], *arguments)
    return weights
