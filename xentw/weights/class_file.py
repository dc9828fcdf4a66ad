"""Class weights files: a table of tokens and weights, or a `.npy` vector."""

import csv
import io
import logging
import tokenize
from pathlib import Path

import numpy as np

from xentw.weights.numbers import check_weight, shown
from xentw.weights.table import FORMULA, Entry, read_table
from xentw.weights.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LARGEST_FILE_BYTES = 64 * 2**20  # about two million tokens


def read_class_file(path: Path, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Each class's value in the file (float64, 0 when it has none), and whether the file lists it."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such weights file (looked for {path.absolute()})")
    if path.is_dir():
        raise ValueError(f"{path}: expected a weights file, got a folder")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"{path}: {path.stat().st_size} bytes; a class weights file may have {LARGEST_FILE_BYTES}")
    if path.suffix.lower() == ".npy":
        return _read_vector(path, vocabulary), np.ones(len(vocabulary), dtype=bool)

    known = set(vocabulary.tokens)
    entries = _by_token(path, read_table(path, known))
    _report_unknown(path, entries, known)
    values = [entries[token].weight if token in entries else 0.0 for token in vocabulary.tokens]
    return np.array(values), np.array([token in entries for token in vocabulary.tokens])


def class_file_bytes(vocabulary: Vocabulary, weights: np.ndarray, suffix: str) -> bytes:
    """The contents of a file with this suffix that reads back as exactly these weights."""
    if suffix.lower() == ".npy":
        vector = io.BytesIO()
        np.save(vector, weights)
        return vector.getvalue()
    # A dictionary may list a token twice, and then text is encoded with the later index.
    rows = dict(zip(vocabulary.tokens, weights.tolist(), strict=True))
    if suffix.lower() != ".csv":
        return "".join(f"{token} {weight}\n" for token, weight in rows.items()).encode()
    table = io.StringIO()
    # Every token is quoted, so that a spreadsheet that also splits at `;` starts no cell inside one.
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["token", "weight"])
    writer.writerows(("'" + token if FORMULA.match(token) else token, weight) for token, weight in rows.items())
    return table.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for a legacy encoding


def _read_vector(path: Path, vocabulary: Vocabulary) -> np.ndarray:
    try:
        # Mapping never unpickles, and allocates nothing on the word of a damaged header.
        stored = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: not a NumPy file of numbers ({error})") from None
    if stored.dtype.kind not in "biuf" or stored.size != len(vocabulary) or stored.squeeze().ndim > 1:
        raise ValueError(
            f"{path}: expected a vector of {len(vocabulary)} numbers, one for each class in index order (a dictionary's"
            f" special symbols come first), got shape {stored.shape} of {stored.dtype}"
        )
    values = np.array(stored, dtype=np.float64).reshape(-1)
    for index, value in enumerate(values.tolist()):
        check_weight(value, f"{path}, index {index} ({shown(vocabulary.tokens[index])})", str(value))
    return values


def _by_token(path: Path, entries: list[Entry]) -> dict[str, Entry]:
    by_token: dict[str, Entry] = {}
    for entry in entries:
        first = by_token.setdefault(entry.token, entry)
        if first.weight != entry.weight:
            raise ValueError(
                f"{path}, line {entry.line}: {shown(entry.token)} is listed twice, with the weight {entry.weight} here"
                f" and {first.weight} on line {first.line}"
            )
    return by_token


def _report_unknown(path: Path, entries: dict[str, Entry], known: set[str]) -> None:
    unknown = [entry for token, entry in entries.items() if token not in known]
    examples = ", ".join(f"{shown(entry.token)} (line {entry.line})" for entry in unknown[:5])
    examples += ", ..." if len(unknown) > 5 else ""
    if len(unknown) == len(entries):
        raise ValueError(
            f"{path}: none of its {len(entries)} tokens is in the dictionary: {examples}. Tokens must be spelled as in"
            " the target dictionary, with its letter case and subword marks"
        )
    if unknown:
        logger.warning(
            "%s: %d of %d tokens are not in the dictionary, and are left out: %s",
            *(path, len(unknown), len(entries), examples),
        )
