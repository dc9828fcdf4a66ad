"""Class weights files: a table of tokens and weights, or a vector in the order of the classes.

Tokens keep their letter case. `,`, `#`, `"`, `=` and `nan` are tokens like any other, so there are no comments. If the
dictionary repeats a token under `#fairseq:overwrite`, each copy gets its weight, but only the index that the data uses
gets its mass in a prior.
"""

import csv
import io
import logging
import re
import unicodedata
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xentw.weights import objections
from xentw.weights.columns import Entries, Entry, find_entries
from xentw.weights.formats import INDEX, Cells, decoded, json_cells, read_array
from xentw.weights.numbers import decimal_marks, parse_weight, shown
from xentw.weights.table import Row, Table, split_table
from xentw.weights.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LARGEST_FILE_BYTES = 64 * 2**20  # about two million tokens

_FORMULA = re.compile(r"'*[=+\-@]")  # A spreadsheet runs such a cell, unless it has one more apostrophe in front.
_JSON = re.compile(r"""\s*(\{\s*["'].*:|\[\s*(\{|\[\s*"|[-\d.e]+\s*,[-\d.e\s]+[,\]]|\[\s*\d))""")  # `[` is a token too
_SAVETXT = re.compile(r"(-?\d\.\d{18}e[+-]\d+\r?\n)+")  # No other lone column of numbers is surely a vector.
_COUNT = re.compile(r"count|freq", re.I)
_USE_A_SCHEME = (
    "so the commonest classes would weigh most. To derive weights from counts, use --class-weight-scheme in place of"
    " --class-weights"
)


@dataclass(frozen=True)
class _Listed:
    weight: float
    where: str


def read_class_weights(path: Path, vocabulary: Vocabulary) -> dict[int, float]:
    """The weight of each class that the file lists, by index."""
    contents = _parse(path, vocabulary)
    if isinstance(contents, Entries):
        by_token = _by_token(path, contents, vocabulary)
        weights = {index: by_token[token] for index, token in enumerate(vocabulary.tokens) if token in by_token}
    else:
        weights = _by_index(path, contents, vocabulary)

    if objections.are_own_counts(weights, vocabulary):
        raise ValueError(f"{path} holds the counts of the classes, {_USE_A_SCHEME}")
    elif isinstance(contents, Entries) and _COUNT.match(contents.weight_heading):
        raise ValueError(
            f"{path} seems to hold counts, {_USE_A_SCHEME}. If they are weights, head their column `weight`"
        )
    elif isinstance(contents, Entries) and all(entry.weight.isdecimal() for entry in contents.entries):
        is_a_dictionary = path.name.startswith("dict.") or _is_copy_of_dictionary(weights, vocabulary)
        if is_a_dictionary or objections.fall_like_counts(weights, vocabulary):
            raise ValueError(f"{path} seems to hold counts, {_USE_A_SCHEME}. If they are weights, write 19.0 for 19")
    return weights


def read_prior(path: Path, vocabulary: Vocabulary) -> dict[int, float]:
    """The value of each class that the file lists, by index. These may be counts."""
    contents = _parse(path, vocabulary)
    if not isinstance(contents, Entries):
        return _by_index(path, contents, vocabulary)
    by_token = _by_token(path, contents, vocabulary)
    return {vocabulary.indices[token]: value for token, value in by_token.items()}


def class_file_bytes(vocabulary: Vocabulary, weights: np.ndarray, suffix: str) -> bytes:
    """The contents of a file with this suffix that reads back as exactly these weights, one for each class.

    >>> class_file_bytes(Vocabulary(["ham", "spam"], counts=[4, 1]), np.array([0.625, 2.5]), ".txt")
    b'ham 0.625\\nspam 2.5\\n'
    """
    if suffix.lower() == ".npy":
        if objections.ambiguous_order(weights.tolist(), vocabulary):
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


def _parse(path: Path, vocabulary: Vocabulary) -> Entries | np.ndarray:
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such weights file (looked for {path.absolute()})")
    if path.is_dir():
        raise ValueError(f"{path}: expected a weights file, got a folder")
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise ValueError(f"{path}: {path.stat().st_size} bytes; a class weights file may have {LARGEST_FILE_BYTES}")
    if path.suffix.lower() == ".npy":
        return read_array(path)

    text, known = decoded(path, path.read_bytes()), vocabulary.indices
    if _is_json(text, known):
        cells = json_cells(path, text, keep_spelling=True)
    elif _SAVETXT.fullmatch(text):
        cells = Cells(headings=[], rows=([word] for word in text.split()))
    else:
        return find_entries(path, split_table(path, text, known), known)

    rows = [Row(where=f"entry {number}", text=", ".join(row), cells=row) for number, row in enumerate(cells.rows, 1)]
    if not cells.headings and all(len(row.cells) == 1 for row in rows):
        return np.array([parse_weight(row.text, f"{path}, {row.where}", {"."}) for row in rows])
    return find_entries(path, Table(separator=" ", headings=cells.headings, rows=rows), known)


def _is_json(text: str, known: Container[str]) -> bool:
    if not _JSON.match(text):
        return False
    first_word = text.split(maxsplit=1)[0]
    return text.rstrip().endswith(("]", "}")) or first_word not in known


def _is_copy_of_dictionary(weights: Mapping[int, float], vocabulary: Vocabulary) -> bool:
    """Even one with dummy counts. A hand-written label dictionary is too like a file of weights to tell."""
    if vocabulary.is_of_labels or not vocabulary.stored_counts:
        return False
    has_specials = vocabulary.pad in weights  # which a dictionary file leaves out
    lists_most_words = len(weights) > max(len(vocabulary.words) // 2, 10)
    same = all(weight == vocabulary.stored_counts[index] for index, weight in weights.items())
    return same and lists_most_words and not has_specials


def _by_index(path: Path, values: np.ndarray, vocabulary: Vocabulary) -> dict[int, float]:
    if values.size != len(vocabulary) or values.squeeze().ndim > 1:
        order = "one for each class in index order (a dictionary's special symbols come first)"
        raise ValueError(f"{path}: expected a vector of {len(vocabulary)} numbers, {order}, got shape {values.shape}")
    vector = values.reshape(-1).tolist()
    if objection := objections.ambiguous_order(vector, vocabulary):
        raise ValueError(f"{path}: {objection}")
    return dict(enumerate(vector))


def _by_token(path: Path, table: Entries, vocabulary: Vocabulary) -> dict[str, float]:
    """The weights of the tokens that the vocabulary has."""
    known = vocabulary.indices
    listed = _listed_tokens(path, table, known)
    _check_no_totals(path, listed, known)
    _check_no_indices(path, table, listed, known)
    if vocabulary.is_of_labels:
        _check_labels(path, listed, vocabulary)
    else:
        _check_tokens(path, listed, vocabulary)
    return {token: item.weight for token, item in listed.items() if token in known}


def _listed_tokens(path: Path, table: Entries, known: Container[str]) -> dict[str, _Listed]:
    marks = decimal_marks(entry.weight for entry in table.entries)
    if not marks and table.separator == ";":
        marks = {","}
    has_bare_formulas = any(entry.token.startswith(tuple("=+-@")) for entry in table.entries)
    is_guarded = table.separator != " " and not has_bare_formulas

    listed: dict[str, _Listed] = {}
    for entry in table.entries:
        token = _token_meant(entry, known, is_guarded)
        weight = parse_weight(entry.weight, f"{path}, {entry.where}", marks)
        first = listed.setdefault(token, _Listed(weight, entry.where))
        if first.weight != weight:
            both = f"the weight {weight} here and {first.weight} on {first.where}"
            raise ValueError(f"{path}, {entry.where}: {shown(token)} is listed twice, with {both}")
    return listed


def _token_meant(entry: Entry, known: Container[str], is_guarded: bool) -> str:
    """`is_guarded` says that every token which a spreadsheet would run has an apostrophe in front."""
    token = entry.token
    composed = unicodedata.normalize("NFC", token)  # text pasted on macOS may have its accents apart
    if token not in known and composed in known:
        token = composed
    may_have_guard = token.startswith("'") and _FORMULA.match(token) and token[1:] in known
    if may_have_guard and (is_guarded or token not in known):
        return token[1:]
    return token


def _check_no_totals(path: Path, listed: Mapping[str, _Listed], known: Container[str]) -> None:
    *others, (token, last) = listed.items()
    if token not in ("Total", "Sum") or token not in known or len(others) < 3:
        return
    if abs(sum(item.weight for _, item in others) - last.weight) < last.weight / 999:
        raise ValueError(f"{path}, {last.where}: a row of totals; delete it, or move it up if it is a token's weight")


def _check_no_indices(path: Path, table: Entries, listed: Mapping[str, _Listed], known: Mapping[str, int]) -> None:
    """Under a heading such as `id`, only numbers that name the class of that index have one reading."""
    if not INDEX.fullmatch(table.token_heading) or not all(map(str.isdecimal, listed)):
        return
    for token in listed:
        if token not in known or (table.token_heading and str(known[token]) != token):
            where = table.entries[0].where
            raise ValueError(f"{path}, {where}: these seem to be indices; list tokens, under the heading `token`")


def _check_labels(path: Path, listed: Mapping[str, _Listed], vocabulary: Vocabulary) -> None:
    """An unknown label is a misspelt one, unless every label has its weight without it."""
    unknown = [token for token in listed if token not in vocabulary.indices]
    labels = [vocabulary.tokens[index] for index in vocabulary.words]
    if not unknown:
        return
    if all(label in listed for label in labels):
        logger.info("%s: left out, since they are no labels of this data: %s", path, _examples(unknown, listed))
        return

    in_any_case = {token.casefold(): listed[token].weight for token in unknown}
    meant = {
        label: listed[label].weight if label in listed else in_any_case.get(label.casefold(), 1) for label in labels
    }
    objection = (
        f"{path}: no label of this data is spelled {_examples(unknown, listed)}."
        f" Use these lines, each with the weight that you mean:\n{objections.label_lines(meant)}"
    )
    raise ValueError(objection)


def _check_tokens(path: Path, listed: Mapping[str, _Listed], vocabulary: Vocabulary) -> None:
    """A list of words may hold a few that this text lacks. One that holds mostly those is for other text."""
    unknown = [token for token in listed if token not in vocabulary.indices]
    if not unknown:
        return
    examples = _examples(unknown, listed)
    advice = (
        "Tokens must be spelled as in the target dictionary, with its letter case and subword marks."
        " `xentw weights` writes a file with the right ones"
    )
    if len(unknown) == len(listed):
        raise ValueError(f"{path}: none of its {len(listed)} tokens is in the dictionary: {examples}. {advice}")
    finding = f"{path}: {len(unknown)} of {len(listed)} tokens are not in the dictionary"
    if 2 * len(unknown) > len(listed):
        raise ValueError(f"{finding}: {examples}. {advice}")
    else:
        logger.warning("%s, and are left out: %s", finding, examples)


def _examples(tokens: list[str], listed: Mapping[str, _Listed]) -> str:
    examples = [f"{shown(token)} ({listed[token].where})" for token in tokens[:5]]
    if len(tokens) > len(examples):
        examples.append("...")
    return ", ".join(examples)
