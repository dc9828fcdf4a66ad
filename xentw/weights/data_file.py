"""Data weights files: a row for each target sentence, with its weight or with a weight for each of its tokens."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from xentw.weights.numbers import decimal_marks, faults, is_array, parse_weights, read_array, shown
from xentw.weights.store import DataWeights
from xentw.weights.table import EMPTY_CELL, MISSING, WEIGHT, FileRow, FileTable, numbers_in, read_table

KINDS = ("sentence", "token")

_LARGEST_BYTES_PER_TOKEN = 64
_PADDING = (*MISSING, EMPTY_CELL)  # of a sentence that is shorter than the table is wide
_ROWS_AT_ONCE = 256  # A number takes far more memory as a string than as a value.


@dataclass(frozen=True)
class _Numbers:
    table: FileTable
    values: np.ndarray  # float64, of all the rows end to end
    counts: np.ndarray  # of each row
    lines: np.ndarray  # the number of each row's line

    def where(self, row: int | np.integer) -> str:
        return self.table.where(self.lines[row])


def read_data_weights(path: Path, kind: str, lengths: np.ndarray) -> DataWeights:
    """Read and check the weights of a split's target sentences.

    Args:
        path: text, a table, JSON or a NumPy array, whatever its name.
        kind: one of `KINDS`.
        lengths: each target sentence's number of tokens, `</s>` included.

    >>> _ = Path("train.quality").write_text("0.5 2")
    >>> read_data_weights(Path("train.quality"), "token", lengths=np.array([3]))[0].tolist()
    [0.5, 2.0, 1.0]
    """
    tokens, per_token = int(lengths.sum()), kind == "token"
    if path.stat().st_size > _LARGEST_BYTES_PER_TOKEN * tokens + 2**20:
        raise ValueError(f"{path}: {path.stat().st_size} bytes is far too large for the weights of {tokens} tokens")
    if is_array(path):
        numbers = _of_array(path, np.atleast_1d(read_array(path)))
    else:
        table = read_table(path)
        column = None if per_token else _plain_column(table, len(lengths))
        numbers = _of_table(table, per_token) if column is None else _of_array(path, column)
    numbers = _a_row_for_each(numbers, sentences=len(lengths))
    if per_token:
        return DataWeights(_token_weights(numbers, lengths), lengths)
    return DataWeights(_sentence_weights(numbers))


def _plain_column(table: FileTable, sentences: int) -> np.ndarray | None:
    """The weights, if the file holds a valid one for each sentence and nothing else. NumPy reads that far faster."""
    if table.sample and not table.headings:
        with contextlib.suppress(ValueError):
            column = np.loadtxt(table.path, comments=None, ndmin=2, encoding="utf-8-sig")
            if column.shape == (sentences, 1) and not len(faults(column)):
                return column
    return None


def _of_array(path: Path, rows: np.ndarray) -> _Numbers:
    table = FileTable(path=path, headings=[], rows=[], sample=[])
    return _Numbers(table, rows.reshape(-1), np.full(len(rows), rows[:1].size), np.arange(1, len(rows) + 1))


def _of_table(table: FileTable, per_token: bool) -> _Numbers:
    values, counts, lines = [np.empty(0)], [np.empty(0, np.int32)], [np.empty(0, np.int64)]
    marks: set[str] = set()
    rows = _weight_cells(table, per_token)
    while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        spellings = [cell for row in block for cell in row.cells]
        counts.append(np.array([len(row.cells) for row in block], np.int32))
        lines.append(np.array([row.number for row in block]))
        marks |= decimal_marks(spellings)
        values.append(parse_weights(spellings, lines[-1].repeat(counts[-1]), table.where, marks or {table.usual_mark}))
    return _Numbers(table, np.concatenate(values), np.concatenate(counts), np.concatenate(lines))


def _weight_cells(table: FileTable, per_token: bool) -> Iterator[FileRow]:
    """The rows with a cell for each weight, and no other."""
    for row in _weight_columns(table, per_token) if table.headings else table.rows:
        cells = row.filled if "" in row.cells else row.cells
        while per_token and cells and cells[-1] in _PADDING:
            cells = cells[:-1]
        if per_token and len(cells) == 1:
            cells = numbers_in(cells[0])
        yield row if cells is row.cells else FileRow(row.number, cells)


def _weight_columns(table: FileTable, per_token: bool) -> Iterator[FileRow]:
    """The rows with only their weights. If no column is headed so, token weights may have a column each."""
    indices = table.index_columns
    columns = table.weight_columns(keys=indices)
    if per_token and len(columns) > 1 and not table.named(WEIGHT):
        columns = [column for column in range(len(table.headings)) if column not in indices]
    else:
        columns = [table.only(columns, "weight")]

    latest = dict.fromkeys(indices, -1)
    for row in table.rows:
        cells = [row.cell(column) for column in columns]
        if len(row.cells) > len(table.headings) or (row.cells and not per_token and not any(cells)):
            raise table.misfit(row, "a weight, and no more cells than headings")
        for column in indices:
            digits = row.cell(column).removesuffix(".0")
            if digits.isdecimal() and len(digits) < 20:
                if int(digits) < latest[column]:
                    raise ValueError(f"{table.where(row.number)}: the index is out of order; sort by it, or remove it")
                latest[column] = int(digits)
        yield FileRow(row.number, cells)


def _a_row_for_each(numbers: _Numbers, sentences: int) -> _Numbers:
    """Leave out empty rows: those at the end, or else all, where that makes the count right."""
    kept = np.flatnonzero(numbers.counts)
    if len(numbers.counts) >= sentences and not numbers.counts[sentences:].any():
        kept = np.arange(sentences)
    if len(kept) != sentences:
        table = numbers.table
        message = f"{table.path}: expected weights for each of {sentences} target sentences, got {len(kept)}"
        if len(kept) == sentences - 1 and (above := table.headings or table.title):
            message += f"; {shown(' '.join(above))} is not a number, and was taken as a header"
        if len(kept) == sentences + 1:
            message += "; is the first line a header without a name, or the last a total?"
        raise ValueError(message)
    return replace(numbers, counts=numbers.counts[kept], lines=numbers.lines[kept])


def _sentence_weights(numbers: _Numbers) -> np.ndarray:
    table, values, counts = numbers.table, numbers.values, numbers.counts
    if (counts == 2).all() and _counts_up(values[::2]):  # an index without a header
        values, counts = values[1::2], counts - 1
    for row in np.flatnonzero(counts != 1):
        hint = "; head one column `weight`, or for one a token pass --data-weights-type token" if counts[row] else ""
        raise ValueError(f"{numbers.where(row)}: expected 1 weight, got {counts[row]}{hint}")
    all_have_commas = table.separator == " " and all("," in row.cells[0] for row in table.sample)
    if all_have_commas and not table.named(WEIGHT) and _may_be_index(values // 1):
        raise ValueError(f"{numbers.where(0)}: a decimal comma, or an index? Head the file `weight` or `id,weight`")
    _check_not_all_zero(table, values)
    return values


def _token_weights(numbers: _Numbers, lengths: np.ndarray) -> np.ndarray:
    """The weights of all sentences end to end, with a 1 for each `</s>` that the file leaves out."""
    table, values, counts = numbers.table, numbers.values, numbers.counts
    for row in np.flatnonzero((counts < lengths - 1) | (counts > lengths)):
        expected = f"{lengths[row] - 1} weights for the tokens of target sentence {row + 1} ({lengths[row]} with </s>)"
        raise ValueError(f"{numbers.where(row)}: expected {expected}, got {counts[row]}")
    _check_not_all_zero(table, values)

    # A program weighs every `</s>` or none. A mixture shows lines that are one token off.
    lacks_end = counts < lengths
    with_end, without_end = np.flatnonzero(~lacks_end & (lengths > 1)), np.flatnonzero(lacks_end & (lengths > 1))
    if len(with_end) and len(without_end):
        raise ValueError(
            f"{numbers.where(with_end[0])} has a weight for </s>, but sentence {without_end[0] + 1} has none, so the"
            " weights seem to be for text that was split into other tokens. If they are right, end each line that has"
            " no weight for </s> with a 1"
        )
    # One number more than there are words may be the weight of `</s>`, or a column in front.
    ends = counts.cumsum()
    title_has_columns = any(map(WEIGHT.fullmatch, table.title[1:]))
    if len(with_end) and not lacks_end.any() and (title_has_columns or _may_be_index(values[ends - counts])):
        raise ValueError(
            f"{numbers.where(0)}: each line seems to start with an index or another column; remove that, and any title"
        )
    return np.insert(values, ends[lacks_end], 1.0)


def _check_not_all_zero(table: FileTable, values: np.ndarray) -> None:
    if len(values) and not values.any():
        raise ValueError(f"{table.path}: all weights are zero")


def _counts_up(column: np.ndarray) -> bool:
    return len(column) > 1 and column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _may_be_index(column: np.ndarray) -> bool:
    """Whether it counts up, or holds many whole numbers that all differ, as a filtered or shuffled index does."""
    if len(column) > 2 and _counts_up(column):
        return True
    sample = column[:1000]
    return len(sample) >= 20 and not (sample % 1).any() and len(np.unique(sample)) == len(sample)
