"""The task `translation_w`: translation with a weight for each sentence or token."""

import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from fairseq import utils
from fairseq.data import BucketPadLengthDataset, ConcatDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from xentw.tasks.weighted_dataset import WeightedPairDataset
from xentw.weights.data_file import KINDS, read_data_weights

logger = logging.getLogger(__name__)


@dataclass
class WeightedTranslationConfig(TranslationConfig):
    data_weights: Optional[str] = field(  # noqa: UP045 (fairseq's parser does not know `str | None`)
        default=None,
        metadata={"help": "suffix of the weights files in the data folder: train.SUFFIX, and optionally valid.SUFFIX"},
    )
    data_weights_type: str = field(
        default="sentence",
        metadata={"help": "what a line of those files holds: one weight (sentence), or one a target token (token)"},
    )


@register_task("translation_w", dataclass=WeightedTranslationConfig)
class WeightedTranslationTask(TranslationTask):
    """fairseq's translation task, with `sample["position_weight"]` read from a file beside each split."""

    def __init__(self, cfg: WeightedTranslationConfig, src_dict: Any, tgt_dict: Any) -> None:
        if cfg.data_weights_type not in KINDS:
            raise ValueError(f"--data-weights-type must be {' or '.join(KINDS)}, got {cfg.data_weights_type!r}")
        super().__init__(cfg, src_dict, tgt_dict)
        self.checkpoint_facts: dict[str, str] = {}

    def build_criterion(self, cfg: Any, *arguments: Any, **options: Any) -> Any:
        criterion = super().build_criterion(cfg, *arguments, **options)
        if self.cfg.data_weights and not getattr(criterion, "is_xentw", False):
            raise ValueError(
                f"{type(criterion).__name__} would ignore --data-weights; use --criterion label_smoothed_xent_w"
            )
        return criterion

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any) -> None:
        super().load_dataset(split, epoch, combine, **kwargs)
        dataset = self.datasets[split]
        if not self.cfg.data_weights or dataset.tgt is None:
            return

        # Follow what was loaded: train, train1, ... are joined, and the first may be repeated.
        targets = dataset.tgt.dataset if isinstance(dataset.tgt, BucketPadLengthDataset) else dataset.tgt
        joined = isinstance(targets, ConcatDataset)
        parts = targets.datasets if joined else [targets]
        is_training = split == self.cfg.train_subset
        shards = utils.split_paths(self.cfg.data)[: None if is_training else 1]
        files = [self._file(shards[(epoch - 1) % len(shards)], f"{split}{part or ''}") for part in range(len(parts))]
        if not is_training and not any(file.exists() for file in files):
            logger.info("the split %s is not weighted, since there is no %s", split, files[0])
            return
        # Every shard, so that a missing file does not stop the run some epochs in.
        for file in (*files, *(self._file(shard, split) for shard in shards)):
            if not file.is_file():
                raise FileNotFoundError(f"{file}: no such file, for --data-weights {self.cfg.data_weights}")

        kind = self.cfg.data_weights_type
        weights = [read_data_weights(file, kind, part.sizes) for file, part in zip(files, parts, strict=True)]
        logger.info("%s weights for %s: %s", kind, split, ", ".join(map(str, files)))
        if not is_training:  # They decide what the validation `loss` means, so a resume must notice an edit.
            digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)))
            self.checkpoint_facts[f"weights of {split}"] = digest.hexdigest()
        self.datasets[split] = WeightedPairDataset(
            dataset, ConcatDataset(weights, targets.sample_ratios) if joined else weights[0], per_token=kind == "token"
        )

    def _file(self, folder: str, split: str) -> Path:
        return Path(folder) / f"{split}.{self.cfg.data_weights.removeprefix('.')}"
