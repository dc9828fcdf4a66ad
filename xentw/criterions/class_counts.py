"""Choose the counts that schemes, the unigram prior and the bands use, and keep them in the run's checkpoints."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from fairseq.tasks import FairseqTask
from omegaconf import open_dict

from xentw.corpora.counting import UncountableError, count_labels, count_targets, target_dictionary
from xentw.corpora.settings import Flags, run_config, train_subset
from xentw.weights import Vocabulary

CLASS_COUNTS = ("data", "dictionary")
_STATE_KEY = "xentw_counts"  # in the run's config: the name of its counts in the task's state


@dataclass(frozen=True)
class Classes:
    vocabulary: Vocabulary
    origin: str = ""  # of the counts, for the log


@dataclass(frozen=True)
class _Counts:
    values: list[float]
    origin: str


def token_classes(cfg: Flags, task: FairseqTask, counted: bool) -> Classes:
    """The target dictionary's classes, with counts if they are to be `counted`. `cfg` is the criterion's config."""
    dictionary = target_dictionary(task)
    if not counted:
        return Classes(Vocabulary.from_dictionary(dictionary, [0] * len(dictionary)))
    if cfg.class_counts != "dictionary":
        skip = getattr(cfg, "ignore_prefix_size", 0)
        try:
            counts = _counted_once(cfg, task, lambda split: count_targets(task, split, skip).tolist())
            return Classes(Vocabulary.from_dictionary(dictionary, counts.values), counts.origin)
        except UncountableError as error:
            raise ValueError(
                f"cannot count the training targets of {type(task).__name__}: {error}. If the target dictionary was"
                " made from those targets alone, pass --class-counts dictionary to use its counts. Those of a joined"
                " or SentencePiece dictionary are wrong, so with one of those give the weights in a file"
            ) from None
    return Classes(Vocabulary.from_dictionary(dictionary), "the dictionary's counts")


def label_classes(cfg: Flags, task: FairseqTask, counted: bool) -> Classes:
    """The same for a classifier. Labels are always counted in the data: their dictionary is often written by hand.

    They are counted for a file too, if the data is there, so that a vector or counts in it can be recognised.
    """
    if not hasattr(task, "label_dictionary"):
        raise ValueError(f"class weights need label names, which {type(task).__name__} does not have")
    dictionary, classes = task.label_dictionary, task.cfg.num_classes
    try:
        counts = _counted_once(cfg, task, lambda split: count_labels(Path(task.cfg.data), split, dictionary))
    except FileNotFoundError:
        if counted:
            raise
        counts = _Counts([0.0] * len(dictionary), "")
    return Classes(Vocabulary.from_labels(dictionary, counts.values, classes), counts.origin)


def _counted_once(cfg: Flags, task: FairseqTask, count: Callable[[str], Sequence[float]]) -> _Counts:
    """Keep the counts, so that `fairseq-validate` has training's weights whatever data it is given.

    fairseq saves a task's state, and restores it before it builds a criterion from a checkpoint. It also merges in the
    state of any other model that is loaded with this task, so the run's config says which entry is its own.
    """
    root, split = run_config(cfg), train_subset(cfg, task)
    if root is not None and _STATE_KEY in root and root[_STATE_KEY] in task.state.state_dict:
        return _Counts(task.state.state_dict[root[_STATE_KEY]].tolist(), "the counts in the checkpoint")
    counts = np.array(count(split), dtype=np.float64)
    if root is not None:
        name = f"{_STATE_KEY}_{hashlib.sha256(counts.tobytes()).hexdigest()[:16]}"
        task.state.merge_state_dict({name: torch.from_numpy(counts)})
        with open_dict(root):
            root[_STATE_KEY] = name
    return _Counts(counts.tolist(), f"the targets counted in {split}")
