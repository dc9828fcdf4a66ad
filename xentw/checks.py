"""Checks of single values, with messages that name the option."""

import math
import numbers
from collections.abc import Sequence

from torch import Tensor


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_number(name: str, value: float, *, most: float = math.inf, positive: bool = False) -> None:
    """Accept a finite number from 0 to `most`."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    if not (0 <= value <= most and value < math.inf) or (positive and value == 0):
        expected = f"in [0, {most}]" if most < math.inf else "finite and " + ("above 0" if positive else "at least 0")
        raise ValueError(f"{name} must be {expected}, not {value}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
