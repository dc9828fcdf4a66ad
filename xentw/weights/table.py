"""Find the tokens and weights in a table as people type it or spreadsheets save it.

Any string can be a token, `,` and `"` among them, so the vocabulary is what tells one reading of a line from another.
"""

import csv
import logging
import re
import unicodedata
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from xentw.weights.numbers import decimal_marks, is_number, parse_weight, shown

logger = logging.getLogger(__name__)

# A spreadsheet runs a cell that starts like this as a formula, unless it has one more apostrophe in front.
FORMULA = re.compile(r"'*[=+\-@]")

_BLANKS = " "  # the separator that stands for spaces and tabs
_TOKEN_HEADING = re.compile(r"(token|word|label|class|symbol)s?", re.IGNORECASE)
_WEIGHT_HEADING = re.compile(r"(.*[ _-])?weights?", re.IGNORECASE)
_OTHER_VALUE_HEADING = re.compile(r"w|value|prior|count|frequency|probability", re.IGNORECASE)


class Entry(NamedTuple):
    line: int
    token: str
    weight: float


class _Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def read_table(path: Path, known: Container[str]) -> list[Entry]:
    """Every `token weight` row of a text or CSV file, whether or not its token is among the `known`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8 text or CSV") from None
    separator, rows = _best_split(lines, known, prefer_csv=path.suffix.lower() == ".csv")
    start = _first_entry(rows, known)
    if start == len(rows):
        found = f"line {rows[0].line} is {shown(rows[0].text)}" if rows else "the file is empty"
        raise ValueError(f"{path}: expected lines of `token weight`, found none; {found}")
    for row in rows[:start]:
        logger.info("%s, line %d: skipped as a title or header: %s", path, row.line, shown(row.text))
    header = rows[start - 1] if start else _Row(0, "", [])
    body = [row for row in rows[start:] if row.cells != header.cells]  # joined files repeat their header
    pairs = list(_pairs(path, body, header, separator, known))

    marks = decimal_marks(weight for _, _, weight in pairs) or ({","} if separator == ";" else set())
    guarded = separator != _BLANKS and not any(token.startswith(tuple("=+-@")) for _, token, _ in pairs)
    return [
        Entry(line, _dictionary_spelling(token, known, guarded), parse_weight(weight, f"{path}, line {line}", marks))
        for line, token, weight in pairs
    ]


def _split(line: str, separator: str) -> list[str]:
    if separator == _BLANKS:
        cells = line.split("\t") if "\t" in line.strip() else re.split(" +", line.strip(" \t"))
        # Other white space, such as U+3000, may be a token, so it separates only when nothing else does.
        cells = cells if len(cells) > 1 else line.split()
    else:
        # Line by line, so that an unquoted `"` token cannot swallow the rows after it.
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            cells = line.split(separator)
    return [cell.strip(" \t") for cell in cells]


def _best_split(lines: list[str], known: Container[str], prefer_csv: bool) -> tuple[str, list[_Row]]:
    """The separator under which most rows hold a known token and a number, and the rows that are not empty."""
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    marks = [mark for mark in ",;|" if 4 * sum(mark in line for _, line in numbered) >= len(numbered)]

    def rows(separator: str) -> list[_Row]:
        split = (_Row(number, line, _split(line, separator)) for number, line in numbered)
        return [row for row in split if any(row.cells)]

    def fit(reading: tuple[str, list[_Row]]) -> tuple[int, int, int]:
        wide = [row.filled for row in reading[1] if len(row.filled) > 1]
        numeric = [cells for cells in wide if any(map(is_number, cells))]
        return sum(cells[0] in known for cells in numeric), len(numeric), len(wide)

    separators = [*marks, _BLANKS] if prefer_csv else [_BLANKS, *marks]
    return max(((separator, rows(separator)) for separator in separators), key=fit)


def _is_header(row: _Row) -> bool:
    named = any(_WEIGHT_HEADING.fullmatch(cell) or _OTHER_VALUE_HEADING.fullmatch(cell) for cell in row.cells)
    return named and not any(map(is_number, row.cells))


def _is_entry(row: _Row, known: Container[str]) -> bool:
    """Whether a row at the top of a file is meant as an entry, even a faulty one, which must not pass for a title."""
    cells = row.filled
    if _is_header(row):
        return False
    if cells[0] in known:
        return len(cells) <= 2 or any(character.isdigit() for character in cells[1])
    return is_number(cells[-1]) and (len(cells) <= 2 or row.text.rsplit(cells[-1], 1)[0][:-1] in known)


def _first_entry(rows: list[_Row], known: Container[str]) -> int:
    """The index of the first row below any title and header."""
    start = None
    for index, row in enumerate(rows):
        if _is_header(row) and _named_columns(row) and not _is_header(rows[min(index + 1, len(rows) - 1)]):
            return index + 1  # all above is a title, even if it looks like an entry, as "Run 7" does
        if _is_entry(row, known):
            start = index if start is None else start
            if row.filled[0] in known:
                break
    return len(rows) if start is None else start


def _named_columns(header: _Row) -> tuple[int, int] | None:
    tokens = [index for index, cell in enumerate(header.cells) if _TOKEN_HEADING.fullmatch(cell)]
    weights = [index for index, cell in enumerate(header.cells) if _WEIGHT_HEADING.fullmatch(cell)]
    return (tokens[0], weights[0]) if len(tokens) == len(weights) == 1 else None


def _pairs(
    path: Path, rows: list[_Row], header: _Row, separator: str, known: Container[str]
) -> Iterator[tuple[int, str, str]]:
    """The line number, token and weight of each row."""
    columns = _named_columns(header)
    for row in rows:
        cells = row.filled
        if columns and len(row.cells) == len(header.cells):
            cells = [row.cells[column] for column in columns]
        elif len(row.cells) > 2 and row.cells[-1] and (joined := separator.join(row.cells[:-1])) in known:
            cells = [joined, row.cells[-1]]  # a token that holds the separator, and was not quoted
        if len(cells) != 2 or not all(cells):
            hint = ""
            if len(cells) > 2:
                hint = "; with more than two columns, head two of them `token` and `weight`"
                hint += ", and quote a weight that has a decimal comma" if separator == "," else ""
            raise ValueError(f"{path}, line {row.line}: expected a token and a weight, got {shown(row.text)}{hint}")
        yield row.line, cells[0], cells[1]


def _dictionary_spelling(token: str, known: Container[str], guarded: bool) -> str:
    """Undo what saving did to a token. `guarded`: the file has no token that could start a formula."""
    if token not in known and len(token) > 2 and token[0] == token[-1] == '"':
        token = token[1:-1].replace('""', '"')
    if token not in known and unicodedata.normalize("NFC", token) in known:
        token = unicodedata.normalize("NFC", token)  # text pasted on macOS may have its accents as separate characters
    if token.startswith("'") and FORMULA.match(token) and token[1:] in known and (guarded or token not in known):
        return token[1:]
    return token
