"""Load a task's data before training does, and leave the task and the random state as they were."""

import collections
import contextlib
import copy
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from fairseq.data import FairseqDataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.rows import open_stored
from xentw.corpora.settings import settings


def shards(task: FairseqTask, split: str) -> Iterator[FairseqDataset]:
    """The training split's dataset in each epoch, until every shard has been loaded."""
    count = len(utils.split_paths(settings(task).data))
    if isinstance(task, TranslationMultiSimpleEpochTask):
        # Its manager sets the sampling ratios from the shards that it has seen, and a virtual epoch is part of a shard.
        task = copy.copy(task)
        manager = task.data_manager = copy.copy(task.data_manager)
        manager._training_data_sizes, manager._num_shards_dict = collections.defaultdict(dict), {}
        task.args = manager.args = copy.copy(task.args)
        task.args.virtual_epoch_size = None
        count = max(manager.get_split_num_data_shards(split).values(), default=0)
        if not count:
            raise FileNotFoundError(f"{task.args.data} has no {split} data")
    for epoch in range(1, count + 1):
        yield load_apart(task, split, epoch)


def load_apart(task: FairseqTask, split: str, epoch: int = 1, **flags: object) -> FairseqDataset:
    """The dataset that a copy of the task loads, with these flags changed, and without data weights."""
    task = copy.copy(task)
    task.datasets, task.dataset_to_epoch_iter = {}, {}
    if hasattr(settings(task), "data_weights_type") and settings(task).data_weights:
        flags |= {"data_weights": None, "data_weights_type": None}
    if flags:
        task.cfg = task.args = copy.deepcopy(settings(task))
        for name, value in flags.items():
            setattr(task.cfg, name, value)
    try:
        with _random_state_kept():
            type(task).load_dataset(task, split, epoch=epoch, combine=True)  # not what `mark_corpora` put on the task
    except Exception:
        # fairseq's errors do not say which file is damaged.
        for folder in utils.split_paths(settings(task).data):
            for index in sorted(Path(folder).glob(f"{split}*.idx")):
                open_stored(str(index.with_suffix("")), None)
        raise
    return task.datasets[split]


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
