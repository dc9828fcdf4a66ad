"""How a weight is spelled, and which values it may have."""

import re
from collections.abc import Iterable

import torch

# The loss is computed in fp32. Anything larger is infinite there, and anything smaller loses digits or becomes 0.
LARGEST_WEIGHT = torch.finfo(torch.float32).max
SMALLEST_WEIGHT = torch.finfo(torch.float32).tiny

_NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")
_HAS_THOUSANDS = re.compile(r"\d[\s.,']\d{3}\b")
_NOT_ZERO = re.compile(r"[^eE]*[1-9]")  # `float` turns 1e-400 into 0


def shown(text: str) -> str:
    """A user's text for a message: quoted, short, and without control codes."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def decimal_marks(numbers: Iterable[str]) -> set[str]:
    """The marks that these numbers prove to be decimal. `0,125` proves the comma; `1,250` proves nothing."""
    proofs = (text for text in numbers if is_number(text) and not _LIKE_THOUSANDS.fullmatch(text))
    return {mark for text in proofs for mark in ".," if mark in text}


def parse_weight(text: str, where: str, marks: set[str]) -> float:
    """Read one weight, or raise an error that starts with `where`.

    `marks` holds the decimal marks that the file is known to use. With none, a point is taken to be decimal.

    >>> parse_weight("1,250", "weights.csv, line 2", marks={","})
    1.25
    """
    if not is_number(text):
        hint = "; write it without thousands separators" if _HAS_THOUSANDS.search(text) else ""
        raise ValueError(f"{where}: the weight {shown(text)} is not a number{hint}")
    grouped = _LIKE_THOUSANDS.fullmatch(text)
    if grouped and (marks or {"."}) != {grouped["mark"]}:
        decimal = text.replace(",", ".") + "0"
        whole = text.replace(grouped["mark"], "")
        raise ValueError(f"{where}: the weight {text!r} is ambiguous in this file; write {decimal} or {whole}")

    weight = float(text.replace(",", "."))
    if not 0 <= weight <= LARGEST_WEIGHT:
        raise ValueError(f"{where}: a weight must be finite (in fp32) and not negative, got {shown(text)}")
    if weight < SMALLEST_WEIGHT and _NOT_ZERO.match(text):
        raise ValueError(f"{where}: the weight {shown(text)} is too small for fp32; write 0, or at least 1.2e-38")
    return weight
