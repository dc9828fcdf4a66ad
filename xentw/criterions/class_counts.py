"""Choose the counts that schemes, the unigram prior and the bands use, and keep them in the run's checkpoints."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, open_dict

from xentw.corpora.counting import count_targets, settings, target_dictionary
from xentw.corpora.epoch import UncountableError
from xentw.corpora.folders import count_files
from xentw.weights import Vocabulary

logger = logging.getLogger("xentw")

CLASS_COUNTS = ("data", "dictionary")
_STATE_KEY = "xentw_counts"  # in the run's config: the name of its counts in the task's state


def token_vocabulary(cfg: Any, task: Any, counted: bool) -> tuple[Vocabulary, str]:
    """The target dictionary's classes, with counts if they are to be `counted`, and where those are from."""
    dictionary = target_dictionary(task)
    if not counted:
        return Vocabulary.from_dictionary(dictionary, [0] * len(dictionary)), ""
    if _predates_counting(cfg):
        logger.warning("this config is from before --class-counts, so it uses the dictionary's counts, as it did then")
    elif cfg.class_counts == "data":
        skip = getattr(cfg, "ignore_prefix_size", 0)
        try:
            counts, origin = _kept(cfg, task, lambda split: count_targets(task, split, skip))
            return Vocabulary.from_dictionary(dictionary, counts), origin
        except UncountableError as error:
            logger.warning(
                "cannot count the training targets of %s: %s. Using the dictionary's counts, which are wrong for a"
                " joined or SentencePiece dictionary; --class-counts dictionary accepts that",
                *(type(task).__name__, error),
            )
    return Vocabulary.from_dictionary(dictionary), "the dictionary's counts"


def label_vocabulary(cfg: Any, task: Any, counted: bool) -> tuple[Vocabulary, str]:
    """The same for a classifier. Labels are always counted in the data: their dictionary is often written by hand."""
    if not hasattr(task, "label_dictionary"):
        raise ValueError(f"class weights need label names, which {type(task).__name__} does not have")
    dictionary, folder = task.label_dictionary, Path(task.cfg.data) / "label"
    counts, origin = [0.0] * len(dictionary), ""
    if counted:
        try:
            counts, origin = _kept(cfg, task, lambda split: count_files([folder], split, "", dictionary))
        except FileNotFoundError as error:
            if not _predates_counting(cfg):
                raise
            logger.warning("%s. Using the label dictionary's counts, so `loss` may differ from training's", error)
            counts = dictionary.count[: dictionary.nspecial + task.cfg.num_classes]
            origin = "the label dictionary's counts"
    return Vocabulary.from_labels(dictionary, counts, task.cfg.num_classes), origin


def run_config(cfg: Any) -> Any:
    """The whole config, which checkpoints save, from the criterion's part. None for a config built by hand."""
    root = cfg._get_parent() if isinstance(cfg, DictConfig) else None
    return root if isinstance(root, DictConfig) and "criterion" in root and "dataset" in root else None


def train_subset(cfg: Any, task: Any) -> str:
    root = run_config(cfg)
    names = (getattr(owner, "train_subset", None) for owner in (cfg, root and root.dataset, settings(task)))
    return next((name for name in names if name and not name.startswith("${")), "train")


def _predates_counting(cfg: Any) -> bool:
    """Training fills in every key before it builds a criterion, so only an old checkpoint's config lacks this one."""
    root = run_config(cfg)
    return root is not None and isinstance(root.criterion, DictConfig) and "class_counts" not in root.criterion


def _kept(cfg: Any, task: Any, count: Callable[[str], Any]) -> tuple[list[float], str]:
    """Count once, so that `fairseq-validate` has training's weights whatever data it is given.

    fairseq saves a task's state, and restores it before it builds a criterion from a checkpoint. It also merges in the
    state of any other model that is loaded with this task, so the run's config says which entry is its own.
    """
    root, split = run_config(cfg), train_subset(cfg, task)
    if root is not None and _STATE_KEY in root and root[_STATE_KEY] in task.state.state_dict:
        return task.state.state_dict[root[_STATE_KEY]].tolist(), "the counts in the checkpoint"
    counts = np.asarray(count(split))
    if root is not None:
        name = f"{_STATE_KEY}_{hashlib.sha256(counts.tobytes()).hexdigest()[:16]}"
        task.state.merge_state_dict({name: torch.from_numpy(counts)})
        with open_dict(root):
            root[_STATE_KEY] = name
    return counts.tolist(), f"the targets counted in {split}"
