"""Count the rows of a fairseq dataset of tokens many at a time, which is hundreds of times faster than one by one."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from fairseq.data import ConcatDataset, Dictionary, FairseqDataset, TokenBlockDataset, data_utils
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset
from fairseq.tokenizer import tokenize_line
from numpy.typing import ArrayLike

_TOKENS_AT_ONCE = 2**21
_ROWS_AT_FIRST = 256  # until it is known how long they are


@dataclass(frozen=True)
class Rows:
    tokens: np.ndarray  # of all the rows, end to end
    lengths: np.ndarray  # int64

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Rows":
        """New rows, each a run of these tokens."""
        shifts = starts - (lengths.cumsum() - lengths)
        if (shifts == shifts[0]).all():
            return Rows(self.tokens[starts[0] : starts[0] + lengths.sum()], lengths)
        return Rows(self.tokens[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    def with_token(self, token: int | None, *, last: bool = False) -> "Rows":
        """Each row with `token` before it, or after it."""
        if token is None:
            return self
        tokens = self.tokens.astype(np.promote_types(self.tokens.dtype, np.min_scalar_type(token)), copy=False)
        return Rows(np.insert(tokens, self.lengths.cumsum() if last else self.starts, token), self.lengths + 1)


def kind(dataset: FairseqDataset) -> str:
    """The class that makes the dataset's items. A subclass that makes its own is not taken for its parent."""
    return next((cls.__name__ for cls in type(dataset).__mro__ if "__getitem__" in vars(cls)), type(dataset).__name__)


def find(dataset: FairseqDataset, wanted: str) -> FairseqDataset | None:
    """The first dataset of this kind down a chain of wrappers, or None."""
    while dataset is not None and kind(dataset) != wanted:
        dataset = getattr(dataset, "dataset", None)
    return dataset


def count_rows(targets: FairseqDataset, classes: int, times: np.ndarray | None = None, skip: int = 0) -> np.ndarray:
    """How often each index occurs in a dataset of tokens, as float64, with each row counted `times` over."""
    counts = np.zeros(classes)
    start, step = 0, _ROWS_AT_FIRST
    while start < len(targets):
        stop = min(start + step, len(targets))
        rows = read_rows(targets, start, stop, classes)
        step = max(1, min(2 * step, step * _TOKENS_AT_ONCE // max(len(rows.tokens), 1)))
        if skip:
            rows = rows.spans(rows.starts + skip, (rows.lengths - skip).clip(min=0))
        own = np.ones(1) if times is None else times[start:stop].astype(np.float64)
        if (own == own[0]).all():
            counts += own[0] * np.bincount(rows.tokens, minlength=classes)
        else:
            counts += np.bincount(rows.tokens, np.repeat(own, rows.lengths), minlength=classes)
        start = stop
    return counts


def read_rows(dataset: FairseqDataset, start: int, stop: int, classes: int) -> Rows:
    """What `dataset[start]` to `dataset[stop - 1]` hold, short of padding. Stored indices must be below `classes`."""
    match kind(dataset):
        case "MMapIndexedDataset" | "IndexedDataset" | "IndexedCachedDataset":
            return _stored(dataset, start, stop, classes)
        case "BaseWrapperDataset" | "LRUCacheDataset" | "BucketPadLengthDataset":
            return read_rows(dataset.dataset, start, stop, classes)
        case "ConcatDataset":
            return _concatenated(dataset, start, stop, classes)
        case "PrependTokenDataset" | "AppendTokenDataset" as name:
            rows = read_rows(dataset.dataset, start, stop, classes)
            return rows.with_token(dataset.token, last=name == "AppendTokenDataset")
        case "StripTokenDataset":
            return _stripped(read_rows(dataset.dataset, start, stop, classes), dataset.id_to_strip)
        case "TruncateDataset" | "RandomCropDataset" as name:
            rows = read_rows(dataset.dataset, start, stop, classes)
            lengths = rows.lengths.clip(max=dataset.truncation_length)
            # A crop moves from epoch to epoch. The middle one stands for them all.
            offsets = (rows.lengths - lengths) // 2 if name == "RandomCropDataset" else 0
            return rows.spans(rows.starts + offsets, lengths)
        case "TokenBlockDataset":
            return _blocks(dataset, start, stop, classes)
        case "MonolingualDataset":
            rows = read_rows(dataset.dataset, start, stop, len(dataset.vocab))
            if classes < len(dataset.vocab):  # --output-dictionary-size
                rows = Rows(np.where(rows.tokens < classes, rows.tokens, dataset.tgt_vocab.unk()), rows.lengths)
            return rows.with_token(dataset.tgt_vocab.bos() if dataset.add_bos_token else None)
        case "SpeechToTextDataset" | "SpeechToTextMultitaskDataset":
            return _joined([_transcript(dataset, index) for index in range(start, stop)])
        case _:
            if getattr(dataset, "supports_prefetch", False):
                dataset.prefetch(range(start, stop))
            return _joined([dataset[index] for index in range(start, stop)])


def open_stored(prefix: str, dictionary: Dictionary | None) -> FairseqDataset | None:
    """The dataset in `prefix`.idx and .bin, or in the text file `prefix`, with its numbered parts; or None."""
    try:
        return data_utils.load_indexed_dataset(prefix, dictionary, combine=True)
    except (AssertionError, KeyError, MemoryError, ValueError, struct.error) as error:
        files = prefix if Path(prefix).exists() else f"{prefix}.idx or {prefix}.bin"
        raise ValueError(f"{files} is damaged or cut short ({error}); run fairseq-preprocess again") from None


def _stored(dataset: FairseqDataset, start: int, stop: int, classes: int) -> Rows:
    if kind(dataset) == "MMapIndexedDataset":
        path, dtype, base = Path(f"{dataset._path}.bin"), np.dtype(dataset._index.dtype), 0
        offset, last = dataset._index._pointers[[start, -1]]
    else:
        path, dtype, base = Path(f"{dataset.path}.bin"), np.dtype(dataset.dtype), int(dataset.fix_lua_indexing)
        offset, last = dataset.data_offsets[[start, -2]] * dtype.itemsize
    expected, found = int(last) + int(dataset.sizes[-1]) * dtype.itemsize, path.stat().st_size
    if found != expected:
        raise ValueError(f"{path} is damaged: it has {found} bytes, not {expected}; run fairseq-preprocess again")
    lengths = dataset.sizes[start:stop].astype(np.int64)
    tokens = np.fromfile(path, dtype, count=lengths.sum(), offset=offset)
    tokens -= base
    for index in (tokens.min(initial=0), tokens.max(initial=0)):
        if not 0 <= int(index) < classes:
            raise ValueError(
                f"{path} holds the index {index}, but its dictionary has {classes} entries;"
                " it was binarised with another dictionary"
            )
    return Rows(tokens, lengths)


def _concatenated(dataset: ConcatDataset, start: int, stop: int, classes: int) -> Rows:
    pieces = []
    while start < stop:
        part, first = dataset._get_dataset_and_sample_index(start)
        count = min(min(stop, dataset.cumulative_sizes[part]) - start, dataset.real_sizes[part] - first)
        pieces.append(read_rows(dataset.datasets[part], first, first + count, classes))
        start += count
    tokens = np.concatenate([piece.tokens for piece in pieces])
    return Rows(tokens, np.concatenate([piece.lengths for piece in pieces]))


def _stripped(rows: Rows, token: int) -> Rows:
    """Each row without the copies of `token` at either end."""
    starts = rows.starts
    stops = starts + rows.lengths
    for edge, offset, step in ((stops, -1, -1), (starts, 0, 1)):
        live = np.arange(len(starts))
        while len(live := live[starts[live] < stops[live]]):
            live = live[rows.tokens[edge[live] + offset] == token]
            edge[live] += step
    return rows.spans(starts, stops - starts)


def _blocks(dataset: TokenBlockDataset, start: int, stop: int, classes: int) -> Rows:
    first, offset, last = dataset.block_to_dataset_index[start:stop].astype(np.int64).T
    begin, end = dataset.slice_indices[start:stop].astype(np.int64).T
    rows = read_rows(dataset.dataset, int(first[0]), int(last[-1]) + 1, classes)
    # `denoising` lays out its blocks before it strips `</s>`, so a block may find fewer tokens than it asks for.
    ends = rows.lengths.cumsum()[last - first[0]]
    starts = np.minimum(rows.starts[first - first[0]] + offset, ends)
    return rows.spans(starts, np.minimum(end - begin, ends - starts))


def _transcript(dataset: SpeechToTextDataset, index: int) -> list[int]:
    """The target of an utterance. Asking the dataset for the item would read its audio."""
    dictionary, cfg = dataset.tgt_dict, dataset.cfg
    tokens = [dictionary.index(piece) for piece in tokenize_line(dataset.get_tokenized_tgt_text(index))]
    if dataset.append_eos:
        tokens.append(dictionary.eos())
    if cfg.prepend_tgt_lang_tag:
        return [dataset.get_lang_tag_idx(dataset.tgt_langs[index], dictionary), *tokens]
    if cfg.prepend_bos_and_append_tgt_lang_tag:
        return [dictionary.bos(), *tokens, dataset.get_lang_tag_idx(dataset.tgt_langs[index], dictionary)]
    return tokens


def _joined(items: list[ArrayLike]) -> Rows:
    arrays = [np.asarray(item).astype(np.int64) for item in items]
    return Rows(np.concatenate(arrays), np.array([len(array) for array in arrays], dtype=np.int64))
