"""Class weights files: a table of tokens and weights, or a vector in the order of the classes."""

import csv
import io
import logging
import re
import unicodedata
from pathlib import Path

import numpy as np

from xentw.weights.formats import INDEX, decimal_marks, decoded, json_table, parse_weight, read_array, shown
from xentw.weights.table import Row, pairs, split_table
from xentw.weights.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LARGEST_FILE_BYTES = 64 * 2**20  # about two million tokens

_FORMULA = re.compile(r"'*[=+\-@]")  # A spreadsheet runs such a cell, unless it has one more apostrophe in front.
_JSON = re.compile(r"""\s*(\{\s*["'].*:|\[\s*(\{|\[\s*"|[-\d.e]+\s*,[-\d.e\s]+[,\]]|\[\s*\d))""")  # `[` is a token too
_SAVETXT = re.compile(r"(-?\d\.\d{18}e[+-]\d+\r?\n)+")  # No other lone column of numbers is surely a vector.


def read_class_file(path: Path, vocabulary: Vocabulary, prior: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Each class's value (float64, 0 if it has none), and whether it is listed. A `prior` may hold counts."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such weights file (looked for {path.absolute()})")
    if path.is_dir():
        raise ValueError(f"{path}: expected a weights file, got a folder")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"{path}: {path.stat().st_size} bytes; a class weights file may have {LARGEST_FILE_BYTES}")
    if path.suffix.lower() == ".npy":
        return _vector(path, read_array(path), vocabulary)

    text, known = decoded(path, path.read_bytes()), _used_indices(vocabulary)
    is_json = _JSON.match(text) and (text.rstrip()[-1] in "]}" or text.split(maxsplit=1)[0] not in known)
    if is_json or _SAVETXT.fullmatch(text):
        headings, cells = json_table(path, text) if is_json else ([], [[word] for word in text.split()])
        separator, rows = " ", [Row(f"entry {n}", ", ".join(row), row, row) for n, row in enumerate(cells, 1)]
        if not headings and all(len(row) == 1 for row in cells):
            values = [parse_weight(row.text, f"{path}, {row.where}", {"."}) for row in rows]
            return _vector(path, np.array(values), vocabulary)
    else:
        separator, headings, rows = split_table(path, text, known)
    header, *rows = pairs(path, separator, headings, rows, known)
    weights = _weights(path, rows, separator, known)

    # Under a heading such as `id`, only numbers that name the class of that index have one reading.
    numbered = INDEX.fullmatch(header.cells[0]) and all(map(str.isdecimal, weights))
    if numbered and any(token not in known or (header.cells[0] and str(known[token]) != token) for token in weights):
        raise ValueError(f"{path}, {rows[0].where}: these seem to be indices; list tokens, under the heading `token`")
    if not prior and (path.name.startswith("dict.") or re.match("count|freq", header.cells[1], re.I)):
        logger.warning("%s seems to hold counts, so common classes weigh most; see --class-weight-scheme", path)
    listed = [token in weights and (not prior or known[token] == i) for i, token in enumerate(vocabulary.tokens)]
    return np.where(listed, [weights.get(token, 0.0) for token in vocabulary.tokens], 0.0), np.array(listed)


def class_file_bytes(vocabulary: Vocabulary, weights: np.ndarray, suffix: str) -> bytes:
    """The contents of a file with this suffix that reads back as exactly these weights."""
    if suffix.lower() == ".npy":
        vector = io.BytesIO()
        np.save(vector, weights)
        return vector.getvalue()
    rows = {token: float(weights[index]) for token, index in _used_indices(vocabulary).items()}
    if suffix.lower() != ".csv":
        return "".join(f"{token} {weight}\n" for token, weight in rows.items()).encode()
    table = io.StringIO()
    # Every token is quoted, so that a spreadsheet that also splits at `;` starts no cell inside one.
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["token", "weight"])
    writer.writerows(("'" + token if _FORMULA.match(token) else token, weight) for token, weight in rows.items())
    return table.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for a legacy encoding


def _used_indices(vocabulary: Vocabulary) -> dict[str, int]:
    """A dictionary may repeat a token. Text then gets the later index, but fairseq keeps its own special symbols."""
    special = {vocabulary.tokens[index]: index for index in sorted(vocabulary.reserved, reverse=True)}
    return {token: special.get(token, index) for index, token in enumerate(vocabulary.tokens)}


def _vector(path: Path, values: np.ndarray, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    if values.size != len(vocabulary) or values.squeeze().ndim > 1:
        order = "one for each class in index order (a dictionary's special symbols come first)"
        raise ValueError(f"{path}: expected a vector of {len(vocabulary)} numbers, {order}, got shape {values.shape}")
    labels = [token for index, token in enumerate(vocabulary.tokens) if index not in vocabulary.reserved]
    if all(re.fullmatch(r"-?\d{1,9}", label) for label in labels) and labels != sorted(labels, key=int):
        logger.warning("%s is read in the dictionary's order, which is not numeric: %s", path, shown(" ".join(labels)))
    return values.reshape(-1), np.ones(len(vocabulary), dtype=bool)


def _weights(path: Path, rows: list[Row], separator: str, known: dict[str, int]) -> dict[str, float]:
    marks = decimal_marks(row.cells[1] for row in rows) or ({","} if separator == ";" else set())
    guarded = separator != " " and not any(row.cells[0].startswith(tuple("=+-@")) for row in rows)
    weights: dict[str, float] = {}
    places: dict[str, str] = {}
    for where, (token, spelling) in ((row.where, row.cells) for row in rows):
        if token not in known and unicodedata.normalize("NFC", token) in known:
            token = unicodedata.normalize("NFC", token)  # text pasted on macOS may have its accents apart
        if token[0] == "'" and _FORMULA.match(token) and token[1:] in known and (guarded or token not in known):
            token = token[1:]
        weight, first = parse_weight(spelling, f"{path}, {where}", marks), places.setdefault(token, where)
        if weights.setdefault(token, weight) != weight:
            both = f"the weight {weight} here and {weights[token]} on {first}"
            raise ValueError(f"{path}, {where}: {shown(token)} is listed twice, with {both}")
    if token in {"Total", "Sum"} & known.keys() and rows[3:] and abs(sum(weights.values()) - 2 * weight) < weight / 999:
        raise ValueError(f"{path}, {where}: a row of totals; delete it, or move it up if it is a token's weight")
    unknown = [f"{shown(token)} ({places[token]})" for token in weights if token not in known]
    examples = ", ".join(unknown[:5]) + ", ..." * (len(unknown) > 5)
    if len(unknown) == len(weights):
        advice = "Tokens must be spelled as in the target dictionary, with its letter case and subword marks"
        raise ValueError(f"{path}: none of its {len(weights)} tokens is in the dictionary: {examples}. {advice}")
    if unknown:
        share = f"{len(unknown)} of {len(weights)} tokens"
        logger.warning("%s: %s are not in the dictionary, and are left out: %s", path, share, examples)
    return weights
