"""Count the targets in data folders, for `xentw weights`: by the files' names, or as a task loads them."""

import itertools
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from fairseq import options, tasks, utils
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from xentw.corpora.counting import count_targets, target_dictionary
from xentw.corpora.epoch import UncountableError, count_rows
from xentw.corpora.rows import open_stored
from xentw.weights.vocabulary import Vocabulary


def count_folders(data: str, split: str, language: str | None, skip: int | None, flags: Sequence[str]) -> Vocabulary:
    """The classes of the targets, with their counts.

    Args:
        data: one folder, or shards joined by colons.
        split: the split to count, or speech manifests joined by commas.
        language: the language to count. None stands for the second of each pair in the files' names.
        skip: how many targets to leave out at the start of each sentence. None stands for training's default.
        flags: fairseq's, for the task. Without any, each sentence counts once, and binarised data gets no tags.
    """
    folders = [Path(folder) for folder in utils.split_paths(data)]
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder}: no such folder")
    first = folders[0]  # As in training, the first shard's dictionary serves them all.
    if (first / "label" / "dict.txt").exists():
        if language is not None or skip:
            raise ValueError(f"{first} holds labels, so drop --target-lang and --ignore-prefix-size")
        return _count_labels(first, split, flags)

    is_speech = (first / f"{split.split(',')[0]}.tsv").exists()
    if flags or is_speech:
        arguments = [data, "--train-subset", split, *flags]
        if language is not None:
            arguments += ["--target-lang", language]
        return _count_task(_parse("speech_to_text" if is_speech else "translation", arguments), split, skip)

    if not (first / "dict.txt").exists():
        sides = _target_sides(first, split, language)
    elif language is None:
        sides = {"": "dict.txt"}
    else:
        raise ValueError(f"{first} holds text in one language, so drop --target-lang")
    dictionary, *others = (_dictionary(first / name) for name in sides.values())
    if any(other.symbols != dictionary.symbols for other in others):
        found = ", ".join(split + ending for ending in sides)
        raise ValueError(f"{first}: {found} have different dictionaries; choose one with --target-lang")
    counts = np.sum([count_files(folders, split, ending, dictionary, skip or 0) for ending in sides], axis=0)
    return Vocabulary.from_dictionary(dictionary, counts.tolist())


def count_files(folders: Sequence[Path], split: str, ending: str, dictionary: Dictionary, skip: int = 0) -> list[float]:
    """How often each index occurs in SPLIT, SPLIT1, SPLIT2, ... of each folder, whose names go on with `ending`."""
    counts = np.zeros(len(dictionary))
    for folder in folders:
        for part in itertools.count():
            prefix = folder / f"{split}{part or ''}{ending}"
            dataset = open_stored(str(prefix), dictionary)
            if dataset is None and part == 0:
                raise FileNotFoundError(f"{prefix}.bin: no such file, so the training targets cannot be counted")
            if dataset is None:
                break
            counts += count_rows(dataset, len(dictionary), skip=skip)
    return counts.tolist()


def _parse(default_task: str, arguments: list[str]) -> Namespace:
    parser = options.get_parser("xentw weights", default_task)
    options.add_dataset_args(parser, train=True)
    return options.parse_args_and_arch(parser, arguments)


def _count_labels(folder: Path, split: str, flags: Sequence[str]) -> Vocabulary:
    classes = None
    if flags:
        given = getattr(_parse("sentence_prediction", [str(folder), *flags]), "num_classes", 0)
        classes = given if given > 0 else None
    dictionary = _dictionary(folder / "label" / "dict.txt")
    return Vocabulary.from_labels(dictionary, count_files([folder / "label"], split, "", dictionary), classes)


def _count_task(flags: Namespace, split: str, skip: int | None) -> Vocabulary:
    task = tasks.setup_task(convert_namespace_to_omegaconf(flags).task)
    if skip is None:  # fairseq makes speech with a tag in front train with --ignore-prefix-size 1
        skip = int(getattr(getattr(task, "data_cfg", None), "prepend_tgt_lang_tag", False))
    try:
        counts = count_targets(task, split, skip)
    except UncountableError as error:
        raise ValueError(f"cannot count the targets of {type(task).__name__}: {error}") from None
    return Vocabulary.from_dictionary(target_dictionary(task), counts.tolist())


def _dictionary(path: Path) -> Dictionary:
    try:
        return Dictionary.load(str(path))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _target_sides(folder: Path, split: str, language: str | None) -> dict[str, str]:
    """What follows the split in the name of each file of targets, and the name of its dictionary."""
    pattern = re.compile(rf"{re.escape(split)}(?P<ending>\.(?P<pair>[^.]+)\.(?P<side>[^.]+))(\.idx)?")
    matches = filter(None, (pattern.fullmatch(file.name) for file in sorted(folder.iterdir())))
    sides = {match["ending"]: match for match in matches}
    targets = {}
    for ending, match in sides.items():
        is_target = match["side"] == language if language else match["pair"].endswith(f"-{match['side']}")
        if is_target:
            targets[ending] = f"dict.{match['side']}.txt"
    if not targets:
        found = ", ".join(split + ending for ending in sorted(sides)) or "no binarised data"
        raise ValueError(f"{folder}: expected {split} targets, found {found}; see --target-lang and --train-subset")
    return targets
