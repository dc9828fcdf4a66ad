"""What counts as a weight, and how one may be spelled, in every kind of weights file."""

import math
import re
from collections.abc import Iterable

import numpy as np

# The loss is computed in fp32, where anything larger is infinite.
LARGEST_WEIGHT = float(np.finfo(np.float32).max)

_NUMBER = re.compile(r"[+-]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE | re.A)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[0-9][\s.,'][0-9]{3}\b")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def shown(text: str) -> str:
    """A user's text, cut to fit in a one-line message."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def check_weight(weight: float, where: str, spelling: str) -> None:
    if math.isnan(weight) or weight > LARGEST_WEIGHT:
        raise ValueError(f"{where}: a weight must be finite (in fp32), got {spelling}")
    if weight < 0:
        raise ValueError(f"{where}: a weight must not be negative, got {spelling}")


def decimal_marks(numbers: Iterable[str]) -> set[str]:
    """The marks that these numbers prove to be decimal. `0,125` proves the comma; `1,250` proves nothing."""
    proofs = (text for text in numbers if is_number(text) and not _LIKE_THOUSANDS.fullmatch(text))
    return {mark for text in proofs for mark in ".," if mark in text}


def parse_weight(text: str, where: str, marks: set[str]) -> float:
    """Read one weight. `marks` holds the decimal marks that its file is known to use."""
    if not is_number(text):
        hint = "; write it without thousands separators" if _GROUPED.search(text) else ""
        raise ValueError(f"{where}: the weight {shown(text)} is not a number{hint}")
    if _LIKE_THOUSANDS.fullmatch(text) and (marks or {"."}) != {text[-4]}:
        decimal, whole = text.replace(",", ".") + "0", text[:-4] + text[-3:]
        raise ValueError(f"{where}: the weight {text!r} is ambiguous in this file; write {decimal} or {whole}")
    weight = float(text.replace(",", "."))
    check_weight(weight, where, shown(text))
    return weight
