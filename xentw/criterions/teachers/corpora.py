"""The corpora behind a split: each shard and direction of parallel text, or each speech manifest, once."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from fairseq import utils
from fairseq.data import FairseqDataset, LanguagePairDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset, SpeechToTextDatasetCreator
from fairseq.tasks import FairseqTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from numpy.typing import NDArray

from xentw.corpora.settings import settings
from xentw.corpora.shards import load_apart
from xentw.criterions.teachers.inputs import option
from xentw.criterions.teachers.teacher import Limit

TRANSLATION_TASKS = (TranslationTask, TranslationMultiSimpleEpochTask)
SAVED_TASKS = (*TRANSLATION_TASKS, SpeechToTextTask)

_ENDINGS = ("", ".idx", ".bin")
_BLOCK_BYTES = 2**22


@dataclass(frozen=True, kw_only=True)
class Corpus:
    name: str  # for messages
    load: Callable[[], FairseqDataset]  # with the task's tags, but not upsampled, augmented or padded to buckets
    digests: Callable[[], list[str]]  # of its files


def corpora_of(task: FairseqTask, split: str) -> list[Corpus]:
    """Every corpus that some epoch of `split` reads. `task` is one of `SAVED_TASKS`, and is left as it is."""
    if isinstance(task, SpeechToTextTask):
        return [_manifest(task, name) for name in split.split(",")]
    if isinstance(task, TranslationMultiSimpleEpochTask):
        return _multilingual(task, split)
    options = settings(task)
    folders = utils.split_paths(options.data)
    if split != option(options, "train_subset"):
        folders = folders[:1]
    corpora = []
    for folder in folders:
        load = partial(load_apart, task, split, data=folder, upsample_primary=1, num_batch_buckets=0)
        corpora.append(_parallel(Path(folder), split, options.source_lang, options.target_lang, load))
    return corpora


def lengths_of(dataset: FairseqDataset) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The lengths of a corpus's sources and targets, as fairseq compares them with its limits."""
    if isinstance(dataset, SpeechToTextDataset):
        return np.array(dataset.n_frames), np.array(dataset.tgt_lens)
    if not isinstance(dataset, LanguagePairDataset):  # It swaps `</s>` for a language tag.
        return lengths_of(dataset.dataset)
    if dataset.tgt is None:
        raise ValueError("the data has sources without targets")
    return dataset.src_sizes.astype(np.int64), dataset.tgt_sizes.astype(np.int64)


def within(limit: Limit | None, dataset: FairseqDataset) -> NDArray[np.bool_]:
    """Which of a corpus's sentences a run with that limit on length keeps."""
    sources, targets = lengths_of(dataset)
    longest_source, longest_target = np.broadcast_to(np.inf if limit is None else limit, 2)
    return (sources <= longest_source) & (targets <= longest_target)


def truncation_of(task: FairseqTask) -> int | None:
    """The length to which `--truncate-source` cuts the task's sources, if it does."""
    options = settings(task)
    return options.max_source_positions if option(options, "truncate_source") else None


def files_digest(files: Iterable[Path], start: str = "") -> str:
    """The SHA-256 of the text `start` and of those `files` that exist, end to end."""
    digest = hashlib.sha256(start.encode())
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def _parallel(folder: Path, split: str, source: str, target: str, load: Callable[[], FairseqDataset]) -> Corpus:
    def files(prefix: str, *languages: str) -> list[Path]:
        return [folder / f"{prefix}.{language}{ending}" for language in languages for ending in _ENDINGS]

    def digests() -> list[str]:
        """One for SPLIT, one for SPLIT1, and so on. fairseq reads a pair's files for the other direction too."""
        found = []
        for number in itertools.count():
            prefixes = [f"{split}{number or ''}.{pair}" for pair in (f"{source}-{target}", f"{target}-{source}")]
            prefixes = [prefix for prefix in prefixes if any(map(Path.is_file, files(prefix, source)))]
            if not prefixes:
                break
            found.append(files_digest(files(prefixes[0], source, target), f"{source}-{target}"))
        return found

    return Corpus(name=f"{folder / split} ({source} to {target})", load=load, digests=digests)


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
            folder = Path(part["data_path"])
            load = partial(manager.load_a_dataset, combine=True, **part)
            corpora[part["key"], folder] = _parallel(folder, split, part["src"], part["tgt"], load)
    return list(corpora.values())


def _manifest(task: SpeechToTextTask, split: str) -> Corpus:
    subwords = task.build_bpe(task.args)
    transforms = task.data_cfg.config.get("dataset_transforms", {})
    if getattr(subwords, "enable_sampling", False) or any("concataugment" in names for names in transforms.values()):
        raise ValueError(f"{task.args.config_yaml} samples or joins targets anew in each epoch: use a live teacher")
    dataset = SpeechToTextDatasetCreator.from_tsv(
        root=task.args.data,
        cfg=task.data_cfg,
        splits=split,
        tgt_dict=task.target_dictionary,
        pre_tokenizer=task.build_tokenizer(task.args),
        bpe_tokenizer=subwords,
        is_train_split=False,  # so without SpecAugment
        epoch=1,
        seed=task.args.seed,
        speaker_to_id=task.speaker_to_id,
    )
    file = Path(task.args.data, f"{split}.tsv")
    return Corpus(name=str(file), load=lambda: dataset, digests=lambda: [files_digest([file])])
