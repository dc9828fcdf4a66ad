"""Split the text of a class weights file into a header and rows.

Any string can be a token, so the vocabulary tells the readings apart: `known` holds its tokens.
"""

import csv
import logging
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from xentw.weights.formats import INDEX, NAMELESS, VALUE, WEIGHT, named
from xentw.weights.numbers import is_number, shown

logger = logging.getLogger(__name__)

TOKEN = re.compile(r"(token|word|label|class|symbol|target|piece)s?", re.I)
_WORD = re.compile(r"(?!(nan|inf|infinity|na|null|none)$)[^\W\d]{2,}", re.I)  # as opposed to a faulty weight
_LINES_TO_JUDGE = 1000
_LONGEST_RUN_ON_TOKEN = 60


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # such as "line 3"
    text: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Table:
    separator: str  # a space stands for any blanks
    headings: list[str]  # in line with the cells; empty if there is no header
    rows: list[Row]


class _Fit(NamedTuple):
    """How many lines make sense when split at a separator. Fits compare by their fields, in this order."""

    with_token_and_number: int
    with_number: int
    with_several_cells: int


def split_table(path: Path, text: str, known: Container[str]) -> Table:
    """The table in `text`, less its title and empty rows. `path` is for messages, and says whether it is a `.csv`."""
    lines = re.split(r"\r\n?|\n", text.replace(" #fairseq:overwrite", ""))
    likeliest_first = ",;| " if path.suffix.lower() == ".csv" else " ,;|"
    separator = max(likeliest_first, key=lambda separator: _fit(lines[:_LINES_TO_JUDGE], separator, known))
    rows = list(_rows(lines, separator, known))

    start = 1 if NAMELESS.match(text) else _first_entry(rows, separator, known)
    for row in rows[:start]:
        logger.info("%s, %s: skipped as a title or header: %s", path, row.where, shown(row.text))
    if start >= len(rows):
        found = f"{rows[0].where} is {shown(rows[0].text)}" if rows else "the file is empty"
        raise ValueError(f"{path}: expected lines of `token weight`, found none; {found}")
    if start == 0:
        return Table(separator, headings=[], rows=rows)

    header = rows[start - 1]
    body = [row for row in rows[start:] if row.cells != header.cells] or rows[start:]  # joined files repeat a header
    return Table(separator, headings=_headings(path, header, body, separator), rows=body)


def _fit(lines: list[str], separator: str, known: Container[str]) -> _Fit:
    with_token_and_number = with_number = with_several_cells = 0
    for row in _rows(lines, separator, known):
        pairs = permutations(row.filled[:5], 2)
        beside_a_number = [cell for cell, other in pairs if is_number(other) and not other.endswith(",")]
        with_token_and_number += any(cell in known for cell in beside_a_number)
        with_number += bool(beside_a_number)
        with_several_cells += len(row.filled) > 1
    return _Fit(with_token_and_number, with_number, with_several_cells)


def _rows(lines: list[str], separator: str, known: Container[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        cells = [_unquoted(cell.strip(" \t"), known) for cell in _split(line, separator)]
        if any(cells) and line.strip():
            yield Row(where=f"line {number}", text=line, cells=cells)


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        try:  # line by line, so that an unquoted `"` token cannot swallow the rows after it
            return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return line.split(separator)
    if "\t" in line.strip() or re.fullmatch(r"\t\S+", line):
        return line.split("\t")
    trimmed = line.strip(" \t")
    if " " in trimmed:
        return re.split(" +", trimmed)
    return (
        line.split()
    )  # Other white space, such as U+3000, may be a token, so it separates only when nothing else does.


def _unquoted(cell: str, known: Container[str]) -> str:
    is_quoted = len(cell) > 1 and cell.startswith('"') and cell.endswith('"')
    if is_quoted and cell not in known:
        return cell[1:-1].replace('""', '"')
    return cell


def _first_entry(rows: list[Row], separator: str, known: Container[str]) -> int:
    """The index of the first row below the title and the header."""
    for index, row in enumerate(rows):
        if _is_entry(row, known):
            break
        has_columns = named(row.cells, TOKEN) or (len(row.filled) > 1 and not _may_be_prose(row, separator))
        header_follows = index + 1 < len(rows) and _is_header(rows[index + 1])
        if has_columns and _is_header(row) and not header_follows:
            return index + 1  # All above is a title, even "Run 7".
    for index, row in enumerate(rows):
        if not _is_header(row) and _may_be_entry(row, known):
            return index
    return len(rows)


def _is_entry(row: Row, known: Container[str]) -> bool:
    match row.filled:
        case [token, weight]:
            return token in known and is_number(weight)
    return False


def _is_header(row: Row) -> bool:
    if any(map(is_number, row.cells)):
        return False
    if named(row.cells, WEIGHT) or named(row.cells, VALUE):
        return True
    match row.cells:
        case [left, right] if not left or TOKEN.fullmatch(left):
            return bool(_WORD.fullmatch(right))
    return False


def _may_be_prose(row: Row, separator: str) -> bool:
    if ", " in row.text:
        return True
    return separator == " " and "\t" not in row.text.strip() and row.cells[0] != ""


def _may_be_entry(row: Row, known: Container[str]) -> bool:
    """Whether a row at the top may be meant as an entry, even a mistyped one, which must not pass for a title."""
    first, last = row.filled[0], row.filled[-1]
    if len(row.filled) <= 2 and (first in known or is_number(last) or (is_number(first) and last in known)):
        return True

    # Such as `the O.5`, or `the about 2`.
    first_word, *words = re.findall(r'[^\s,;|:="]+', row.text) or [""]
    is_prose = len(words) > 2 or first_word == "#"
    weight = "".join(words[:1] if is_prose else words)
    if (first in known or first_word in known) and any(map(str.isdigit, weight)):
        return True

    # With another separator, or none.
    for end in range(1, _LONGEST_RUN_ON_TOKEN):
        if row.text[:end].strip() in known and is_number(row.text[end:].strip(" \t,;|:=")):
            return True
    return False


def _headings(path: Path, header: Row, body: list[Row], separator: str) -> list[str]:
    """The header's cells, in line with the columns; none when the line above the entries is only a title."""
    cells, first_row = header.cells, body[0]
    where = f"{path}, {header.where}"
    is_one_heading = len(cells) == 1 and (named(cells, WEIGHT) or cells[0].isalpha())
    if is_one_heading and all(is_number(row.text) for row in body):
        raise ValueError(f"{where}: under one heading, {shown(first_row.text)} may be one number; write `token,weight`")

    if separator == " " and first_row.text.startswith('"') and header.text.startswith('"'):
        unheaded = len(first_row.cells) - len(cells)  # R's write.table has no heading for the row names
        return [""] * unheaded + cells

    fits_the_rows = named(cells, VALUE) or any(len(row.cells) == len(cells) for row in body)
    names_the_tokens = named(cells, TOKEN) or named(cells, INDEX)
    if not _may_be_prose(header, separator) or (fits_the_rows and names_the_tokens):
        return cells if any(cells[1:]) else []
    if len(cells) == 2 and cells[0].lower() == "weight" and all(map(is_number, first_row.filled)):
        raise ValueError(f"{where}: {shown(header.text)} may be a title, or put weights first; write `weight label`")
    return []
