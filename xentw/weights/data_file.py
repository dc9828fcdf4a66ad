"""Data weights files: a line for each target sentence, with its weight or with a weight for each of its tokens."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from xentw.weights.data_numbers import Lines, Numbers, commas_alone_separate, read_numbers, without_separating_commas
from xentw.weights.data_table import weight_lines
from xentw.weights.formats import INDEX, VALUE, WEIGHT, named, read_array
from xentw.weights.numbers import shown
from xentw.weights.store import DataWeights, SentenceWeights, TokenWeights

KINDS = ("sentence", "token")

_LARGEST_BYTES_PER_TOKEN = 64
_NPY = b"\x93NUMPY"


def read_data_weights(path: Path, kind: str, lengths: np.ndarray) -> DataWeights:
    """Read and check the weights of a split's target sentences.

    Args:
        path: text, a table, JSON or a NumPy array, whatever its name.
        kind: one of `KINDS`.
        lengths: each target sentence's number of tokens, `</s>` included.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "train.quality")
    ...     _ = path.write_text("0.5 2")
    ...     read_data_weights(path, "token", lengths=np.array([3]))[0].tolist()
    [0.5, 2.0, 1.0]
    """
    tokens, sentences, per_token = int(lengths.sum()), len(lengths), kind == "token"
    if path.stat().st_size > _LARGEST_BYTES_PER_TOKEN * tokens + 2**20:
        raise ValueError(f"{path}: {path.stat().st_size} bytes is far too large for the weights of {tokens} tokens")

    if _is_array(path):
        array = np.atleast_1d(read_array(path))
        lines, has_bare_commas = Lines(path, b"", unit="row"), False
        numbers = Numbers(values=array.reshape(-1), counts=np.full(len(array), array[:1].size))
    else:
        lines = weight_lines(path, sentences, per_token)
        has_bare_commas = commas_alone_separate(lines.text, per_token)
        lines = replace(lines, text=without_separating_commas(lines.text, per_token))
        numbers = read_numbers(lines, most=tokens if per_token else 2 * sentences)  # a sentence may have an index

    line_of_sentence = _line_of_each_sentence(lines, numbers.counts, sentences)
    numbers = replace(numbers, counts=numbers.counts[line_of_sentence])
    if not per_token:
        return _sentence_weights(lines, line_of_sentence, numbers)
    _check_token_counts(lines, line_of_sentence, numbers, lengths)
    _check_sentence_ends(lines, line_of_sentence, numbers.counts, lengths, has_bare_commas)
    return TokenWeights(numbers.values, numbers.counts, lengths)


def _is_array(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_NPY)) == _NPY


def _line_of_each_sentence(lines: Lines, counts: np.ndarray, sentences: int) -> np.ndarray:
    """Empty lines are passed over only where that makes the count right."""
    if len(counts) >= sentences and not counts[sentences:].any():
        return np.arange(sentences)
    filled = np.flatnonzero(counts)
    if len(filled) == sentences:
        return filled

    first_wrong = filled[sentences] if len(filled) > sentences else filled.max(initial=-1) + 1
    message = (
        f"{lines.where(first_wrong)}: expected weights for each of {sentences} target sentences, got {len(filled)}"
    )
    if lines.title and len(filled) == sentences - 1:  # It may be a faulty weight.
        message += f"; line {len(lines.title)}, {shown(lines.title[-1])}, is not a number"
    raise ValueError(message)


def _sentence_weights(lines: Lines, line_of_sentence: np.ndarray, numbers: Numbers) -> SentenceWeights:
    values, counts = numbers.values, numbers.counts
    if (counts == 2).all() and _counts_up(values[::2]):
        values, counts = values[1::2], counts - 1
    for sentence in np.flatnonzero(counts != 1):
        hint = " (for one a token, pass --data-weights-type token)" if counts[sentence] else ""
        raise ValueError(f"{lines.where(line_of_sentence[sentence])}: expected 1 weight{hint}, got {counts[sentence]}")
    _check_not_all_zero(lines, values)

    header = lines.title[-1:]
    if named(header, INDEX) and _may_be_index(values):
        raise ValueError(
            f"{lines.where(line_of_sentence[0])}: each line seems to start with an index; remove that column"
        )
    commas_are_decimal = named(header, WEIGHT) or b"." in lines.text or b'"' in lines.text
    if not commas_are_decimal and lines.text.count(b",") == len(values) and _may_be_index(values // 1):
        where = lines.where(line_of_sentence[0])
        raise ValueError(f"{where}: a decimal comma, or an index? Head the file `weight` or `id,weight`")
    return SentenceWeights(values)


def _check_token_counts(lines: Lines, line_of_sentence: np.ndarray, numbers: Numbers, lengths: np.ndarray) -> None:
    counts = numbers.counts
    for sentence in np.flatnonzero((counts < lengths - 1) | (counts > lengths)):
        length = lengths[sentence]
        expected = f"{length - 1} weights for the tokens of target sentence {sentence + 1} ({length} with </s>)"
        raise ValueError(f"{lines.where(line_of_sentence[sentence])}: expected {expected}, got {counts[sentence]}")
    _check_not_all_zero(lines, numbers.values)

    # One number more than there are words may be the weight of `</s>`, or a column in front.
    if not len(counts) or (counts != lengths).any():
        return
    where = lines.where(line_of_sentence[0])
    if _may_be_index(numbers.values[np.cumsum(counts) - counts]):
        raise ValueError(f"{where}: each line seems to start with an index; remove that column")
    match " ".join(lines.title[-1:]).split():
        case [first, second] if (VALUE.fullmatch(first) or INDEX.fullmatch(first)) and WEIGHT.fullmatch(second):
            raise ValueError(f"{where}: each line seems to start with its {shown(first)}; remove that column")


def _check_sentence_ends(
    lines: Lines,
    line_of_sentence: np.ndarray,
    counts: np.ndarray,
    lengths: np.ndarray,
    has_bare_commas: bool,
) -> None:
    """A program weighs every `</s>` or none. A mixture shows lines that are one token off."""
    with_end = line_of_sentence[(counts == lengths) & (lengths > 1)]
    without_end = line_of_sentence[(counts < lengths) & (lengths > 1)]
    if not len(with_end) or not len(without_end):
        return
    mixed = (
        f"{lines.where(with_end[0])} has a weight for </s>, but {lines.unit} {lines.number(without_end[0])} has none"
    )
    if has_bare_commas:
        raise ValueError(f"{mixed}, so a comma may be decimal or a cell empty; put spaces between the weights")
    raise ValueError(
        f"{mixed}, so the weights seem to be for text that was split into other tokens."
        " If they are right, end each line that has no weight for </s> with a 1"
    )


def _check_not_all_zero(lines: Lines, values: np.ndarray) -> None:
    if len(values) and not values.any():
        raise ValueError(f"{lines.path}: all weights are zero")


def _counts_up(column: np.ndarray) -> bool:
    return len(column) > 1 and column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _may_be_index(column: np.ndarray) -> bool:
    """A filtered or shuffled index is still more different whole numbers than weights would be."""
    if len(column) > 2 and _counts_up(column):
        return True
    sample = column[:1000]
    are_whole = not (sample % 1).any()
    return are_whole and len(sample) >= 20 and len(np.unique(sample)) == len(sample)
