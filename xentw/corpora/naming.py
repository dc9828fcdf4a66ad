"""Name a task's corpora, and have each of its batches say which corpus each row is from."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data import BaseWrapperDataset, FairseqDataset, indexed_dataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.rows import find, kind
from xentw.corpora.settings import Flags, settings

Collated = dict[str, Any]  # a batch, as a dataset's collater makes it


def corpus_names(task: FairseqTask, split: str) -> list[str]:
    """The corpora that make up a split, in the order in which the task joins them. Nothing is loaded."""
    if isinstance(task, MultilingualTranslationTask):
        return list(task.lang_pairs)
    if isinstance(task, TranslationMultiSimpleEpochTask):
        folders, pairs = task.data_manager.get_data_paths_and_lang_pairs(split)
        return [f"{group}:{pair}".removeprefix("main:") for group in folders for pair in pairs.get(group, ())]
    if isinstance(task, SpeechToTextTask):
        return split.split(",")
    if isinstance(task, TranslationTask | LanguageModelingTask):
        further = (f"{split}{part}" for part in itertools.count(1))
        return [split, *itertools.takewhile(functools.partial(_exists, settings(task)), further)]
    raise ValueError(
        "--corpus-weights is for translation, the multilingual translation tasks, speech_to_text and language_modeling,"
        f" not for {type(task).__name__}"
    )


def mark_corpora(task: FairseqTask, names: Sequence[str]) -> None:
    """From now on, each of the task's batches has `corpus`: an index into `names`, or their number for none.

    It holds one for each row or, where a row may span two corpora, one for each target.
    """
    if not isinstance(vars(task).get("load_dataset"), _Loader):
        task.load_dataset = _Loader(task, names)
        task.load_dataset.mark_loaded()


class _Loader:
    """Stands in for one task's `load_dataset`, since a criterion is built before any data is loaded."""

    def __init__(self, task: FairseqTask, names: Sequence[str]) -> None:
        self.task = task
        self.load = task.load_dataset
        self.names = list(names)

    def __call__(self, *arguments: object, **options: object) -> object:
        result = self.load(*arguments, **options)
        self.mark_loaded()
        return result

    def mark_loaded(self) -> None:
        for split, dataset in self.task.datasets.items():
            if not isinstance(dataset, _Marked):
                own = corpus_names(self.task, split)
                corpora = [self.names.index(name) if name in self.names else len(self.names) for name in own]
                self.task.datasets[split] = _marker(self.task)(dataset, corpora)


class _Marked(BaseWrapperDataset):
    """`corpora` holds the index to report for each part of the dataset."""

    dataset: FairseqDataset

    def __init__(self, dataset: FairseqDataset, corpora: list[int]) -> None:
        super().__init__(dataset)
        self.corpora = torch.tensor(corpora)

    def __getattr__(self, name: str) -> object:  # tasks read their own datasets' attributes
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return self.dataset.num_tokens_vec(indices)


class _MarkedById(_Marked):
    """For train, train1, ..., where a row's id is its index in the whole."""

    def __init__(self, dataset: FairseqDataset, corpora: list[int]) -> None:
        super().__init__(dataset, corpora)
        pairs = find(dataset, "LanguagePairDataset")
        if pairs is None:
            raise ValueError(f"--corpus-weights cannot tell the corpora of a {type(dataset).__name__} apart")
        joined = find(pairs.tgt, "ConcatDataset")
        self.ends = torch.tensor([len(pairs)] if joined is None else joined.cumulative_sizes)

    def collater(self, samples: list[object], **options: object) -> Collated:
        if batch := self.dataset.collater(samples, **options):
            batch["corpus"] = self.corpora[torch.bucketize(batch["id"], self.ends, right=True)]
        return batch


class _MarkedByToken(_Marked):
    """For a language model, whose blocks are cut from train, train1, ... laid end to end."""

    def __init__(self, dataset: FairseqDataset, corpora: list[int]) -> None:
        super().__init__(dataset, corpora)
        if kind(dataset) != "MonolingualDataset" or kind(dataset.dataset) != "TokenBlockDataset":
            raise ValueError(f"--corpus-weights cannot tell the corpora of a {type(dataset).__name__} apart")
        joined, sizes = find(dataset, "ConcatDataset"), dataset.dataset.dataset.sizes
        sentences = [] if joined is None else joined.cumulative_sizes[:-1]
        self.starts = torch.tensor([int(sizes[:count].sum(dtype=np.int64)) for count in sentences], dtype=torch.int64)

    def collater(self, samples: list[object]) -> Collated:
        if batch := self.dataset.collater(samples):
            rows, width = batch["target"].shape
            first = np.zeros((rows, 1), dtype=np.int64)  # --pad-to-fixed-bsz adds rows
            first[: len(samples), 0] = self.dataset.dataset.slice_indices[batch["id"].numpy(), 0]
            positions = torch.from_numpy(first) + (torch.arange(width) - int(self.dataset.add_bos_token)).clamp(min=0)
            batch["corpus"] = self.corpora[torch.bucketize(positions, self.starts, right=True)]
        return batch


class _MarkedByKey(_Marked):
    """For a round robin, whose batch holds one batch for each language pair."""

    def __init__(self, dataset: FairseqDataset, corpora: list[int]) -> None:
        super().__init__(dataset, corpora)
        if kind(dataset) != "RoundRobinZipDatasets" or len(dataset.datasets) != len(corpora):
            raise ValueError("--corpus-weights needs a task whose batches hold its --lang-pairs and nothing else")

    def collater(self, samples: list[object]) -> Collated:
        if batch := self.dataset.collater(samples):
            pairs = batch.values() if self.dataset.eval_key is None else [batch]
            for pair, corpus in zip(pairs, self.corpora.tolist(), strict=True):
                pair["corpus"] = torch.full_like(pair["id"], corpus)
        return batch


class _MarkedByItem(_Marked):
    """For parts that each number their own rows. The collater sorts the rows, so the part travels inside the id."""

    def __init__(self, dataset: FairseqDataset, corpora: list[int]) -> None:
        super().__init__(dataset, corpora)
        if len(corpora) > 1 and len(getattr(dataset, "datasets", ())) != len(corpora):
            raise ValueError(f"--corpus-weights cannot tell the corpora of a {type(dataset).__name__} apart")

    def __getitem__(self, index: int) -> tuple[int, object]:
        item = self.dataset[index]
        if kind(self.dataset) == "SampledMultiDataset":
            part, _ = item
        elif len(self.corpora) > 1:
            part, _ = self.dataset._get_dataset_and_sample_index(index)
        else:
            part = 0
        return part, item

    def collater(self, samples: list[tuple[int, object]], **options: object) -> Collated:
        parts = len(self.corpora)
        items = [_with_part(item, part, parts) for part, item in samples]
        if batch := self.dataset.collater(items, **options):
            batch["corpus"] = self.corpora[batch["id"] % parts]
            batch["id"] = batch["id"] // parts
        return batch


def _marker(task: FairseqTask) -> type[_Marked]:
    if isinstance(task, MultilingualTranslationTask):
        return _MarkedByKey
    if isinstance(task, LanguageModelingTask):
        return _MarkedByToken
    if isinstance(task, TranslationTask):
        return _MarkedById
    return _MarkedByItem


def _with_part(item: Any, part: int, parts: int) -> object:
    if isinstance(item, tuple):  # beside its part's number, or beside other tasks' targets
        return tuple(_with_part(member, part, parts) for member in item)
    if isinstance(item, dict) and "id" in item:
        return {**item, "id": int(item["id"]) * parts + part}
    if hasattr(item, "__dataclass_fields__"):  # an utterance
        return dataclasses.replace(item, index=int(item.index) * parts + part)
    return item


def _exists(flags: Flags, split: str) -> bool:
    names = [split]
    if source := getattr(flags, "source_lang", None):
        names = [f"{split}.{source}-{flags.target_lang}.{source}", f"{split}.{flags.target_lang}-{source}.{source}"]
    folders = utils.split_paths(flags.data)
    return any(indexed_dataset.infer_dataset_impl(f"{folder}/{name}") for folder in folders for name in names)
