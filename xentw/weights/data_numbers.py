"""Read lines of numbers with NumPy, a block at a time, so that memory does not grow with a Python object for each."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xentw.weights.formats import decoded, in_range
from xentw.weights.numbers import decimal_marks, parse_weight, shown

_BLOCK_BYTES = 2**16
_TO_SPACES = bytes.maketrans(b'\t;"', b"   ")  # a spreadsheet adds the quotes and semicolons
_SEPARATOR = re.compile(rb'[ \t;"\n]')
_LINE_END = re.compile(rb"\n")
_FIELD = re.compile(rb'[^ \t;"\n]+')
_OF_NUMBERS = b"0123456789+-.eE \n"


@dataclass(frozen=True)
class Lines:
    """The lines of a file that hold weights, with nothing else left on them."""

    path: Path
    text: bytes
    title: tuple[str, ...] = ()  # the lines above them
    unit: str = "line"  # what messages call one

    def where(self, index: int) -> str:
        return f"{self.path}, {self.unit} {self.number(index)}"

    def number(self, index: int) -> int:
        return len(self.title) + index + 1


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray  # float64, of all the lines end to end
    counts: np.ndarray  # int64, of each line


def commas_alone_separate(text: bytes, per_token: bool) -> bool:
    """Whether nothing but a comma stands between the numbers of a line."""
    starts_like_an_index = re.match(rb"[01],[\d.]+\n[12],", text)
    if b"," not in text or not (per_token or starts_like_an_index) or re.search(rb'[ \t;"]\S', text):
        return False
    return b"." in text or bool(re.search(rb"\d,\d+,\d", text))


def without_separating_commas(text: bytes, per_token: bool) -> bytes:
    """The lines with no commas but decimal ones."""
    if b"," not in text:
        return text
    if commas_alone_separate(text, per_token):
        return text.replace(b",", b" ")
    if b'",' in text or b',"' in text:
        pattern, replacement = rb'("[^"\n]*")|,', rb"\1 "  # outside quotes
    else:
        pattern, replacement = rb",(?=,{0,99}([ \t\n]|\Z))", b""  # after a number, or of empty columns to its right
    result = io.BytesIO()
    for block in _blocks(text, _LINE_END):
        result.write(re.sub(pattern, replacement, block))
    return result.getvalue()


def read_numbers(lines: Lines, most: int) -> Numbers:
    """Check every number, count those of each line, and keep the first `most`."""
    text = lines.text
    mark = _decimal_mark(text)
    values = np.empty(most)  # Unwritten pages cost nothing.
    counts = np.zeros(text.count(b"\n") + 1, dtype=np.int64)
    stored = first_line = 0
    for original in _blocks(text, _SEPARATOR):
        block = original.translate(_TO_SPACES)
        line_of_field = _line_of_each_field(block)
        found = _convert(block.replace(mark.encode(), b"."))
        if found is None:
            raise _first_fault(lines, original, first_line + line_of_field, mark)

        of_each_line = np.bincount(line_of_field)
        counts[first_line : first_line + len(of_each_line)] += of_each_line
        first_line += block.count(b"\n")
        kept = found[: most - stored]
        values[stored : stored + len(kept)] = kept
        stored += len(kept)
    return Numbers(values[:stored], counts[:-1] if text.endswith(b"\n") else counts)


def _blocks(text: bytes, boundary: re.Pattern[bytes]) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        end = boundary.search(text, start + _BLOCK_BYTES)
        stop = end.end() if end else len(text)
        yield text[start:stop]
        start = stop


def _decimal_mark(text: bytes) -> str:
    if b"," not in text or b"." in text:
        return "."
    fields = (field.group().decode(errors="replace") for field in _FIELD.finditer(text))
    return "," if any(decimal_marks([field]) for field in fields) else "."


def _line_of_each_field(block: bytes) -> np.ndarray:
    characters = np.frombuffer(block, dtype=np.uint8)
    ends_line = characters == ord("\n")
    in_field = ~ends_line & (characters != ord(" "))
    starts_field = in_field.copy()
    starts_field[1:] &= ~in_field[:-1]
    return np.searchsorted(np.flatnonzero(ends_line), np.flatnonzero(starts_field))


def _convert(block: bytes) -> np.ndarray | None:
    """The numbers, or None if one of them is no weight."""
    if block.translate(None, delete=_OF_NUMBERS):  # NumPy would take `1_0` for 10
        return None
    fields = block.split()
    try:
        values = np.array(fields, dtype=np.float64)
        for spelling in {fields[index] for index in np.flatnonzero(~in_range(values))}:
            parse_weight(spelling.decode(), "", {"."})  # lets a true zero pass
    except ValueError:
        return None
    return values


def _first_fault(lines: Lines, block: bytes, line_of_field: np.ndarray, mark: str) -> ValueError:
    for field, line in zip(_FIELD.findall(block), line_of_field.tolist(), strict=True):
        spelling, where = decoded(lines.path, field, lines.number(line)), lines.where(line)
        try:
            parse_weight(spelling, where, marks={mark})
        except ValueError as error:
            return error
        if mark == "." and "," in spelling:
            problem = "has a comma, but other weights have a decimal point; use one of the two"
            return ValueError(f"{where}: {shown(spelling)} {problem}")
        if not field.isascii():
            return ValueError(f"{where}: a byte-order mark stands before {shown(spelling)}; remove it")
    raise AssertionError("a block that does not convert has a faulty field")
