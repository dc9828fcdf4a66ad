"""A training run as a checkpoint records it, in a form that compares with another."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.data import FairseqDataset, data_utils
from fairseq.trainer import Trainer
from omegaconf import DictConfig, OmegaConf

from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.checkpoints.format import Record, State, section
from xentw.corpora.speech import speech_inputs

WEIGHTS = "class weights or smoothing prior"

_TOKEN_LOSS = "LabelSmoothedCrossEntropyCriterion"
_ALSO_TOKEN_LOSSES = (
    "CrossEntropyCriterion",
    "MaskedLmLoss",
    "LabelSmoothedCrossEntropyCriterionWithAlignment",
    "LabelSmoothedCrossEntropyWithCtcCriterion",
    "RdropLabelSmoothedCrossEntropyCriterion",
)
_MOST_EXAMPLES_READ = 500  # for a digest of the validation data, since an example may be a recording


def resumes_from(class_name: str) -> tuple[str, ...]:
    """The names of fairseq's criterions whose checkpoints resume under the criterion class of that name.

    >>> resumes_from("SentencePredictionXentWCriterion"), resumes_from("CtcCriterion")
    (('SentencePredictionCriterion',), ())
    """
    for criterion in CRITERION_REGISTRY.values():
        if criterion.__name__ == class_name:
            return getattr(criterion, "resumes_from", ())
    return ()


@dataclass(frozen=True, kw_only=True)
class Run:
    criterion_class: str  # its name, which is how fairseq knows a checkpoint's criterion
    cfg: DictConfig | dict[str, Any] | None
    record: Record
    updates: int = 0

    @classmethod
    def of_checkpoint(cls, state: State) -> "Run":
        last = state["optimizer_history"][-1]
        cfg = state.get("cfg")
        return cls(
            criterion_class=last["criterion_name"],
            cfg=OmegaConf.to_container(cfg, enum_to_str=True) if OmegaConf.is_config(cfg) else cfg,
            record=Record.of(state),
            updates=last.get("num_updates", 0),
        )

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> "Run":
        criterion = trainer.get_criterion()
        if not hasattr(trainer, "xentw_validation"):  # read once, before the first update
            trainer.xentw_validation = _validation_digests(trainer)
        record = Record(
            weights_digest=getattr(criterion, "weights_digest", None),
            facts={**getattr(trainer.task, "checkpoint_facts", {}), **getattr(criterion, "checkpoint_facts", {})},
            dictionaries=dictionary_digests(trainer.task),
            speech=speech_inputs(trainer.task),
            validation=trainer.xentw_validation,
        )
        return cls(criterion_class=type(criterion).__name__, cfg=trainer.cfg, record=record)

    @property
    def is_xentw(self) -> bool:
        return self.record.weights_digest is not None

    @property
    def family(self) -> str:
        """One name for all the criterion classes, fairseq's or xentw's, that train the same outputs of a model."""
        stock = next(iter(resumes_from(self.criterion_class)), self.criterion_class)
        return _TOKEN_LOSS if stock in _ALSO_TOKEN_LOSSES else stock

    @property
    def criterion(self) -> dict[str, Any]:
        return section(self.cfg, "criterion")

    @property
    def metric(self) -> str:
        return self.option("checkpoint.best_checkpoint_metric") or "loss"

    @property
    def maximizes(self) -> bool:
        return bool(self.option("checkpoint.maximize_best_checkpoint_metric"))

    @property
    def valid_subset(self) -> str:
        """The first validation subset, whose score picks the best checkpoint."""
        first, *_ = (self.option("dataset.valid_subset") or "valid").split(",")
        return first

    def option(self, key: str) -> Any:
        """The value of a dotted key, or None."""
        group, _, name = key.partition(".")
        return section(self.cfg, group).get(name)


def differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of the digests that both runs state, with other values. An older checkpoint states fewer.

    >>> differing({"teacher": "a", "lexicon": "b"}, {"teacher": "c"})
    ['teacher']
    """
    return [name for name, digest in old.items() if new.get(name, digest) != digest]


def _validation_digests(trainer: Trainer) -> dict[str, str]:
    """Digest the first validation subset: the lengths of all examples, and the tokens of some, evenly spread."""
    first_subset, *_ = trainer.cfg.dataset.valid_subset.split(",")
    dataset = trainer.task.datasets.get(first_subset)
    if not isinstance(dataset, FairseqDataset):  # no validation, or a stream
        return {}

    digests = {}
    sizes = getattr(dataset, "sizes", None)
    if isinstance(sizes, np.ndarray):
        digests["lengths"] = hashlib.sha256(sizes.astype(np.int64).tobytes()).hexdigest()

    # In the steps, and with the seed, by which fairseq reads a dataset, since it may keep what it has drawn.
    with data_utils.numpy_seed(trainer.cfg.common.seed), torch.random.fork_rng(devices=[]):
        dataset.set_epoch(1)
        indices = np.sort(dataset.ordered_indices())
        indices = indices[:: max(1, math.ceil(len(indices) / _MOST_EXAMPLES_READ))]
        if getattr(dataset, "supports_prefetch", False):  # The property of some datasets raises.
            dataset.prefetch(indices)
        tokens = _token_digest(dataset, indices)
        if tokens == _token_digest(dataset, indices):  # Sampled subwords and noise differ at each reading.
            digests["tokens"] = tokens
    return digests


def _token_digest(dataset: FairseqDataset, indices: np.ndarray) -> str:
    digest = hashlib.sha256()
    for index in indices:
        for ids in _token_ids(dataset.collater([dataset[index]])):
            digest.update(ids.long().numpy().tobytes())
    return digest.hexdigest()


def _token_ids(batch: object) -> Iterator[torch.Tensor]:
    """Yield the source tokens and the targets of `batch`, which may hold a batch for each language pair."""
    if not isinstance(batch, Mapping):
        return
    for key, value in batch.items():
        if key in ("src_tokens", "target") and isinstance(value, torch.Tensor) and not value.is_floating_point():
            yield value
        yield from _token_ids(value)
