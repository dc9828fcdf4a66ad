"""Find the tokens and weights in a table. Any string can be a token, so the vocabulary tells the readings apart."""

import csv
import logging
import re
from collections.abc import Container, Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from xentw.weights.formats import INDEX, NAMELESS, VALUE, WEIGHT, is_number, named, shown

logger = logging.getLogger(__name__)

_TOKEN = re.compile(r"(token|word|label|class|symbol|target|piece)s?", re.I)
_WORD = re.compile(r"(?!(nan|inf|infinity|na|null|none)$)[^\W\d]{2,}", re.I)  # as opposed to a faulty weight


class Row(NamedTuple):
    where: str
    text: str
    cells: list[str]
    filled: list[str]


def split_table(path: Path, text: str, known: Container[str]) -> tuple[str, list[str], list[Row]]:
    """The separator (a space for any blanks), the headings if there are any, and the rows below them."""
    lines = re.split(r"\r\n?|\n", text.replace(" #fairseq:overwrite", ""))

    def fit(separator: str) -> tuple[int, int, int]:
        wide = [row.filled for row in _rows(lines[:1000], separator, known) if len(row.filled) > 1]
        numeric = [[a for a, b in permutations(cells[:5], 2) if is_number(b) and b[-1] != ","] for cells in wide]
        return sum(any(token in known for token in beside) for beside in numeric), sum(map(bool, numeric)), len(wide)

    separator = max(",;| " if path.suffix.lower() == ".csv" else " ,;|", key=fit)
    rows = list(_rows(lines, separator, known))
    start = 1 if NAMELESS.match(text) else _first_entry(rows, separator, known)
    for row in rows[:start]:
        logger.info("%s, %s: skipped as a title or header: %s", path, row.where, shown(row.text))
    if start >= len(rows):
        found = f"{rows[0].where} is {shown(rows[0].text)}" if rows else "the file is empty"
        raise ValueError(f"{path}: expected lines of `token weight`, found none; {found}")
    header = rows[start - 1] if start else Row("", "", [], [])
    body = [row for row in rows[start:] if row.cells != header.cells] or rows[start:]  # joined files repeat a header
    return separator, _headings(path, header, body, separator), body


def _rows(lines: list[str], separator: str, known: Container[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if separator != " ":
            try:  # line by line, so that an unquoted `"` token cannot swallow the rows after it
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                cells = line.split(separator)
        elif "\t" in line.strip() or re.fullmatch(r"\t\S+", line):
            cells = line.split("\t")
        else:  # Other white space, such as U+3000, may be a token, so it separates only when nothing else does.
            cells = re.split(" +", line.strip(" \t")) if " " in line.strip(" \t") else line.split()
        cells = [cell.strip(" \t") for cell in cells]
        cells = [c[1:-1].replace('""', '"') if c[:1] == c[1:][-1:] == '"' and c not in known else c for c in cells]
        if any(cells) and line.strip():
            yield Row(f"line {number}", line, cells, list(filter(None, cells)))


def _first_entry(rows: list[Row], separator: str, known: Container[str]) -> int:
    for index, row in enumerate(rows):
        if len(row.filled) == 2 and row.filled[0] in known and is_number(row.filled[1]):
            break
        columns = named(row.cells, _TOKEN) or (row.filled[1:] and not _may_be_prose(row, separator))
        if columns and _is_header(row) and not any(map(_is_header, rows[index + 1 : index + 2])):
            return index + 1  # All above is a title, even "Run 7".
    return next((i for i, row in enumerate(rows) if not _is_header(row) and _may_be_entry(row, known)), len(rows))


def _is_header(row: Row) -> bool:
    cells = row.cells
    pair = len(cells) == 2 and (not cells[0] or _TOKEN.fullmatch(cells[0])) and _WORD.fullmatch(cells[1])
    return bool(pair or named(cells, WEIGHT) or named(cells, VALUE)) and not any(map(is_number, cells))


def _may_be_prose(row: Row, separator: str) -> bool:
    return (separator == " " and "\t" not in row.text.strip() and row.cells[:1] != [""]) or ", " in row.text


def _may_be_entry(row: Row, known: Container[str]) -> bool:
    """Whether a row at the top may be meant as an entry, even a mistyped one, which must not pass for a title."""
    cells, words = row.filled, re.findall(r'[^\s,;|:="]+', row.text) or [""]
    weight = " ".join(words[1:] if len(words) <= 3 and words[0] != "#" else words[1:2])
    cuts = ((row.text[:end].strip(), row.text[end:].strip(" \t,;|:=")) for end in range(1, 60))
    return bool(
        (len(cells) <= 2 and (cells[0] in known or is_number(cells[-1]) or (is_number(cells[0]) and cells[1] in known)))
        or ((cells[0] in known or words[0] in known) and any(map(str.isdigit, weight)))
        or any(token in known and is_number(rest) for token, rest in cuts)  # with another separator, or none
    )


def _headings(path: Path, header: Row, body: list[Row], separator: str) -> list[str]:
    """The header's cells, in line with the columns; none when the line above the entries is only a title."""
    cells, first, where = header.cells, body[0], f"{path}, {header.where}"
    if len(cells) == 1 and (named(cells, WEIGHT) or cells[0].isalpha()) and all(is_number(row.text) for row in body):
        raise ValueError(f"{where}: under one heading, {shown(first.text)} may be one number; write `token,weight`")
    if separator == " " and first.text.startswith('"') and header.text.startswith('"'):
        return [""] * (len(first.cells) - len(cells)) + cells  # R's write.table has no heading for the row names
    fits = named(cells, VALUE) or any(len(row.cells) == len(cells) for row in body)
    if not _may_be_prose(header, separator) or (fits and (named(cells, _TOKEN) or named(cells, INDEX))):
        return cells if any(cells[1:]) else []
    if len(cells) == 2 and cells[0].lower() == "weight" and all(map(is_number, first.filled)):
        raise ValueError(f"{where}: {shown(header.text)} may be a title, or put weights first; write `weight label`")
    return []


def pairs(path: Path, separator: str, headings: list[str], rows: list[Row], known: Container[str]) -> list[Row]:
    """The rows, each cut down to a token and a weight. Before them comes a row with those two columns' headings."""
    table = list(zip(headings, *(row.cells for row in rows if len(row.cells) == len(headings)), strict=True))
    used = [column for column, cells in enumerate(table) if any(cells)]
    tokens, weights = named(headings, _TOKEN), named(headings, WEIGHT)
    if len(used) == 2:
        numeric = is_number(rows[0].filled[0]) or rows[0].filled[0] not in known
        swapped = tokens == used[1:] or (weights == used[:1] and headings[used[1]] and numeric)
        tokens, weights = (used[1:], used[:1]) if swapped else (used[:1], used[1:])
    weights = weights or named(headings, VALUE) or (used[2:] if headings[:1] == [""] else [])
    if len(tokens) != 1:  # the one column that holds tokens, other than an index or counts
        tokens = [c for c in tokens or used if c not in weights and any(cell in known for cell in table[c][1:])]
        tokens = [c for c in tokens if not VALUE.fullmatch(headings[c])]
        tokens = [c for c in tokens if not INDEX.fullmatch(headings[c])] or tokens
    columns = [*tokens, *weights] if len(tokens) == len(weights) == 1 else []
    result = [Row("", "", [headings[column] for column in columns] or ["token", "weight"], [])]
    for row in rows:
        cells = row.filled[::-1] if columns > sorted(columns) else row.filled
        if columns and (len(row.cells) == len(headings) or len(used) > 2):
            cells = row.cells if len(row.cells) > len(headings) else ["".join(row.cells[c : c + 1]) for c in columns]
        elif len(row.cells) > 2 and row.cells[-1] and (joined := separator.join(row.cells[:-1])) in known:
            cells = [joined, row.cells[-1]]  # a token that holds the separator, and was not quoted
        if len(cells) != 2 or not all(cells):
            hint = "; head two columns `token` and `weight`, and in CSV quote a weight that has a decimal comma"
            got = shown(row.text) + (hint if len(cells) > 2 else "")
            raise ValueError(f"{path}, {row.where}: expected a token and a weight, got {got}")
        result.append(row._replace(cells=cells))
    return result
