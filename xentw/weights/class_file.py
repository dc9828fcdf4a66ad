"""Class weights files: a table of tokens and weights, or a vector in the order of the classes.

Tokens keep their letter case. `,`, `#`, `"`, `=` and `nan` are tokens like any other, so there are no comments. If the
dictionary repeats a token under `#fairseq:overwrite`, each copy gets its weight, but only the index that the data uses
gets its mass in a prior.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xentw.weights import mistakes
from xentw.weights.numbers import decimal_marks, is_array, is_number, parse_weights, read_array, shown
from xentw.weights.table import TOKEN, WEIGHT, FileRow, FileTable, read_table
from xentw.weights.vocabulary import Vocabulary

LARGEST_FILE_BYTES = 64 * 2**20  # about two million tokens

_FORMULA = re.compile(r"'*[=+\-@]")  # A spreadsheet runs such a cell, unless it has one more apostrophe in front.


class _Entry(NamedTuple):
    number: int  # of its line
    token: str
    weight: str  # as it is spelled


def read_class_file(path: Path, vocabulary: Vocabulary, *, is_prior: bool = False) -> dict[int, float]:
    """The value of each class that the file lists, by index. Only a prior may be a file of counts."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such weights file (looked for {path.absolute()})")
    if path.is_dir():
        raise ValueError(f"{path}: expected a weights file, got a folder")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"{path}: {path.stat().st_size} bytes; a class weights file may have {LARGEST_FILE_BYTES}")
    if is_array(path) or path.suffix.lower() == ".npy":
        return _by_index(path, read_array(path), vocabulary, is_prior)

    table = read_table(path, vocabulary.indices)
    rows = [row for row in table.rows if row.cells and row.cells != table.headings]  # joined files repeat a header
    if not rows:
        raise ValueError(f"{path}: expected lines of `token weight`, found none")
    if all(len(row.cells) == 1 for row in rows) and is_number(rows[0].cells[0]):
        vector = _values(table, [_Entry(row.number, "", row.cells[0]) for row in rows])
        return _by_index(path, vector, vocabulary, is_prior)

    entries, heading = _entries(table, rows, vocabulary.indices)
    by_token = _by_token(table, entries, vocabulary)
    if is_prior:
        return {vocabulary.indices[token]: value for token, value in by_token.items()}
    weights = {index: by_token[token] for index, token in enumerate(vocabulary.tokens) if token in by_token}
    are_whole = all(entry.weight.isdecimal() for entry in entries)
    mistakes.check_no_counts(path, weights, vocabulary, heading=heading, are_whole=are_whole)
    return weights


def class_file_bytes(vocabulary: Vocabulary, weights: np.ndarray, suffix: str) -> bytes:
    """The contents of a file with this suffix that reads back as exactly these weights, one for each class.

    >>> class_file_bytes(Vocabulary(["ham", "spam"], counts=[4, 1]), np.array([0.625, 2.5]), ".txt")
    b'ham 0.625\\nspam 2.5\\n'
    """
    if suffix.lower() == ".npy":
        if mistakes.ambiguous_order(weights.tolist(), vocabulary):
            raise ValueError("a .npy file would not say which label has which weight; write a .txt or .csv file")
        vector = io.BytesIO()
        np.save(vector, weights)
        return vector.getvalue()

    by_token = {token: float(weights[index]) for token, index in vocabulary.indices.items()}
    if suffix.lower() != ".csv":
        return "".join(f"{token} {weight}\n" for token, weight in by_token.items()).encode()

    table = io.StringIO()
    # Every token is quoted, so that a spreadsheet that also splits at `;` starts no cell inside one.
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["token", "weight"])
    for token, weight in by_token.items():
        writer.writerow(["'" + token if _FORMULA.match(token) else token, weight])
    return table.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for a legacy encoding


def _by_index(path: Path, values: np.ndarray, vocabulary: Vocabulary, is_prior: bool) -> dict[int, float]:
    if values.size != len(vocabulary) or values.squeeze().ndim > 1:
        raise ValueError(
            f"{path}: expected tokens with their weights, or a vector of {len(vocabulary)} numbers, one for each class"
            f" in index order (a dictionary's special symbols come first); got numbers of shape {values.shape}"
        )
    vector = values.reshape(-1).tolist()
    if problem := mistakes.ambiguous_order(vector, vocabulary):
        raise ValueError(f"{path}: {problem}")
    if not is_prior:
        mistakes.check_no_counts(path, dict(enumerate(vector)), vocabulary)
    return dict(enumerate(vector))


def _entries(table: FileTable, rows: list[FileRow], known: Mapping[str, int]) -> tuple[list[_Entry], str]:
    """Each row's token and weight, and the heading of the weights."""
    if not table.headings:
        return [_pair(table, row, known) for row in rows], ""
    tokens = _token_column(table, known)
    weights = table.only(table.weight_columns(keys=[tokens, *table.index_columns]), "weight")
    entries = []
    for row in rows:
        if len(table.headings) == 2 and tokens < weights:
            entries.append(_pair(table, row, known))
        elif len(row.cells) <= len(table.headings) and row.cell(tokens) and row.cell(weights):
            entries.append(_Entry(row.number, row.cell(tokens), row.cell(weights)))
        else:
            raise table.misfit(row, "a token and a weight, each under its heading")

    if tokens in table.index_columns and all(entry.token.isdecimal() for entry in entries):
        # pandas puts labels under an empty heading. Under `id`, each number must name the class of that index.
        meant = known if table.headings[tokens] == "" else {token for token, at in known.items() if token == str(at)}
        if not all(entry.token in meant for entry in entries):
            raise ValueError(f"{table.path}: the keys seem to be indices; list tokens, under the heading `token`")
    return entries, table.headings[weights]


def _token_column(table: FileTable, known: Container[str]) -> int:
    """The column headed `token` or the like, or else the only one with words of the vocabulary, or the first of two."""
    named = table.named(TOKEN)
    if len(named) == 1:
        return named[0]
    others = [column for column in named or range(len(table.headings)) if column not in table.named(WEIGHT)]
    words = ((column, row.cell(column)) for column in others for row in table.sample)
    with_words = {column for column, word in words if word in known and not is_number(word)}
    if not with_words and len(table.headings) == 2 and 0 in others:
        return 0
    return table.only(sorted(with_words), "token")


def _pair(table: FileTable, row: FileRow, known: Container[str]) -> _Entry:
    """The entry in a row of two columns."""
    *pieces, weight = row.cells
    if weight == "#fairseq:overwrite" and pieces:  # in a dictionary that serves as a prior
        *pieces, weight = pieces
    token = table.separator.join(pieces)  # It may hold the separator, and not be quoted.
    if token not in known:
        if len(row.filled) != 2:
            raise table.misfit(row, "a token and a weight (a title or further columns need a header)")
        token, weight = row.filled
    return _Entry(row.number, token, weight)


def _values(table: FileTable, entries: list[_Entry]) -> np.ndarray:
    spellings = [entry.weight for entry in entries]
    lines = np.array([entry.number for entry in entries])
    return parse_weights(spellings, lines, table.where, decimal_marks(spellings) or {table.usual_mark})


def _by_token(table: FileTable, entries: list[_Entry], vocabulary: Vocabulary) -> dict[str, float]:
    """The weights of the tokens that the vocabulary has."""
    known = vocabulary.indices
    has_bare_formulas = any(entry.token.startswith(tuple("=+-@")) for entry in entries)
    is_guarded = table.separator not in ("", " ") and not has_bare_formulas
    listed: dict[str, float] = {}
    for entry, weight in zip(entries, _values(table, entries).tolist(), strict=True):
        token = _token_meant(entry.token, known, is_guarded)
        if listed.setdefault(token, weight) != weight:
            both = f"with the weight {weight} here and {listed[token]} above"
            raise ValueError(f"{table.where(entry.number)}: {shown(token)} is listed twice, {both}")
    mistakes.check_spelling(table.path, listed, vocabulary)
    return {token: weight for token, weight in listed.items() if token in known}


def _token_meant(token: str, known: Container[str], is_guarded: bool) -> str:
    """`is_guarded` says that every token which a spreadsheet would run has an apostrophe in front."""
    composed = unicodedata.normalize("NFC", token)  # text pasted on macOS may have its accents apart
    if token not in known and composed in known:
        token = composed
    may_have_guard = token.startswith("'") and _FORMULA.match(token) and token[1:] in known
    if may_have_guard and (is_guarded or token not in known):
        return token[1:]
    return token
