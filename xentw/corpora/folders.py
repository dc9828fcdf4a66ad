"""Count the targets in data folders, for `xentw weights`, with the task that the flags or the files' names say."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from fairseq import options, tasks, utils
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from xentw.corpora.counting import UncountableError, count_labels, count_targets, target_dictionary
from xentw.weights.vocabulary import Vocabulary

_NO_LIMIT = str(2**31 - 1)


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
        dictionary = Dictionary.load(str(first / "label" / "dict.txt"))
        classes = getattr(_parse("sentence_prediction", [data, *flags]), "num_classes", 0) if flags else 0
        return Vocabulary.from_labels(dictionary, count_labels(first, split, dictionary), max(classes, 0) or None)

    is_speech = (first / f"{split.split(',')[0]}.tsv").exists()
    if flags or is_speech:
        runs = [[*flags, "--target-lang", language] if language else list(flags)]
    elif (first / "dict.txt").exists():
        if language is not None:
            raise ValueError(f"{first} holds text in one language, so drop --target-lang")
        by_sentence = ["--sample-break-mode", "eos", "--tokens-per-sample", _NO_LIMIT]
        runs = [["--task", "language_modeling", *(by_sentence if skip else [])]]
    else:
        runs = _flags_of_each_pair(first, split, language)

    task = "speech_to_text" if is_speech else "translation"
    counted = [_count(_parse(task, [data, "--train-subset", split, *run]), split, skip) for run in runs]
    dictionary, _ = counted[0]
    if any(other.symbols != dictionary.symbols for other, _ in counted):
        raise ValueError(f"{first}: the target languages have different dictionaries; choose one with --target-lang")
    return Vocabulary.from_dictionary(dictionary, np.sum([counts for _, counts in counted], axis=0).tolist())


def _parse(default_task: str, arguments: list[str]) -> Namespace:
    parser = options.get_parser("xentw weights", default_task)
    options.add_dataset_args(parser, train=True)
    return options.parse_args_and_arch(parser, arguments)


def _count(flags: Namespace, split: str, skip: int | None) -> tuple[Dictionary, np.ndarray]:
    try:
        task = tasks.setup_task(convert_namespace_to_omegaconf(flags).task)
    except RuntimeError as error:  # for a faulty dictionary
        raise ValueError(f"{flags.data}: {error}") from None
    if skip is None:  # fairseq makes speech with a tag in front train with --ignore-prefix-size 1
        skip = int(getattr(getattr(task, "data_cfg", None), "prepend_tgt_lang_tag", False))
    try:
        return target_dictionary(task), count_targets(task, split, skip)
    except UncountableError as error:
        raise ValueError(f"cannot count the targets of {type(task).__name__}: {error}") from None


def _flags_of_each_pair(folder: Path, split: str, language: str | None) -> list[list[str]]:
    """The flags with which `translation` loads every sentence of each pair whose targets are to be counted."""
    pattern = re.compile(rf"(?P<name>{re.escape(split)}\.(?P<pair>[^.]+)\.(?P<side>[^.]+))(?P<index>\.idx)?")
    matches = filter(None, (pattern.fullmatch(file.name) for file in sorted(folder.iterdir())))
    sides = {match["name"]: match for match in matches}
    runs = []
    for match in sides.values():
        pair, side = match["pair"], match["side"]
        is_second = pair.endswith(f"-{side}")
        if side == language or (language is None and is_second):
            source = pair.removesuffix(f"-{side}") if is_second else pair.removeprefix(f"{side}-")
            limits = ["--max-source-positions", _NO_LIMIT, "--max-target-positions", _NO_LIMIT]
            storage = [] if match["index"] else ["--dataset-impl", "raw"]
            runs.append(["-s", source, "-t", side, "--upsample-primary", "1", *limits, *storage])
    if not runs:
        found = ", ".join(sides) or "no binarised data"
        raise ValueError(f"{folder}: expected {split} targets, found {found}; see --target-lang and --train-subset")
    return runs
