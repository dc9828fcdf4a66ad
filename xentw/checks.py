"""Checks of single values, with messages that name the option."""

import math
import numbers
from collections.abc import Sequence

from torch import Tensor

# A number in this range, its square and their reciprocals all fit float32, in which the losses are computed.
SMALLEST = 1e-18
LARGEST = 1e18


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_number(name: str, value: float, *, most: float = math.inf, positive: bool = False) -> None:
    """Accept a number from 0 to `most`. Without `most`, one that is not 0 must be within float32's reach."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    if most < math.inf:
        if not 0 <= value <= most:
            raise ValueError(f"{name} must be in [0, {most}], not {value}")
        return
    if positive and not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    if value != 0 and not SMALLEST <= value <= LARGEST:
        raise ValueError(f"{name} must be between {SMALLEST} and {LARGEST} to be computed in float32, not {value}")


def check_count(name: str, value: int) -> None:
    """Accept a whole number from 1 on."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
