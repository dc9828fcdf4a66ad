"""What both kinds of weights file share: the headings of columns, UTF-8, JSON and `.npy`."""

import json
import re
import sys
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xentw.weights.numbers import LARGEST_WEIGHT, SMALLEST_WEIGHT, parse_weight, shown

WEIGHT = re.compile(r"(.*[ _.-])?weights?", re.I)
VALUE = re.compile(r"w|value|score|prior|probability|proportion|count|freq|frequency", re.I)
INDEX = re.compile(r"(.*[ _.-])?(ids?|idx|index)|Unnamed: 0|", re.I)  # pandas and R leave its heading empty
# Their first line, above rows that start with that index: `,0,1` or `,emotion,gain`, and R's `"","x"` or `"x"`.
NAMELESS = re.compile(r'(?:"")?([,;\t])(0(\1\d+)*|"?[^\W\d]\w*"?(\1"?[^\W\d]\w*"?)*)\r?\n(?!\1|""\1)|"x"\r?\n')


@dataclass(frozen=True)
class Cells:
    """A table whose rows may be made one at a time, and so can be gone through only once."""

    headings: list[str]
    rows: Iterable[list[str]]


def named(headings: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    """The columns whose headings match."""
    return [column for column, heading in enumerate(headings) if pattern.fullmatch(heading)]


def decoded(path: Path, contents: bytes, first_line: int = 1) -> str:
    """`contents`, which start on `first_line` of the file, as text."""
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8 text or CSV") from None


def json_cells(path: Path, text: str, *, keep_spelling: bool) -> Cells:
    """The table in a list, an object, a list of records, or an object of columns as pandas writes it.

    With `keep_spelling`, numbers stay as they were written, since they may be tokens. That takes more memory.
    """
    data = _parse_json(path, text, keep_spelling)
    headings: list[str]
    rows: Iterable[object]
    if not isinstance(data, dict):
        headings, rows = [], _as_list(data)
        if records := _all_objects(_as_list(data)):
            headings = list(records[0])
            rows = ([record.get(key) for key in headings] for record in records)
    elif columns := _all_objects(list(data.values())):
        headings = ["", *data]
        rows = ([key, *(column.get(key) for column in columns)] for key in columns[0])
    else:
        headings = ["", "value"]
        rows = ([key, value] for key, value in data.items())
    return Cells(headings, ([_cell_text(cell) for cell in _as_list(row)] for row in rows))


def _parse_json(path: Path, text: str, keep_spelling: bool) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        values = dict(pairs)
        for key, value in pairs:
            if values[key] != value:
                raise ValueError(f"{path}: {shown(key)} is listed twice, with different values")
        return values

    try:
        return json.loads(
            text,
            parse_float=str if keep_spelling else _small_float,
            parse_int=str if keep_spelling else _small_int,
            parse_constant=str,
            object_pairs_hook=without_repeats,
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path}, line {getattr(error, 'lineno', 1)}: not valid JSON: {error}") from None


def _small_float(spelling: str) -> float | str:
    """A float takes half the memory of a string. A zero keeps its spelling, which may be that of 1e-400."""
    return float(spelling) or sys.intern(spelling)


def _small_int(spelling: str) -> int | str:
    return int(spelling) if len(spelling) < 100 else spelling  # Python refuses thousands of digits


def _all_objects(items: list[object]) -> list[dict[str, object]]:
    """The items if each is a JSON object, and otherwise none."""
    objects = [item for item in items if isinstance(item, dict)]
    return objects if len(objects) == len(items) else []


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _cell_text(cell: object) -> str:
    return " ".join(map(str, _as_list(cell)))  # `[0.5]` is R's spelling of 0.5


def read_array(path: Path) -> np.ndarray:
    """The weights in a `.npy` file, as float64."""
    try:  # Mapping never unpickles, and allocates nothing on the word of a damaged header.
        values = np.lib.format.open_memmap(path, mode="r").astype(np.float64, casting="same_kind", subok=False)
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: not a NumPy file of numbers ({error})") from None
    for index in np.flatnonzero(~in_range(values) & (values != 0)):
        parse_weight(str(values.flat[index]), f"{path}, index {index}", {"."})  # raises
    return values


def in_range(values: np.ndarray) -> np.ndarray:
    """Whether each value is above 0, and one that fp32 holds."""
    return (values >= SMALLEST_WEIGHT) & (values <= LARGEST_WEIGHT)
