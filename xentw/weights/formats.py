"""What both kinds of weights file share: how a weight is spelled, the headings of columns, JSON and `.npy`."""

import json
import re
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

LARGEST_WEIGHT = float(np.finfo(np.float32).max)  # The loss is computed in fp32, where anything larger is infinite.

WEIGHT = re.compile(r"(.*[ _.-])?weights?", re.I)
VALUE = re.compile(r"w|value|score|prior|probability|proportion|count|freq|frequency", re.I)
INDEX = re.compile(r"(.*[ _.-])?(ids?|idx|index)|Unnamed: 0|", re.I)  # pandas and R leave its heading empty
# Their first line, above rows that start with that index: `,0,1` or `,emotion,gain`, and R's `"","x"` or `"x"`.
NAMELESS = re.compile(r'(?:"")?([,;\t])(0(\1\d+)*|"?[^\W\d]\w*"?(\1"?[^\W\d]\w*"?)*)\r?\n(?!\1|""\1)|"x"\r?\n')

is_number = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A).fullmatch
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def named(headings: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [column for column, heading in enumerate(headings) if pattern.fullmatch(heading)]


def decimal_marks(numbers: Iterable[str]) -> set[str]:
    """The marks that these numbers prove to be decimal. `0,125` proves the comma; `1,250` proves nothing."""
    proofs = (text for text in numbers if is_number(text) and not _LIKE_THOUSANDS.fullmatch(text))
    return {mark for text in proofs for mark in ".," if mark in text}


def parse_weight(text: str, where: str, marks: set[str]) -> float:
    """Read one weight. `marks` holds the decimal marks that its file is known to use."""
    if not is_number(text):
        hint = "; write it without thousands separators" if re.search(r"\d[\s.,']\d{3}\b", text) else ""
        raise ValueError(f"{where}: the weight {shown(text)} is not a number{hint}")
    if _LIKE_THOUSANDS.fullmatch(text) and (marks or {"."}) != {text[-4]}:
        decimal, whole = text.replace(",", ".") + "0", text[:-4] + text[-3:]
        raise ValueError(f"{where}: the weight {text!r} is ambiguous in this file; write {decimal} or {whole}")
    if not 0 <= (weight := float(text.replace(",", "."))) <= LARGEST_WEIGHT:
        raise ValueError(f"{where}: a weight must be finite (in fp32) and not negative, got {shown(text)}")
    return weight


def decoded(path: Path, contents: bytes, first_line: int = 1) -> str:
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8 text or CSV") from None


def json_table(path: Path, text: str) -> tuple[list[str], list[list[str]]]:
    """The headings and rows of a list, an object, a list of records, or an object of columns as pandas writes it."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if twice := [key for key, value in pairs if values[key] != value]:
            raise ValueError(f"{path}: {shown(twice[0])} is listed twice, with different values")
        return values

    try:
        data = json.loads(text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=unique)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path}, line {getattr(error, 'lineno', 1)}: not valid JSON: {error}") from None
    items = list(data.values()) if isinstance(data, dict) else data
    if not items or not all(isinstance(item, dict) for item in items):
        headings, rows = (["", "value"], map(list, data.items())) if isinstance(data, dict) else ([], data)
    elif isinstance(data, dict):
        headings, rows = ["", *data], [[key, *(column.get(key) for column in items)] for key in items[0]]
    else:
        headings, rows = list(items[0]), [[record.get(key) for key in items[0]] for record in items]
    # `[0.5]` is R's spelling of 0.5.
    return headings, [[" ".join(map(str, _as_list(cell))) for cell in _as_list(row)] for row in rows]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_array(path: Path) -> np.ndarray:
    try:  # Mapping never unpickles, and allocates nothing on the word of a damaged header.
        values = np.lib.format.open_memmap(path, mode="r").astype(np.float64, casting="same_kind", subok=False)
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: not a NumPy file of numbers ({error})") from None
    for index in np.flatnonzero(~((values >= 0) & (values <= LARGEST_WEIGHT))):
        parse_weight(str(values.flat[index]), f"{path}, index {index}", {"."})  # raises
    return values
