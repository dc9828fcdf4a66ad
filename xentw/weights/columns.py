"""Find the token and the weight in each row of a class weights table."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from xentw.weights.formats import INDEX, VALUE, WEIGHT, named
from xentw.weights.numbers import is_number, shown
from xentw.weights.table import TOKEN, Row, Table


@dataclass(frozen=True, slots=True)
class Entry:
    where: str
    token: str
    weight: str  # as it is spelled


@dataclass(frozen=True)
class Entries:
    entries: list[Entry]
    separator: str
    token_heading: str = "token"
    weight_heading: str = "weight"


@dataclass(frozen=True)
class _Columns:
    token: int
    weight: int
    has_others: bool


def find_entries(path: Path, table: Table, known: Container[str]) -> Entries:
    """Each row's token and weight. `known` holds the vocabulary's tokens, and `path` is for messages."""
    columns = _choose_columns(table, known)
    entries = []
    for row in table.rows:
        cells = _token_and_weight(row, table, columns, known)
        if len(cells) != 2 or not all(cells):
            hint = "; head two columns `token` and `weight`, and in CSV quote a weight that has a decimal comma"
            got = shown(row.text) + (hint if len(cells) > 2 else "")
            raise ValueError(f"{path}, {row.where}: expected a token and a weight, got {got}")
        token, weight = cells
        entries.append(Entry(row.where, token, weight))
    if not entries:
        raise ValueError(f"{path}: expected tokens and their weights, found none")
    if columns is None:
        return Entries(entries, table.separator)
    token_heading, weight_heading = table.headings[columns.token], table.headings[columns.weight]
    return Entries(entries, table.separator, token_heading=token_heading, weight_heading=weight_heading)


def _choose_columns(table: Table, known: Container[str]) -> _Columns | None:
    """None when the headings do not single out the two."""
    headings = table.headings
    whole_rows = [row.cells for row in table.rows if len(row.cells) == len(headings)]
    used = [column for column, heading in enumerate(headings) if heading or any(row[column] for row in whole_rows)]
    tokens, weights = named(headings, TOKEN), named(headings, WEIGHT)

    if len(used) == 2:
        left, right = used
        first_cell = next((cell for row in table.rows for cell in row.filled), "")
        may_be_a_weight = is_number(first_cell) or first_cell not in known
        if tokens == [right] or (weights == [left] and headings[right] and may_be_a_weight):
            return _Columns(token=right, weight=left, has_others=False)
        return _Columns(token=left, weight=right, has_others=False)

    weights = weights or named(headings, VALUE)
    if not weights and headings[:1] == [""]:  # pandas: the index, the tokens and the weights
        weights = used[2:]
    if len(tokens) != 1:  # the one column that holds tokens, other than an index or counts
        candidates = [column for column in tokens or used if column not in weights + named(headings, VALUE)]
        tokens = [column for column in candidates if any(row[column] in known for row in whole_rows)]
        tokens = [column for column in tokens if not INDEX.fullmatch(headings[column])] or tokens
    if len(tokens) != 1 or len(weights) != 1:
        return None
    return _Columns(token=tokens[0], weight=weights[0], has_others=len(used) > 2)


def _token_and_weight(row: Row, table: Table, columns: _Columns | None, known: Container[str]) -> list[str]:
    """Those two cells, in that order. A faulty row gives more cells, fewer, or an empty one."""
    width = len(table.headings)
    if columns is not None and (len(row.cells) == width or columns.has_others):
        if len(row.cells) > width:
            return row.cells
        padded = row.cells + [""] * (width - len(row.cells))
        return [padded[columns.token], padded[columns.weight]]

    if len(row.cells) > 2:  # a token that holds the separator, and was not quoted
        *pieces, weight = row.cells
        token = table.separator.join(pieces)
        if weight and token in known:
            return [token, weight]
    if columns is not None and columns.weight < columns.token:
        return row.filled[::-1]
    return row.filled
