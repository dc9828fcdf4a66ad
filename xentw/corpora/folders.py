"""Count the targets in data folders, for `xentw weights`: by the files' names, or as a task loads them."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import options, tasks, utils
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from xentw.corpora.counting import count_targets, target_dictionary
from xentw.corpora.epoch import UncountableError, count_rows
from xentw.corpora.rows import open_stored
from xentw.weights.vocabulary import Vocabulary

logger = logging.getLogger("xentw")


def count_folders(data: str, split: str, language: str | None, skip: int | None, flags: Sequence[str]) -> Vocabulary:
    """`data` is one folder, or shards joined by colons. `flags` are fairseq's, for the task."""
    folders = [Path(folder) for folder in utils.split_paths(data)]
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder}: no such folder")
    is_speech = (folders[0] / f"{split.split(',')[0]}.tsv").exists()
    if (folders[0] / "label" / "dict.txt").exists():
        dictionary = _dictionary(folders[0] / "label" / "dict.txt")
        return Vocabulary.from_labels(dictionary, count_files([folders[0] / "label"], split, "", dictionary))
    if flags or is_speech:
        flags = [data, "--train-subset", split, *(["--target-lang", language] if language else []), *flags]
        return _count_task("speech_to_text" if is_speech else "translation", flags, split, skip)

    # As in training, the first shard's dictionary serves them all.
    sides = {"": "dict.txt"} if (folders[0] / "dict.txt").exists() else _target_sides(folders[0], split, language)
    dictionary, *others = (_dictionary(folders[0] / name) for name in sides.values())
    found = ", ".join(split + ending for ending in sides)
    if any(other.symbols != dictionary.symbols for other in others):
        raise ValueError(f"{folders[0]}: {found} have different dictionaries; choose one with --target-lang")
    if others:
        logger.warning("counted %s, once each and without tags; to follow training, add its --task flags", found)
    counts = np.sum([count_files(folders, split, ending, dictionary, skip or 0) for ending in sides], axis=0)
    return Vocabulary.from_dictionary(dictionary, counts.tolist())


def count_files(folders: Sequence[Path], split: str, ending: str, dictionary: Any, skip: int = 0) -> list[float]:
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


def _count_task(default_task: str, flags: list[str], split: str, skip: int | None) -> Vocabulary:
    parser = options.get_parser("xentw weights", default_task)
    options.add_dataset_args(parser, train=True)
    task = tasks.setup_task(convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, flags)).task)
    if skip is None:  # fairseq makes speech with a tag in front train with --ignore-prefix-size 1
        skip = int(getattr(getattr(task, "data_cfg", None), "prepend_tgt_lang_tag", False))
    try:
        counts = count_targets(task, split, skip)
    except UncountableError as error:
        raise ValueError(f"cannot count the targets of {type(task).__name__}: {error}") from None
    return Vocabulary.from_dictionary(target_dictionary(task), counts.tolist())


def _dictionary(path: Path) -> Any:
    try:
        return Dictionary.load(str(path))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _target_sides(folder: Path, split: str, language: str | None) -> dict[str, str]:
    """What follows the split in the name of each file of targets, and the name of its dictionary."""
    pattern = re.compile(rf"{re.escape(split)}(\.([^.]+)\.([^.]+))(\.idx)?")
    sides = {match[1]: (match[2], match[3]) for file in folder.iterdir() if (match := pattern.fullmatch(file.name))}
    targets = {
        ending: f"dict.{side}.txt"
        for ending, (pair, side) in sorted(sides.items())
        if (side == language if language else pair.endswith(f"-{side}"))
    }
    if not targets:
        found = ", ".join(split + ending for ending in sorted(sides)) or "no binarised data"
        raise ValueError(f"{folder}: expected {split} targets, found {found}; see --target-lang and --train-subset")
    return targets
