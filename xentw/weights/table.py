"""The one reader of tables, for class weights and data weights, from text, CSV or JSON.

The weights are the column headed `weight`, or else the only column of numbers beside the keys. The header is the line
above the rows, if it has a heading for each of their columns. Lines above that are a title.

Any string can be a token, so a class weights file is split with the help of `known`, the vocabulary's tokens.
"""

import csv
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xentw.weights.numbers import is_number, shown

logger = logging.getLogger(__name__)

WEIGHT = re.compile(r"(.*[ _.-])?weights?", re.I)
TOKEN = re.compile(r"(token|word|label|class|symbol|target|piece)s?", re.I)
INDEX = re.compile(r"(.*[ _.-])?(ids?|idx|index|line|row|nr|no\.?|num|number)|#|Unnamed: 0", re.I)
MISSING = ("NA", "null")  # R's and JSON's word for no number
EMPTY_CELL = '""'  # pandas' for none in a lone column, which is not to pass for an empty line

_BLANKS = " "  # as a separator: any run of spaces and tabs
_SAMPLE_LINES = 200  # The layout is found from the first lines. Every row is then checked against it.


class FileRow(NamedTuple):
    number: int  # of its line, or of its entry in JSON
    cells: list[str]  # without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True, kw_only=True)
class FileTable:
    path: Path
    headings: list[str]  # empty if there is no header
    rows: Iterable[FileRow]  # all of them, empty ones too. They may be read as they are asked for, and so only once
    sample: list[FileRow]  # the first rows that are not empty
    separator: str = ""  # none in JSON
    title: Sequence[str] = ()  # the cells of the line above the rows, if it is no header

    def where(self, number: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'entry'} {number}"

    @property
    def usual_mark(self) -> str:
        """The decimal mark, where no number proves one."""
        return "," if self.separator == ";" else "."

    def named(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns whose headings match."""
        return [column for column, heading in enumerate(self.headings) if pattern.fullmatch(heading)]

    @property
    def index_columns(self) -> list[int]:
        """Those headed `id` or the like, and a first one without a heading, as pandas and R write their index."""
        return [0, *self.named(INDEX)] if self.headings[:1] == [""] else self.named(INDEX)

    def weight_columns(self, keys: Sequence[int]) -> list[int]:
        """The columns headed `weight`, or else as in `class_weight`, or else all columns of numbers beside `keys`."""
        exact = [column for column in self.named(WEIGHT) if self.headings[column].lower() == "weight"]
        others = (column for column in range(len(self.headings)) if column not in keys)
        cells = ((column, row.cell(column)) for column in others for row in self.sample)
        # A column of `85%` counts too, so that the counts beside it are not taken for the only numbers.
        of_numbers = sorted({column for column, cell in cells if _holds_numbers(cell) or cell[:1].isdigit()})
        return exact or self.named(WEIGHT) or of_numbers

    def only(self, columns: Sequence[int], name: str) -> int:
        """The one column that holds what `name` says. With more or none, raise an error that lists the columns."""
        if len(columns) != 1:
            listed = ", ".join(map(shown, self.headings[:10]))
            raise ValueError(f"{self.path}: which of the columns {listed} holds the {name}s? Head just one `{name}`")
        return columns[0]

    def misfit(self, row: FileRow, expected: str) -> ValueError:
        """The error for a row that has other cells than `expected`."""
        hint = "; in CSV, quote a cell that holds a comma" if self.separator == "," and len(row.cells) > 2 else ""
        got = shown((self.separator or ", ").join(row.cells))
        return ValueError(f"{self.where(row.number)}: expected {expected}, got {got}{hint}")


def numbers_in(cell: str) -> list[str]:
    """The words of a cell that holds several weights, as `0.5 2` or `[0.5, 2]`."""
    return cell.strip("[]").replace(", ", " ").split()


def read_table(path: Path, known: Collection[str] = ()) -> FileTable:
    """The table in a file. Its separator is the one under which the most lines make sense."""
    lines = list(itertools.islice(_lines(path), _SAMPLE_LINES))
    if "".join(lines).lstrip().startswith(("[", "{")):
        try:
            return _json_table(path)
        except (ValueError, RecursionError) as error:
            if not known or path.suffix.lower() == ".json":  # otherwise `[` may be a token
                raise ValueError(f"{path}: not valid JSON: {error}") from None

    likeliest_first = ",;\t| " if known and path.suffix.lower() == ".csv" else " \t;,|"
    tables = [_text_table(path, lines, separator, known) for separator in likeliest_first]
    table = max(tables, key=lambda table: _sense(table, known))
    if not table.sample:
        return table
    first = table.sample[0]
    above = [line.strip() for line in lines[: first.number - 1] if line.strip()]
    for line in above:
        logger.info("%s: taken as a title or header: %s", path, shown(line))

    are_decimals = len(first.cells) == 2 and all(is_number(lines[row.number - 1].strip()) for row in table.sample)
    if table.separator == "," and are_decimals and above and (len(table.headings) < 2 or ", " in above[-1]):
        raise ValueError(
            f"{table.where(first.number)}: {shown(','.join(first.cells))} may be one number or two. Above two columns,"
            " write a header such as `token,weight` or `id,weight`; above one, write no title"
        )
    return table


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save the file as UTF-8 text or CSV") from None


def _rows(lines: Iterable[str], separator: str, known: Collection[str], start: int = 0) -> Iterator[FileRow]:
    """The rows after the first `start` lines."""
    numbered = itertools.islice(enumerate(lines, 1), start, None)
    # A quoted cell may go on in the next line. Among tokens, or in text between tabs, a lone `"` would swallow rows.
    further = () if known or separator == "\t" else (line for _, line in numbered)
    for number, line in numbered:
        if known and separator.isspace() and (token := line.partition(separator)[0]) in known:
            cells = [token, *_plain_cells(line[len(token) + 1 :], separator)]  # with any quotes or blanks that it has
        elif not known and line.strip() == EMPTY_CELL:
            cells = [EMPTY_CELL]
        elif '"' in line:
            cells = _quoted_cells(line, further, separator)
        else:
            cells = _plain_cells(line, separator)
        while cells and not cells[-1]:
            cells.pop()
        yield FileRow(number, cells)


def _plain_cells(line: str, separator: str) -> list[str]:
    if separator == _BLANKS:
        return line.split()
    return [cell.strip(" \t\n") for cell in line.split(separator)]


def _quoted_cells(line: str, further: Iterable[str], separator: str) -> list[str]:
    reader = csv.reader(itertools.chain([line], further), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [cell.strip(" \t") for cell in next(reader)]
    except csv.Error:  # so the quote is part of a cell
        return _plain_cells(line, separator)


def _text_table(path: Path, lines: list[str], separator: str, known: Collection[str]) -> FileTable:
    """The table that a file holds if this is its separator, judged by its first `lines`."""
    rows = [row for row in _rows(lines, separator, known) if row.cells]
    above = _count_title_and_header(rows, known)
    sample = rows[above:]
    headings = _headings(rows[above - 1], sample, lines, separator) if above and sample else []
    title = rows[above - 1].cells if above and not headings else []
    body = _rows(_lines(path), separator, known, start=rows[above - 1].number if above else 0)
    return FileTable(path=path, headings=headings, rows=body, sample=sample, separator=separator, title=title)


def _count_title_and_header(rows: list[FileRow], known: Collection[str]) -> int:
    """They reach to the line that names the columns, and otherwise to the last that cannot be meant as a row."""
    top = list(itertools.takewhile(lambda row: not _is_keyed(row, known) and not _is_all_numbers(row), rows))
    count = 0
    for name in (TOKEN, WEIGHT):  # the second overrules the first
        for index, row in enumerate(top):
            if any(map(name.fullmatch, row.cells)) and not _has_number(row):
                count = index + 1
    if count and len(top[count - 1].filled) > 1:
        return count
    while count < len(rows) and not _may_be_row(rows[count], known):
        count += 1
    match rows[count:]:  # pandas and R leave their index without a heading, and may number the other columns
        case [first, second, *_] if not first.cells[0] and all(first.cells[1:]) and second.cells[0]:
            return count + 1
    return count


def _headings(header: FileRow, sample: list[FileRow], lines: list[str], separator: str) -> list[str]:
    """The cells of the line above the rows, if they are in line with the columns."""
    cells, width = header.cells, len(sample[0].cells)
    header_line, first_line = lines[header.number - 1], lines[sample[0].number - 1]
    if separator.isspace() and header_line[0] == first_line[0] == '"' and len(cells) == width - 1:
        return ["", *cells]  # R's write.table
    if separator == _BLANKS:  # which also stands between the words of a title
        fits = all(len(row.cells) == len(cells) for row in sample) or {"token", "weight"} <= set(cells)
    else:
        fits = len(cells) >= width and (len(cells) == 1 or separator in first_line)
    return cells if fits else []


def _sense(table: FileTable, known: Collection[str]) -> tuple[int, ...]:
    """What speaks for a table's separator, the most telling first."""
    keyed = sum(_is_keyed(row, known) for row in table.sample)
    columns = len(table.headings) if len(table.headings) > 1 else 0
    sensible = sum(map(_has_number, table.sample)) + bool(columns)
    return keyed, sensible, columns, sum(map(_is_all_numbers, table.sample))


def _holds_numbers(cell: str) -> bool:
    words = numbers_in(cell)
    return bool(words) and all(is_number(word) or word in MISSING for word in words)


def _has_number(row: FileRow) -> bool:
    return any(map(_holds_numbers, row.cells))


def _is_all_numbers(row: FileRow) -> bool:
    return all(map(_holds_numbers, row.filled))


def _is_keyed(row: FileRow, known: Collection[str]) -> bool:
    """Whether it has a token beside a number."""
    return any(token in known and is_number(other) for token, other in itertools.permutations(row.filled[:10], 2))


def _may_be_row(row: FileRow, known: Collection[str]) -> bool:
    """A mistyped first entry must not pass for a title. In data weights, the count of the lines would show one."""
    if not known:
        return _has_number(row)
    return _has_number(row) or row.filled[0] in known or any(map(str.isdigit, "".join(row.cells)))


def _json_table(path: Path) -> FileTable:
    """The table in a list, an object, a list of records, or an object of columns as pandas writes it."""
    data = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=_without_repeats)
    values = list(data.values()) if isinstance(data, dict) else data
    are_objects = bool(values) and all(isinstance(value, dict) for value in values)
    headings: list[str]
    if isinstance(data, dict) and are_objects:
        headings, entries = ["", *data], [[key, *(column.get(key) for column in values)] for key in values[0]]
    elif isinstance(data, dict):
        headings, entries = ["", "weight"], list(map(list, data.items()))
    elif are_objects:
        headings = list(dict.fromkeys(key for record in data[:_SAMPLE_LINES] for key in record))
        entries = [[record.get(key) for key in headings] for record in data]
    else:
        headings, entries = [], data
    sample = list(_json_rows(entries[:_SAMPLE_LINES]))
    return FileTable(path=path, headings=headings, rows=_json_rows(entries), sample=sample)


def _json_rows(entries: list[Any]) -> Iterator[FileRow]:
    for number, entry in enumerate(entries, 1):
        cells = entry if isinstance(entry, list) else [entry]
        yield FileRow(number, ["null" if cell is None else _json_text(cell) for cell in cells])


def _json_text(cell: object) -> str:
    return " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)  # `[0.5]` is R's spelling of 0.5


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    for key, value in pairs:
        if values[key] is not value and values[key] != value:
            raise ValueError(f"{shown(key)} is listed twice, with different values")
    return values
