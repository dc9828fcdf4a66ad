"""The task `translation_w`: translation with a weight for each sentence or token."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Optional

import numpy as np
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import BucketPadLengthDataset, ConcatDataset, Dictionary
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import open_dict

from xentw.corpora.rows import open_stored
from xentw.corpora.settings import Flags, run_config
from xentw.tasks.weighted_dataset import WeightedPairDataset
from xentw.weights.data_file import KINDS, read_data_weights
from xentw.weights.store import DataWeights

logger = logging.getLogger(__name__)


@dataclass
class WeightedTranslationConfig(TranslationConfig):
    data_weights: Optional[str] = field(  # noqa: UP045 (fairseq's parser does not know `str | None`)
        default=None,
        metadata={"help": "suffix of the weights files in the data folder: train.SUFFIX, and optionally valid.SUFFIX"},
    )
    data_weights_type: Optional[str] = field(  # noqa: UP045
        default=None,
        metadata={"help": "a line of those files holds one weight (sentence, the default), or one a target (token)"},
    )


@register_task("translation_w", dataclass=WeightedTranslationConfig)
class WeightedTranslationTask(TranslationTask):
    """fairseq's translation task, with `sample["position_weight"]` read from a file beside each split.

    Weights stay with their tokens under shuffling, length filtering, upsampling, buckets and either padding side. The
    training split needs its file in every shard, and all are checked when the first is loaded. Any other split is
    weighted if it has a file, and generation needs none.
    """

    def __init__(self, cfg: WeightedTranslationConfig, src_dict: Dictionary, tgt_dict: Dictionary) -> None:
        self.kind = cfg.data_weights_type or "sentence"
        if self.kind not in KINDS:
            raise ValueError(f"--data-weights-type must be {' or '.join(KINDS)}, got {self.kind!r}")
        super().__init__(cfg, src_dict, tgt_dict)
        self._digests_of_splits: dict[str, str] = {}
        self._has_checked_shards = False
        root = run_config(cfg)
        if cfg.data_weights and root is not None:
            with open_dict(root):
                root.task.data_weights_type = self.kind  # so that checkpoints compare what was used

    @property
    def checkpoint_facts(self) -> dict[str, str]:
        """Digests of the weights files, which ranks compare with each other, and a resume with its checkpoint."""
        if not self.cfg.data_weights:
            return {}
        return {"training data weights": self._training_digest, **self._digests_of_splits}

    def build_criterion(self, cfg: Flags, *arguments: object, **options: object) -> FairseqCriterion:
        criterion = super().build_criterion(cfg, *arguments, **options)
        if self.cfg.data_weights and not getattr(criterion, "is_xentw", False):
            raise ValueError(
                f"{type(criterion).__name__} would ignore --data-weights; use --criterion label_smoothed_xent_w"
            )
        return criterion

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **options: object) -> None:
        # Only in training, since the configs in older checkpoints all have a type.
        if split == self.cfg.train_subset and self.cfg.data_weights_type and not self.cfg.data_weights:
            raise ValueError(
                "--data-weights-type does nothing without --data-weights SUFFIX: add that, or drop the type"
            )
        super().load_dataset(split, epoch, combine, **options)
        if self.cfg.data_weights and self.datasets[split].tgt is not None:
            self._weigh(split, epoch)

    def _weigh(self, split: str, epoch: int) -> None:
        # Follow what was loaded: train, train1, ... are joined, and the first may be repeated.
        dataset = self.datasets[split]
        targets = dataset.tgt.dataset if isinstance(dataset.tgt, BucketPadLengthDataset) else dataset.tgt
        is_joined = isinstance(targets, ConcatDataset)
        parts = targets.datasets if is_joined else [targets]

        is_training = split == self.cfg.train_subset
        shards = utils.split_paths(self.cfg.data)
        if not is_training:
            shards = shards[:1]
        shard = shards[(epoch - 1) % len(shards)]
        files = list(itertools.islice(self._files(shard, split), len(parts)))
        if not is_training and not any(file.exists() for file in files):
            logger.info("the split %s is not weighted, since there is no %s", split, files[0])
            return
        weights = [self._read(file, part.sizes) for file, part in zip(files, parts, strict=True)]
        if is_training and not self._has_checked_shards:
            for other in shards:
                if other != shard:
                    self._check_shard(other)
            self._has_checked_shards = True

        logger.info("%s weights for %s: %s", self.kind, split, ", ".join(map(str, files)))
        if not is_training:  # They decide what the validation `loss` means, so a resume must notice an edit.
            self._digests_of_splits[f"weights of {split}"] = _digest(files)
        joined = ConcatDataset(weights, targets.sample_ratios) if is_joined else weights[0]
        self.datasets[split] = WeightedPairDataset(dataset, joined, per_token=self.kind == "token")

    def _read(self, file: Path, lengths: np.ndarray) -> DataWeights:
        if not file.is_file():
            raise FileNotFoundError(f"{file}: no such file, for --data-weights {self.cfg.data_weights}")
        return read_data_weights(file, self.kind, lengths)

    def _check_shard(self, folder: str) -> None:
        """Read the training weights of a later epoch now, so that a fault in them does not stop the run then."""
        split, source, target = self.cfg.train_subset, self.cfg.source_lang, self.cfg.target_lang
        for part, file in enumerate(self._files(folder, split)):
            pairs = (f"{source}-{target}", f"{target}-{source}")
            stored = (open_stored(f"{folder}/{split}{part or ''}.{pair}.{target}", self.tgt_dict) for pair in pairs)
            targets = next((dataset for dataset in stored if dataset is not None), None)
            if targets is None and part == 0:
                raise FileNotFoundError(f"{folder}: this shard has no {split} targets for {file} to weigh")
            if targets is None:
                return
            self._read(file, targets.sizes)

    @cached_property
    def _training_digest(self) -> str:
        """Of all shards, so that it is the same in every epoch, and is known before any of them is loaded."""
        digests = [self.kind]
        for shard in utils.split_paths(self.cfg.data):
            for file in itertools.takewhile(Path.is_file, self._files(shard, self.cfg.train_subset)):
                digests.append(_digest([file]))
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def _files(self, folder: str, split: str) -> Iterator[Path]:
        """The weights files of SPLIT, SPLIT1, SPLIT2 and so on, without end."""
        suffix = self.cfg.data_weights.removeprefix(".")
        for part in itertools.count():
            yield Path(folder) / f"{split}{part or ''}.{suffix}"


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()
