"""Count the targets in one epoch of a loaded dataset."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from fairseq.data import FairseqDataset, RoundRobinZipDatasets

from xentw.corpora.rows import kind, read_rows

logger = logging.getLogger("xentw")

_TOKENS_AT_ONCE = 2**21
_ROWS_AT_FIRST = 256  # until it is known how long they are


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The longest source and the longest target that training keeps."""

    source: float
    target: float

    @property
    def single(self) -> float:
        """For a row that is both."""
        return min(self.source, self.target)


class UncountableError(Exception):
    """The targets cannot be known before training. The message says why."""


@dataclass(frozen=True)
class _Part:
    targets: FairseqDataset  # for `read_rows`
    times: np.ndarray  # how often an epoch holds each row
    share: float = 1.0  # a factor for them all. Where rows are drawn at random, this gives the expected count
    sizes: tuple[np.ndarray, ...] = ()  # what fairseq sorts the rows by, the last first


def count_epoch(dataset: FairseqDataset, classes: int, limits: Limits, skip: int = 0) -> np.ndarray:
    """How often each class is a target, as float64, leaving out the first `skip` targets of each row."""
    counts = np.zeros(classes)
    for part in _parts(dataset, limits):
        counts += part.share * count_rows(part.targets, classes, part.times, skip)
    return counts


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


def _parts(dataset: FairseqDataset, limits: Limits) -> Iterator[_Part]:
    match kind(dataset):
        case "BaseWrapperDataset" | "TransformEosLangPairDataset":  # the second changes only the model's input
            yield from _parts(dataset.dataset, limits)
        case "ConcatDataset":
            for part, size in zip(dataset.datasets, np.diff([0, *dataset.cumulative_sizes]), strict=True):
                yield from _drawn(part, size, limits)
        case "ResamplingDataset" if dataset.weights is None:
            yield from _drawn(dataset.dataset, dataset.actual_size, limits)
        case "SampledMultiDataset":
            ratios = dataset.sample_ratios
            for index, part in enumerate(dataset.datasets):
                size = len(part) if ratios is None else dataset.virtual_size * ratios[index] / ratios.sum()
                yield from _drawn(part, size, limits)
        case "RoundRobinZipDatasets":
            yield from _round_robin(dataset, limits)
        case "LanguagePairDataset" if not (dataset.tgt is None or dataset.append_bos or dataset.append_eos_to_target):
            fits = (dataset.src_sizes <= limits.source) & (dataset.tgt_sizes <= limits.target)
            yield _Part(dataset.tgt, fits, sizes=(dataset.tgt_sizes, dataset.src_sizes))
        case "MonolingualDataset" if dataset.targets == ["future"]:
            yield _Part(dataset, dataset.sizes <= limits.single)
        case "DenoisingDataset" if dataset.item_transform_func is None:
            yield _Part(dataset.dataset, dataset.sizes <= limits.single)
        case "NestedDictionaryDataset" if masked := find(dataset.defn.get("target"), "MaskTokensDataset"):
            yield _Part(masked.dataset, masked.sizes <= limits.single, share=masked.mask_prob)
        case "SpeechToTextDataset" | "SpeechToTextMultitaskDataset":
            if getattr(dataset.bpe_tokenizer, "enable_sampling", False):
                logger.info("%s is counted without SentencePiece's sampling, so that ranks agree", dataset.split)
                dataset.bpe_tokenizer.enable_sampling = False
                dataset.tgt_lens = dataset.get_tgt_lens_and_check_oov()
            yield _Part(dataset, (dataset.sizes <= limits.source) & (np.array(dataset.tgt_lens) <= limits.target))
        case _:
            raise UncountableError(f"xentw does not know which targets this {type(dataset).__name__} makes")


def find(dataset: FairseqDataset, wanted: str) -> FairseqDataset | None:
    """The first dataset of this kind down a chain of wrappers, or None."""
    while dataset is not None and kind(dataset) != wanted:
        dataset = getattr(dataset, "dataset", None)
    return dataset


def _drawn(dataset: FairseqDataset, size: float, limits: Limits) -> Iterator[_Part]:
    """The parts of a dataset from which an epoch takes `size` rows."""
    for part in _parts(dataset, limits):
        yield replace(part, share=part.share * size / max(len(dataset), 1))


def _round_robin(dataset: RoundRobinZipDatasets, limits: Limits) -> Iterator[_Part]:
    """Each pair is gone through, shortest sentence first, again and again until the largest pair ends."""
    pairs = {}
    for key, pair in dataset.datasets.items():
        match list(_parts(pair, limits)):
            case [part] if part.sizes:
                pairs[key] = part
            case _:
                raise UncountableError("its round robin is not over plain language pairs")
    total = int(pairs[dataset.longest_dataset_key].times.sum())
    for part in pairs.values():
        rounds, rest = divmod(total, max(int(part.times.sum()), 1))
        times = part.times * rounds
        if rest:
            order = np.lexsort(part.sizes)
            times[order[part.times[order]][:rest]] += 1
        yield replace(part, times=times)
