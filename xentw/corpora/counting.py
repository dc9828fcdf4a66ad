"""Count a task's training targets over all its shards.

Targets count as the batches will hold them: with `</s>`, `<unk>` and tags, and after upsampling. By task:

- `translation` and its subclasses: mBART's tag and `--prepend-bos` count.
- `translation_multi_simple_epoch`: the tag counts where it is a target. Sampled pairs get their expected counts, over
  as many epochs as there are shards.
- `multilingual_translation`: small pairs are repeated until the largest ends.
- `speech_to_text`: the manifests' text is tokenised, without sampling or augmentation, and no audio is read.
- `language_modeling` and `denoising`: blocks, with the `<s>` and `</s>` that the task adds. Of a random crop, the
  middle of the sentence counts.
- `masked_lm`: every token counts `--mask-prob` times.

Sentences over the task's limits on length do not count. Corpus weights and data weights do not change the counts.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from fairseq import utils
from fairseq.data import Dictionary, FairseqDataset, RoundRobinZipDatasets
from fairseq.tasks import FairseqTask
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.masked_lm import MaskedLMTask
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.rows import count_rows, find, kind, open_stored
from xentw.corpora.settings import settings
from xentw.corpora.shards import shards

logger = logging.getLogger("xentw")

# With their subclasses. Loading any other task's data early might change it.
_COUNTABLE = (
    DenoisingTask,
    LanguageModelingTask,
    MaskedLMTask,
    MultilingualTranslationTask,
    SpeechToTextTask,
    TranslationMultiSimpleEpochTask,
    TranslationTask,
)


class UncountableError(Exception):
    """The targets cannot be known before training. The message says why."""


@dataclass(frozen=True, kw_only=True)
class _Limits:
    """The longest source and the longest target that training keeps."""

    source: float
    target: float

    @property
    def single(self) -> float:
        """For a row that is both."""
        return min(self.source, self.target)


@dataclass(frozen=True)
class _Part:
    targets: FairseqDataset  # for `read_rows`
    times: np.ndarray  # how often an epoch holds each row
    share: float = 1.0  # a factor for them all. Where rows are drawn at random, this gives the expected count
    sizes: tuple[np.ndarray, ...] = ()  # what fairseq sorts the rows by, the last first


def target_dictionary(task: FairseqTask) -> Dictionary:
    """`multilingual_translation` names its first language's dictionary as the targets', even if that is a source."""
    if not isinstance(task, MultilingualTranslationTask):
        return task.target_dictionary
    target_languages = (pair.rpartition("-")[-1] for pair in task.lang_pairs)
    first, *others = (task.dicts[language] for language in target_languages)
    if any(other.symbols != first.symbols for other in others):
        raise ValueError(
            "class weights, priors and frequency bands need one target dictionary, but the target languages have"
            " several. Preprocess every language with one joined dictionary."
        )
    return task.target_dictionary if task.target_dictionary.symbols == first.symbols else first


def count_targets(task: FairseqTask, split: str, skip: int = 0) -> np.ndarray:
    """How often each class is a target in one pass over the shards, as float64, after the first `skip` of each row."""
    if not isinstance(task, _COUNTABLE):
        raise UncountableError("xentw does not know where this task keeps its targets")
    flags, dictionary = settings(task), target_dictionary(task)
    if not isinstance(flags.data, str) or not Path(utils.split_paths(flags.data)[0]).is_dir():
        raise UncountableError(f"its data, {flags.data}, is not a folder on this machine")
    # Not --max-tokens, though it drops longer rows too: a resume with another batch size must keep its weights.
    source = getattr(flags, "max_source_positions", None)
    target = getattr(flags, "max_target_positions", None) or getattr(flags, "tokens_per_sample", None)
    limits = _Limits(source=source or math.inf, target=target or math.inf)

    counts = np.zeros(len(dictionary))
    for dataset in shards(task, split):
        parts = _parts(dataset, limits)
        counts += sum(part.share * count_rows(part.targets, len(dictionary), part.times, skip) for part in parts)
    counts[dictionary.pad()] = 0
    if not counts.any():
        raise ValueError(f"the split {split} has no targets within the task's limits on length")
    return counts


def count_labels(folder: Path, split: str, dictionary: Dictionary) -> list[float]:
    """How often each index of a classifier's label dictionary occurs in SPLIT, SPLIT1, ... of its data folder."""
    labels = open_stored(str(folder / "label" / split), dictionary)
    if labels is None:
        raise FileNotFoundError(f"{folder}/label/{split}.bin: no such file, so the training labels cannot be counted")
    return count_rows(labels, len(dictionary)).tolist()


def _parts(dataset: FairseqDataset, limits: _Limits) -> Iterator[_Part]:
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


def _drawn(dataset: FairseqDataset, size: float, limits: _Limits) -> Iterator[_Part]:
    """The parts of a dataset from which an epoch takes `size` rows."""
    for part in _parts(dataset, limits):
        yield replace(part, share=part.share * size / max(len(dataset), 1))


def _round_robin(dataset: RoundRobinZipDatasets, limits: _Limits) -> Iterator[_Part]:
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
