"""How a weight is spelled, and which values it may have."""

import contextlib
import re
import tokenize
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from xentw.weights.schemes import LARGEST_WEIGHT, SMALLEST_WEIGHT

_NUMBER = re.compile(r"[+-]?((\d+\.?|\d*[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")
_HAS_THOUSANDS = re.compile(r"\d[\s.,']\d{3}\b")


def shown(text: str) -> str:
    """A user's text for a message: quoted, short, and without control codes."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def decimal_marks(spellings: Sequence[str]) -> set[str]:
    """The marks that these numbers prove to be decimal. `0,125` proves the comma, and `1,250` proves nothing."""
    text = "".join(spellings)
    present = [mark for mark in ".," if mark in text]
    return {mark for mark in present if any(mark in one and not _LIKE_THOUSANDS.fullmatch(one) for one in spellings)}


def parse_weight(text: str, where: str, marks: set[str]) -> float:
    """Read one weight, or raise an error that starts with `where`. `marks` holds the file's decimal marks.

    >>> parse_weight("1,250", "weights.csv, line 2", marks={","})
    1.25
    """
    if not is_number(text):
        hint = "; write it without thousands separators" if _HAS_THOUSANDS.search(text) else ""
        raise ValueError(f"{where}: the weight {shown(text)} is not a number{hint}")
    grouped = _LIKE_THOUSANDS.fullmatch(text)
    if grouped and marks != {grouped["mark"]}:
        decimal = text.replace(",", ".") + "0"
        whole = text.replace(grouped["mark"], "")
        raise ValueError(f"{where}: the weight {text!r} is ambiguous in this file; write {decimal} or {whole}")

    weight = float(text.replace(",", "."))
    if not 0 <= weight <= LARGEST_WEIGHT:
        raise ValueError(f"{where}: a weight must be finite (in fp32) and not negative, got {shown(text)}")
    if 0 < weight < SMALLEST_WEIGHT:
        raise ValueError(f"{where}: the weight {shown(text)} is too small for fp32; write 0, or at least 1.2e-38")
    return weight


def parse_weights(
    spellings: Sequence[str], lines: np.ndarray, where: Callable[[int], str], marks: set[str]
) -> np.ndarray:
    """`parse_weight` of each, as float64, from these `lines`. Only unusual ones are checked one by one."""
    values = np.full(len(spellings), np.nan)
    allowed = f"+-0123456789eE{''.join(marks)}".encode()  # `float` would take `1_0` for 10
    if len(marks) == 1 and not "".join(spellings).encode(errors="replace").translate(None, delete=allowed):
        with_points = [spelling.replace(",", ".") for spelling in spellings] if "," in marks else spellings
        with contextlib.suppress(ValueError):
            values = np.fromiter(map(float, with_points), np.float64, len(spellings))
    for index in faults(values):
        values[index] = parse_weight(spellings[index], where(lines[index]), marks)
    return values


def is_array(path: Path) -> bool:
    """Whether `numpy.save` wrote this file, whatever its name."""
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def read_array(path: Path) -> np.ndarray:
    """The weights in a file of `numpy.save`, as float64."""
    try:  # Mapping never unpickles, and allocates nothing on the word of a damaged header.
        values = np.lib.format.open_memmap(path, mode="r").astype(np.float64, casting="same_kind", subok=False)
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: not a NumPy file of numbers ({error})") from None
    for index in faults(values):
        parse_weight(str(values.flat[index]), f"{path}, index {index}", {"."})  # raises
    return values


def faults(values: np.ndarray) -> np.ndarray:
    """The flat indices of the values that are no weights."""
    in_range = (values >= SMALLEST_WEIGHT) & (values <= LARGEST_WEIGHT)
    return np.flatnonzero(~in_range & (values != 0))
