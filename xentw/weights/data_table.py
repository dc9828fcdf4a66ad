"""Cut the text of a data weights file down to its weights: no title, no header, no index and no other columns."""

import codecs
import csv
import io
import logging
import re
from dataclasses import replace
from pathlib import Path

from xentw.weights.data_numbers import Lines
from xentw.weights.formats import INDEX, NAMELESS, VALUE, WEIGHT, Cells, decoded, json_cells, named
from xentw.weights.numbers import is_number, shown

logger = logging.getLogger(__name__)

_MOST_TITLE_LINES = 10
_PEEK = 2**16  # bytes of a line that are looked at to tell a header
_LINE_NUMBER = re.compile(r"#|line|row|nr|no\.?|(.*[ _.-])(nr|no|num|number)", re.I)
_WHOLE = re.compile(r"(?P<digits>\d{1,18})([.,]0)?")
_SEVERAL_NUMBERS = re.compile(r"\d,? +\.?\d")
_PADDING = re.compile(r"( NA| None){1,9999}$")  # of short rows, by R and in JSON


def weight_lines(path: Path, sentences: int, per_token: bool) -> Lines:
    """The weights in a text or JSON file that is to have a line for each of `sentences`."""
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if not re.match(rb"\s*[\[{]", text):
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return _below_title(path, text, sentences, per_token)

    # Each form is let go of as soon as the next exists, since the file may be large.
    json = decoded(path, text)
    del text
    table = json_cells(path, json, keep_spelling=False)
    del json
    return _weight_columns(Lines(path, b"", unit="entry"), table, per_token)


def _below_title(path: Path, text: bytes, sentences: int, per_token: bool) -> Lines:
    """If a faulty weight is taken for a title, the count of lines comes out wrong."""
    file = io.BytesIO(text)
    seen: list[str] = []
    title: tuple[str, ...] = ()
    start = 0
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = file.readline()[:_PEEK].decode(errors="replace").rstrip("\n")
        seen.append(line.strip(' \t,;"'))
        first_word = re.split(r'[\s,;"]', line.lstrip(' \t,;"'))[0]
        if not first_word:
            continue
        is_words = re.match(r"#|[^\W\d_]", first_word) and not is_number(first_word)
        if not is_words and not (number == 1 and _is_header_without_names(line, text, sentences, per_token)):
            break

        logger.info("%s, line %d: skipped as a title or header: %s", path, number, shown(line))
        title, start = tuple(seen), file.tell()
        below = text[start : start + _PEEK].lstrip(b"\n").partition(b"\n")[0].decode(errors="replace")
        if separator := _separator_of_table(line, below):
            decoded(path, text[start:], first_line=number + 1)  # names a line that is not UTF-8
            rows = csv.reader(io.TextIOWrapper(file, encoding="utf-8", newline="\n"), delimiter=separator)
            return _weight_columns(Lines(path, b"", title), Cells(_cells(line, separator), rows), per_token)
    return Lines(path, text[start:], title)


def _is_header_without_names(line: str, text: bytes, sentences: int, per_token: bool) -> bool:
    if NAMELESS.match(text[:_PEEK].decode(errors="replace")):
        return True
    # Without its index, pandas heads the columns 0, 1, ... Its weights differ from that in having a point.
    columns = line.count(",") + 1 if per_token else 1
    if line != ",".join(map(str, range(columns))) or text.rstrip().count(b"\n") != sentences:
        return False
    has_whole_numbers = re.search(rb"[\n,]\d+(?![\d.e])", text[len(line) :])
    return b'""' in text or not has_whole_numbers


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("\0", "\ufffd")  # Python 3.10's csv raises on a NUL
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def _separator_of_table(line: str, below: str) -> str | None:
    """The separator, if `line` heads the columns of the line `below` it. None if it is only a title."""
    if not re.search(r"\d", below):
        return None
    for separator in "\t;,|":
        headings, row = _cells(line, separator), _cells(below, separator)
        if not any(headings[1:]) or len(row) < 2:
            continue
        if INDEX.fullmatch(headings[0]):
            return separator
        is_aligned = len(row) == len(headings)
        if is_aligned and any(map(_SEVERAL_NUMBERS.search, row)):
            return separator
        is_prose = ", " in line and not (is_aligned and ", " in below)  # such as "Weights, cleaned"
        has_an_index = is_aligned and named(list(filter(None, headings)), INDEX)
        if not is_prose and (named(headings, WEIGHT) or named(headings, VALUE) or has_an_index or is_number(below)):
            return separator
    return None


def _weight_columns(lines: Lines, table: Cells, per_token: bool) -> Lines:
    """`lines`, with a line for each row of the table: the column headed as weights, or else all but the index."""
    headings = table.headings
    headed = named(headings, WEIGHT) or named(headings, VALUE)
    indices = [column for column in named(headings, INDEX) if column == 0 or headings[column]]
    latest = dict.fromkeys(indices + named(headings, _LINE_NUMBER), -1)

    text = io.BytesIO()
    index = -1
    try:
        for index, row in enumerate(table.rows):
            if len(headed) == 1:
                cells = [cell for column, cell in enumerate(row) if column in headed]
            else:
                cells = [cell for column, cell in enumerate(row) if column not in indices]
            if headings and sum(map(bool, cells)) > 1 and any(map(_SEVERAL_NUMBERS.search, cells)):
                raise ValueError(f"{lines.where(index)}: several columns may hold the weights; head just one `weight`")
            weights = " ".join(cells).replace("\n", " ")
            if per_token:
                weights = _PADDING.sub("", weights).strip("[]")  # a cell may hold a list

            is_ragged = any(row[len(headings) :]) or not (weights or per_token)
            if (headed or indices) and is_ragged and "".join(row).strip():
                raise ValueError(
                    f"{lines.where(index)}: {shown(' | '.join(row))} lacks a weight, or has too many cells"
                )
            if not _keeps_order(row, latest):
                raise ValueError(f"{lines.where(index)}: the index is out of order; sort the rows by it, or remove it")
            text.write(weights.encode(errors="replace") + b"\n")
    except csv.Error as error:
        raise ValueError(f"{lines.where(index + 1)}: not valid CSV ({error})") from None
    return replace(lines, text=text.getvalue())


def _keeps_order(row: list[str], latest: dict[int, int]) -> bool:
    """Whether no index falls. `latest` holds the last value of each column that is an index, and is updated."""
    for column, previous in latest.items():
        if column < len(row) and (whole := _WHOLE.fullmatch(row[column].strip())):
            latest[column] = int(whole["digits"])
            if latest[column] < previous:
                return False
    return True
