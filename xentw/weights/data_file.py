"""Data weights files: a line for each target sentence, with its weight or with a weight for each of its tokens."""

import codecs
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from xentw.weights.numbers import LARGEST_WEIGHT, decimal_marks, is_number, parse_weight, shown

logger = logging.getLogger(__name__)

KINDS = ("sentence", "token")

_LARGEST_BYTES_PER_TOKEN = 64
_MOST_TITLE_LINES = 10
_LINE = re.compile(rb"([^\r\n]*)(\r\n?|\n)")
_TRAILING_COMMA = re.compile(rb",(?=,{0,99}[ \t\r\n])")  # after a number, or of the empty columns to its right
_FIELD = re.compile(rb'[^ \t;"\r\n]+')


@dataclass(frozen=True)
class SentenceWeights:
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> np.ndarray:
        """The sentence's weight, as a vector of one."""
        return self.values[index : index + 1]


@dataclass(frozen=True)
class TokenWeights:
    values: np.ndarray  # every line's numbers, end to end
    starts: np.ndarray  # of each line in `values`, and then the end
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        """A weight for each token of the sentence. `</s>` weighs 1 unless the line has a weight for it."""
        listed = self.values[self.starts[index] : self.starts[index + 1]]
        return listed if len(listed) == self.lengths[index] else np.append(listed, 1.0)


def read_data_weights(path: Path, kind: str, lengths: np.ndarray) -> SentenceWeights | TokenWeights:
    """Read the weights of the target sentences that have these `lengths`, `</s>` included."""
    lengths = np.array(lengths)  # a copy: a memory-mapped dataset unmaps its lengths when it is collected
    tokens = int(lengths.sum())
    if path.stat().st_size > _LARGEST_BYTES_PER_TOKEN * tokens + 2**20:
        raise ValueError(f"{path}: {path.stat().st_size} bytes is far too large for the weights of {tokens} tokens")
    values, counts, title = _read_numbers(path, tokens if kind == "token" else len(lengths))
    lines = _sentence_lines(path, counts, title, len(lengths))
    counts = counts[lines]
    wrong = (counts < lengths - 1) | (counts > lengths) if kind == "token" else counts != 1
    if wrong.any():
        sentence = int(wrong.argmax())
        length, count = lengths[sentence], counts[sentence]
        if kind == "token":
            expected = f"{length - 1} weights for the tokens of target sentence {sentence + 1} ({length} with </s>)"
        else:
            expected = "1 weight" + (" (for one a token, pass --data-weights-type token)" if count else "")
        raise ValueError(f"{path}, line {len(title) + lines[sentence] + 1}: expected {expected}, got {count}")
    starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    values = values[: starts[-1]]
    if len(values) and values.max() == 0:
        raise ValueError(f"{path}: all weights are zero")
    return TokenWeights(values, starts, lengths) if kind == "token" else SentenceWeights(values)


def _read_numbers(path: Path, capacity: int) -> tuple[np.ndarray, np.ndarray, list[bytes]]:
    """The file's numbers, how many each line below the title has, and the title's lines."""
    from xentw.weights.scanner import scan  # here, so that only those who use data weights wait for Numba

    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if not text.endswith((b"\n", b"\r")):
        text += b"\n"
    if b"," in text:
        text = _TRAILING_COMMA.sub(b"", text)
    title = _title(path, text)
    text, title_lines = text[len(title) :], len(title.splitlines())
    mark = _decimal_mark(path, text, title_lines)
    if title and b"," in title.splitlines()[-1] and mark == ",":
        # Under `id,weight`, the row `7,2` is two columns, and must not be read as 7.2.
        raise ValueError(f"{path}, line {title_lines}: a header of several columns; keep only the column of weights")
    # Pages that are never written cost nothing, so both arrays are sized for the worst case.
    values, counts = np.empty(capacity), np.empty(text.count(b"\n") + text.count(b"\r"), dtype=np.int64)
    lines, fault = scan(np.frombuffer(text, dtype=np.uint8), ord(mark), LARGEST_WEIGHT, values, counts)
    if fault >= 0:
        _explain(f"{path}, line {title_lines + lines + 1}", text, fault, mark)
    return values, counts[:lines], title.splitlines()


def _title(path: Path, text: bytes) -> bytes:
    """The lines of words at the top. If one is really a faulty weight, the count of the others comes out wrong."""
    end = 0
    for number, line in zip(range(1, _MOST_TITLE_LINES + 1), _LINE.finditer(text), strict=False):
        field = _FIELD.search(line[1])
        if field is None:
            continue
        first = _decoded(field[0], f"{path}, line {number}")
        if is_number(first) or not (first[0].isalpha() or first[0] == "#"):
            break
        logger.info("%s, line %d: skipped as a title: %s", path, number, shown(line[1].decode(errors="replace")))
        end = line.end()
    return text[:end]


def _decimal_mark(path: Path, text: bytes, title_lines: int) -> str:
    """The comma, if the file has commas and no points. Raises when those commas may be thousands separators."""
    if b"," not in text or b"." in text:
        return "."
    first = next(field for field in _FIELD.finditer(text) if b"," in field[0])
    spellings = (field[0].decode(errors="replace") for field in _FIELD.finditer(text, first.start()))
    if not any(decimal_marks([spelling]) for spelling in spellings):
        line = title_lines + len(text[: first.end()].splitlines())
        _explain(f"{path}, line {line}", text, first.start(), mark=".")
    return ","


def _explain(where: str, text: bytes, offset: int, mark: str) -> NoReturn:
    """Raise the error for the field at `offset`."""
    field = _decoded(next(_FIELD.finditer(text, offset))[0], where)
    if "," in field and not is_number(field):
        raise ValueError(
            f"{where}: {shown(field)} is not a number; a line holds only weights, with spaces between them"
        )
    parse_weight(field, where, marks={mark})
    raise ValueError(f"{where}: {shown(field)} has a comma, but other weights have a decimal point; use one of the two")


def _decoded(field: bytes, where: str) -> str:
    try:
        return field.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{where}: not UTF-8 text; save the file as UTF-8") from None


def _sentence_lines(path: Path, counts: np.ndarray, title: list[bytes], sentences: int) -> np.ndarray:
    """The index of each sentence's line. Empty lines are passed over only where that makes the count right."""
    if len(counts) >= sentences and not counts[sentences:].any():
        return np.arange(sentences)
    filled = np.flatnonzero(counts)
    if len(filled) == sentences:
        return filled
    lines = filled[-1] + 1 if len(filled) else 0
    line = len(title) + (filled[sentences] if len(filled) > sentences else lines) + 1
    notes = f"; line {len(title)}, {shown(title[-1].decode(errors='replace'))}, is not a number" if title else ""
    notes += f"; line {len(title) + counts.argmin() + 1} is empty" if len(filled) < lines else ""
    raise ValueError(
        f"{path}, line {line}: expected a line of weights for each of {sentences} target sentences,"
        f" got {len(filled)}{notes}"
    )
