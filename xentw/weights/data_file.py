"""Data weights files: a line for each target sentence, with its weight or with a weight for each of its tokens."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from xentw.weights import formats
from xentw.weights.formats import INDEX, NAMELESS, VALUE, WEIGHT, decoded, is_number, named, shown
from xentw.weights.store import DataWeights

logger = logging.getLogger(__name__)

KINDS = ("sentence", "token")

_LARGEST_BYTES_PER_TOKEN = 64
_PEEK = 2**16  # bytes of a line that are looked at to tell a header
_FIELD = re.compile(rb'[^ \t;"\n]+')


def read_data_weights(path: Path, kind: str, lengths: np.ndarray) -> DataWeights:
    """Read the weights of the target sentences that have these `lengths`, `</s>` included."""
    tokens, sentences, per_token = int(lengths.sum()), len(lengths), kind == "token"
    if path.stat().st_size > _LARGEST_BYTES_PER_TOKEN * tokens + 2**20:
        raise ValueError(f"{path}: {path.stat().st_size} bytes is far too large for the weights of {tokens} tokens")
    text, place, commas = path.read_bytes().removeprefix(codecs.BOM_UTF8), f"{path}, line", False
    title: list[str] = []
    if text.startswith(b"\x93NUMPY"):
        array, place = np.atleast_1d(formats.read_array(path)), f"{path}, row"
        values, counts = array.reshape(-1), np.full(len(array), array[:1].size)
    else:
        if re.match(rb"\s*[\[{]", text):
            place = f"{path}, entry"
            text = _weight_columns(place, 0, *formats.json_table(path, decoded(path, text)), per_token)
        else:
            text, title = _below_title(path, text, sentences, per_token)
        text, commas = _without_separating_commas(text, per_token)
        values, counts = _scan(path, place, len(title), text, tokens if per_token else 2 * sentences)

    # Empty lines are passed over only where that makes the count right.
    lines = np.arange(sentences) if len(counts) >= sentences and not counts[sentences:].any() else counts.nonzero()[0]
    if len(lines) != sentences:
        line = len(title) + 1 + (lines[sentences] if len(lines) > sentences else lines.max(initial=-1) + 1)
        got = f"{len(lines)}" + (f"; line {len(title)}, {shown(title[-1])}, is not a number" if title else "")
        raise ValueError(f"{place} {line}: expected weights for each of {sentences} target sentences, got {got}")
    counts, lines = counts[lines], lines + len(title) + 1
    if not per_token and (counts == 2).all() and _counts_up(values[: 2 * sentences : 2]):
        values, counts = values[1::2], counts - 1
    if (wrong := (counts < lengths - 1) | (counts > lengths) if per_token else counts != 1).any():
        at = wrong.argmax()
        expected = "1 weight" + (" (for one a token, pass --data-weights-type token)" if counts[at] else "")
        if per_token:
            expected = f"{lengths[at] - 1} weights for the tokens of target sentence {at + 1} ({lengths[at]} with </s>)"
        raise ValueError(f"{place} {lines[at]}: expected {expected}, got {counts[at]}")

    values, ends = values[: counts.sum()], counts == lengths
    if len(values) and values.max() == 0:
        raise ValueError(f"{path}: all weights are zero")
    if (ends.all() if per_token else named(title[-1:], INDEX)) and _may_be_index(values[np.cumsum(counts) - counts]):
        raise ValueError(f"{place} {lines[0]}: each line seems to start with an index; remove that column")
    plain = per_token or named(title[-1:], WEIGHT) or b"." in text or b'"' in text
    if not plain and text.count(b",") == sentences and _may_be_index(values // 1):
        raise ValueError(f"{place} {lines[0]}: a decimal comma, or an index? Head the file `weight` or `id,weight`")
    if per_token and ends.any() and not ends.all():
        mixed = f"{place} {lines[ends.argmax()]} has a weight for </s>, but line {lines[ends.argmin()]} has none"
        if commas:
            raise ValueError(f"{mixed}, so a comma may be decimal or a cell empty; put spaces between the weights")
        logger.warning("%s; check that the weights are for the same tokens as the text", mixed)
    return DataWeights(values, counts, lengths if per_token else None)


def _below_title(path: Path, text: bytes, sentences: int, per_token: bool) -> tuple[bytes, list[str]]:
    """The lines of weights, and those above them. If one of those is a faulty weight, the count comes out wrong."""
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
    file, top, title, start = io.BytesIO(text), [], [], 0
    for number in range(1, 11):
        top.append(line := file.readline()[:_PEEK].decode(errors="replace").rstrip("\n"))
        if not (first := re.split(r'[\s,;"]', line.lstrip(' \t,;"'))[0]):
            continue
        # Without its index, pandas heads the columns 0, 1, ... Its weights differ from that in having a point.
        numbered = number == 1 and line == ",".join(map(str, range(line.count(",") + 1 if per_token else 1)))
        numbered = numbered and text.rstrip().count(b"\n") == sentences
        numbered = numbered and (b'""' in text or not re.search(rb"[\n,]\d+(?![\d.e])", text[len(line) :]))
        nameless = number == 1 and NAMELESS.match(text[:_PEEK].decode(errors="replace"))
        if not (numbered or nameless or (re.match(r"#|[^\W\d_]", first) and not is_number(first))):
            break
        logger.info("%s, line %d: skipped as a title or header: %s", path, number, shown(line))
        title, start = [line.strip(' \t,;"') for line in top], file.tell()
        below = text[start : start + _PEEK].lstrip(b"\n").partition(b"\n")[0].decode(errors="replace")
        both = [x.replace("\0", "\ufffd") for x in (line, below)]  # Python 3.10's csv raises on a NUL
        for mark in "\t;,|":
            headings, row = ([c.strip() for c in next(csv.reader([x], delimiter=mark))] for x in both)
            headed = named(headings, WEIGHT) or named(headings, VALUE) or is_number(below)
            tabular = any(headings[1:]) and len(row) > 1 and re.search(r"\d", below)
            if tabular and (INDEX.fullmatch(headings[0]) or (headed and ", " not in line)):  # not "Weights, cleaned"
                rows = csv.reader(io.StringIO(decoded(path, text[start:], number + 1)), delimiter=mark)
                return _weight_columns(f"{path}, line", number, headings, rows, per_token), title
    return text[start:], title


def _weight_columns(place: str, above: int, headings: list[str], rows: Iterable[list[str]], per_token: bool) -> bytes:
    """A table's weights alone, with a line for each row."""
    indexed = bool(headings and INDEX.fullmatch(headings[0]))
    found = (named(headings, WEIGHT) or named(headings, VALUE)) if indexed or not per_token else []
    columns = slice(found[0], found[0] + 1) if len(found) == 1 else slice(indexed, None)
    lines, previous, number = io.StringIO(), -1, above
    try:
        for number, row in enumerate(rows, above + 1):
            cells = " ".join(row[columns]).replace("\n", " ")
            if per_token:  # lists in cells, and what R and JSON pad short rows with
                cells = re.sub(r"( NA| None){1,9999}$", "", cells).strip("[]")
            if (found or indexed) and (any(row[len(headings) :]) or not (cells or per_token)) and "".join(row).strip():
                raise ValueError(f"{place} {number}: {shown(' | '.join(row))} lacks a weight, or has too many cells")
            if indexed and row and row[0].isdecimal() and previous > (previous := int(row[0][:18])):
                raise ValueError(f"{place} {number}: the index is out of order; sort the rows by it, or remove it")
            lines.write(cells + "\n")
    except csv.Error as error:
        raise ValueError(f"{place} {number + 1}: not valid CSV ({error})") from None
    return lines.getvalue().encode(errors="replace")


def _without_separating_commas(text: bytes, per_token: bool) -> tuple[bytes, bool]:
    """The lines with no commas but decimal ones, and whether nothing but a comma stood between their numbers."""
    text = text if text.endswith(b"\n") else text + b"\n"
    if b"," not in text:
        return text, False
    alone = (per_token or re.match(rb"[01],[\d.]+\n[12],", text)) and not re.search(rb'[ \t;"]\S', text)
    if alone and (b"." in text or re.search(rb"\d,\d+,\d", text)):
        return text.replace(b",", b" "), True
    if b'",' in text or b',"' in text:
        return re.sub(rb'("[^"\n]*")|,', rb"\1 ", text), False
    return re.sub(rb",(?=,{0,99}[ \t\n])", b"", text), False  # after a number, or of the empty columns to its right


def _scan(path: Path, place: str, above: int, text: bytes, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, and how many each line has."""
    from xentw.weights.scanner import scan_lines  # here, so that only those who use data weights wait for Numba

    proofs = (formats.decimal_marks([field[0].decode(errors="replace")]) for field in _FIELD.finditer(text))
    mark = "," if b"," in text and b"." not in text and any(proofs) else "."
    values, counts = np.empty(most), np.zeros(text.count(b"\n"), dtype=np.int64)  # Unwritten pages cost nothing.
    line, fault = scan_lines(np.frombuffer(text, dtype=np.uint8), ord(mark), formats.LARGEST_WEIGHT, values, counts)
    if fault < 0:
        return values, counts
    where, field = f"{place} {above + line + 1}", decoded(path, next(_FIELD.finditer(text, fault))[0], above + line + 1)
    formats.parse_weight(field, where, marks={mark})
    raise ValueError(f"{where}: {shown(field)} has a comma, but other weights have a decimal point; use one of the two")


def _counts_up(column: np.ndarray) -> bool:
    return len(column) > 1 and column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _may_be_index(column: np.ndarray) -> bool:
    """A filtered or shuffled index is still more different whole numbers than weights would be."""
    distinct = not (column[:1000] % 1).any() and len(np.unique(column[:1000])) == len(column[:1000]) >= 20
    return distinct or (len(column) > 2 and _counts_up(column))
