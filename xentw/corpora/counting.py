"""Count a task's training targets over all its shards, and leave the task and the random state as they were.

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

import collections
import contextlib
import copy
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from fairseq.data import Dictionary, FairseqDataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.masked_lm import MaskedLMTask
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.epoch import Limits, UncountableError, count_epoch
from xentw.corpora.rows import open_stored
from xentw.corpora.settings import Flags, settings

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
    dictionary = target_dictionary(task)
    counts = np.zeros(len(dictionary))
    with _random_state_kept():
        for dataset in _shards(task, split):
            counts += count_epoch(dataset, len(dictionary), _limits(settings(task)), skip)
    counts[dictionary.pad()] = 0
    if not counts.any():
        raise ValueError(f"the split {split} has no targets within the task's limits on length")
    return counts


def _shards(task: FairseqTask, split: str) -> Iterator[FairseqDataset]:
    folders = getattr(settings(task), "data", None)
    if not isinstance(folders, str) or not all(Path(folder).is_dir() for folder in utils.split_paths(folders)[:1]):
        raise UncountableError(f"its data, {folders}, is not a folder on this machine")
    task = copy.copy(task)
    shards = len(utils.split_paths(folders))
    # xentw's own tasks only add weights to their parent's data, and those take long to read.
    loader: type[FairseqTask] = next(cls for cls in type(task).__mro__ if not cls.__module__.startswith("xentw."))
    if isinstance(task, TranslationMultiSimpleEpochTask):
        # Its manager sets the sampling ratios from the shards that it has seen, and a virtual epoch is part of a shard.
        manager = task.data_manager = copy.copy(task.data_manager)
        manager._training_data_sizes, manager._num_shards_dict = collections.defaultdict(dict), {}
        task.args = manager.args = copy.copy(task.args)
        task.args.virtual_epoch_size = None
        if not (pairs := manager.get_split_num_data_shards(split)):
            raise UncountableError(f"{folders} has no {split} data")
        shards = max(pairs.values())
    for epoch in range(1, shards + 1):
        task.datasets, task.dataset_to_epoch_iter = {}, {}
        try:
            loader.load_dataset(task, split, epoch=epoch, combine=True)
        except FileNotFoundError as error:
            if epoch > 1:
                raise
            raise UncountableError(str(error)) from None
        except Exception:
            # fairseq's errors do not say which file is damaged.
            for folder in utils.split_paths(folders):
                for index in sorted(Path(folder).glob(f"{split}*.idx")):
                    open_stored(str(index.with_suffix("")), None)
            raise
        yield task.datasets[split]


def _limits(flags: Flags) -> Limits:
    """Not --max-tokens, though it drops longer rows too: a resume with another batch size must keep its weights."""
    source = getattr(flags, "max_source_positions", None)
    target = getattr(flags, "max_target_positions", None) or getattr(flags, "tokens_per_sample", None)
    return Limits(source=source or math.inf, target=target or math.inf)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
