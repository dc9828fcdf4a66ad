"""The task `translation_w`: translation with a weight for each sentence or token."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Optional

from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import BucketPadLengthDataset, ConcatDataset, Dictionary, FairseqDataset, LanguagePairDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import open_dict

from xentw.corpora.settings import Flags, run_config
from xentw.corpora.shards import load_apart
from xentw.files import digest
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
        dataset, folders = self.datasets[split], utils.split_paths(self.cfg.data)
        is_training = split == self.cfg.train_subset
        shard = (epoch - 1) % len(folders) if is_training else 0
        targets = _unpadded_targets(dataset)
        files = list(itertools.islice(self._files(folders[shard], split), len(_parts(targets))))
        if not is_training and not any(file.exists() for file in files):
            logger.info("the split %s is not weighted, since there is no %s", split, files[0])
            return
        weights = self._read(files, targets)
        joined = ConcatDataset(weights, targets.sample_ratios) if isinstance(targets, ConcatDataset) else weights[0]
        self.datasets[split] = WeightedPairDataset(dataset, joined, per_token=self.kind == "token")
        logger.info("%s weights for %s: %s", self.kind, split, ", ".join(map(str, files)))

        if not is_training:  # They decide what the validation `loss` means, so a resume must notice an edit.
            self._digests_of_splits[f"weights of {split}"] = digest(files)
        elif not self._has_checked_shards:  # now, so that a fault in one does not stop a later epoch
            for other, folder in enumerate(folders):
                if other != shard:
                    self._read(self._files(folder, split), _unpadded_targets(load_apart(self, split, other + 1)))
            self._has_checked_shards = True

    def _read(self, files: Iterable[Path], targets: FairseqDataset) -> list[DataWeights]:
        """The weights of each part of the targets."""
        weights = []
        for part, file in zip(_parts(targets), files, strict=False):
            if not file.is_file():
                raise FileNotFoundError(f"{file}: no such file, for --data-weights {self.cfg.data_weights}")
            weights.append(read_data_weights(file, self.kind, part.sizes))
        return weights

    @cached_property
    def _training_digest(self) -> str:
        """Of all shards, so that it is the same in every epoch, and is known before any of them is loaded."""
        digests = [self.kind]
        for shard in utils.split_paths(self.cfg.data):
            for file in itertools.takewhile(Path.is_file, self._files(shard, self.cfg.train_subset)):
                digests.append(digest([file]))
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def _files(self, folder: str, split: str) -> Iterator[Path]:
        """The weights files of SPLIT, SPLIT1, SPLIT2 and so on, without end."""
        suffix = self.cfg.data_weights.removeprefix(".")
        for part in itertools.count():
            yield Path(folder) / f"{split}{part or ''}.{suffix}"


def _unpadded_targets(dataset: LanguagePairDataset) -> FairseqDataset:
    return dataset.tgt.dataset if isinstance(dataset.tgt, BucketPadLengthDataset) else dataset.tgt


def _parts(targets: FairseqDataset) -> list[FairseqDataset]:
    """Those of SPLIT, SPLIT1 and so on, each once."""
    return targets.datasets if isinstance(targets, ConcatDataset) else [targets]
