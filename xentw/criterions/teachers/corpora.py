"""The parallel corpora behind a split of a translation task: each shard and direction once, as it is stored."""

import copy
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fairseq import utils
from fairseq.data import FairseqDataset, LanguagePairDataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.settings import settings
from xentw.criterions.teachers.inputs import option

TRANSLATION_TASKS = (TranslationTask, TranslationMultiSimpleEpochTask)

_ENDINGS = ("", ".idx", ".bin")
_BLOCK_BYTES = 2**22


@dataclass(frozen=True, kw_only=True)
class Corpus:
    folder: Path
    split: str
    source: str  # the language
    target: str
    load: Callable[[], FairseqDataset]  # with the task's tags, but neither upsampled nor padded to buckets

    def digests(self) -> dict[str, str]:
        """A digest of the files of SPLIT, of SPLIT1, and so on, each under a name for messages."""
        digests = {}
        for number in itertools.count():
            prefix = self._prefix(f"{self.split}{number or ''}")
            if prefix is None:
                break
            digests[f"{self.folder / prefix} ({self.source} to {self.target})"] = self._digest(prefix)
        return digests

    def _prefix(self, name: str) -> str | None:
        """fairseq reads a pair's files for the other direction too, and text as well as binarised data."""
        for prefix in (f"{name}.{self.source}-{self.target}", f"{name}.{self.target}-{self.source}"):
            if any((self.folder / f"{prefix}.{self.source}{ending}").is_file() for ending in _ENDINGS):
                return prefix
        return None

    def _digest(self, prefix: str) -> str:
        digest = hashlib.sha256(f"{self.source}-{self.target}".encode())
        for language in (self.source, self.target):
            for ending in _ENDINGS:
                file = self.folder / f"{prefix}.{language}{ending}"
                if file.is_file():
                    with file.open("rb") as stream:
                        while block := stream.read(_BLOCK_BYTES):
                            digest.update(block)
        return digest.hexdigest()


def corpora_of(task: FairseqTask, split: str) -> list[Corpus]:
    """Every corpus that some epoch of `split` reads. `task` is one of `TRANSLATION_TASKS`, and is left as it is."""
    if isinstance(task, TranslationMultiSimpleEpochTask):
        return _multilingual(task, split)
    options = settings(task)
    folders = utils.split_paths(options.data)
    if split != option(options, "train_subset"):
        folders = folders[:1]
    return [
        Corpus(
            folder=Path(folder),
            split=split,
            source=options.source_lang,
            target=options.target_lang,
            load=partial(_load_bilingual, task, split, folder),
        )
        for folder in folders
    ]


def pairs_of(dataset: FairseqDataset) -> LanguagePairDataset:
    """The dataset that knows the lengths, from under the one that swaps `</s>` for a language tag."""
    return dataset if isinstance(dataset, LanguagePairDataset) else pairs_of(dataset.dataset)


def truncation_of(task: FairseqTask) -> int | None:
    """The length to which `--truncate-source` cuts the task's sources, if it does."""
    options = settings(task)
    return options.max_source_positions if option(options, "truncate_source") else None


def _load_bilingual(task: TranslationTask, split: str, folder: str) -> FairseqDataset:
    options = copy.deepcopy(settings(task))
    options.data = folder
    options.upsample_primary = 1
    options.num_batch_buckets = 0
    task = copy.copy(task)
    task.cfg = task.args = options
    task.datasets = {}
    # xentw's own tasks only add weights to their parent's data, and those take long to read.
    loader: type[TranslationTask] = next(cls for cls in type(task).__mro__ if not cls.__module__.startswith("xentw."))
    loader.load_dataset(task, split, epoch=1, combine=True)
    return task.datasets[split]


def _multilingual(task: TranslationMultiSimpleEpochTask, split: str) -> list[Corpus]:
    manager = copy.copy(task.data_manager)
    manager.args = copy.copy(manager.args)
    manager.args.upsample_primary = 1
    shards = manager.get_split_num_data_shards(split)
    _, pairs_by_category = manager.get_data_paths_and_lang_pairs(split)
    for pair in pairs_by_category["main"]:
        if f"main:{pair}" not in shards:
            raise FileNotFoundError(f"{manager.args.data} has no {split} data for {pair}: see --lang-pairs")

    epochs = max(shards.values()) if split == option(manager.args, "train_subset") else 1
    corpora = {}
    for epoch in range(1, epochs + 1):
        for part in manager.get_split_data_param_list(split, epoch):
            corpora[part["key"], part["data_path"]] = Corpus(
                folder=Path(part["data_path"]),
                split=split,
                source=part["src"],
                target=part["tgt"],
                load=partial(manager.load_a_dataset, combine=True, **part),
            )
    return list(corpora.values())
