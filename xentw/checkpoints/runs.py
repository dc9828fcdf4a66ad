"""A training run as a checkpoint records it, in a form that compares with another."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY, FairseqCriterion
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.checkpoints.format import Record, State, section

WEIGHTS = "class weights or smoothing prior"

_MAIN_CRITERION = "label_smoothed_xent_w"
_TOKEN_LOSS = "LabelSmoothedCrossEntropyCriterion"
_ALSO_TOKEN_LOSSES = ("CrossEntropyCriterion", "MaskedLmLoss", f"{_TOKEN_LOSS}WithAlignment", f"Rdrop{_TOKEN_LOSS}")
_BEHIND_THE_DIGEST = ("class_weights", "class_weight_scheme", "class_weight_param", "smoothing_prior")


def resumes_from(class_name: str) -> tuple[str, ...]:
    """The names of fairseq's criterions whose checkpoints resume under the criterion class of that name.

    >>> resumes_from("LabelSmoothedXentWCriterion"), resumes_from("CtcCriterion")
    (('LabelSmoothedCrossEntropyCriterion',), ())
    """
    for criterion in CRITERION_REGISTRY.values():
        if criterion.__name__ == class_name:
            return getattr(criterion, "resumes_from", ())
    return ()


def family(class_name: str) -> str:
    """One name for all the criterion classes, fairseq's or xentw's, that train the same outputs of a model.

    >>> family("LabelSmoothedXentWCriterion") == family("CrossEntropyCriterion")
    True
    """
    stock = next(iter(resumes_from(class_name)), class_name)
    return _TOKEN_LOSS if stock in _ALSO_TOKEN_LOSSES else stock


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    criterion_class: str  # its name, which is how fairseq knows a checkpoint's criterion
    cfg: DictConfig | dict[str, Any] | None
    record: Record
    updates: int = 0

    @classmethod
    def of_checkpoint(cls, state: State) -> "Run":
        last = state["optimizer_history"][-1]
        return cls(
            criterion_class=last["criterion_name"],
            cfg=state.get("cfg"),
            record=Record.of(state),
            updates=last.get("num_updates", 0),
        )

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> "Run":
        criterion: FairseqCriterion = trainer.get_criterion()
        record = Record(
            weights_digest=getattr(criterion, "weights_digest", None),
            facts={**getattr(trainer.task, "checkpoint_facts", {}), **getattr(criterion, "checkpoint_facts", {})},
            dictionaries=dictionary_digests(trainer.task),
            validation_data=_validation_digest(trainer),
        )
        return cls(criterion_class=type(criterion).__name__, cfg=trainer.cfg, record=record)

    @property
    def digest(self) -> str | None:
        """Of the class weights and the smoothing prior. None under a criterion of fairseq's."""
        return self.record.weights_digest

    @property
    def is_xentw(self) -> bool:
        return self.digest is not None

    @property
    def criterion(self) -> dict[str, Any]:
        return section(self.cfg, "criterion")

    @property
    def metric(self) -> str:
        return str(self.option("checkpoint.best_checkpoint_metric") or "loss")

    @property
    def maximizes(self) -> bool:
        return bool(self.option("checkpoint.maximize_best_checkpoint_metric"))

    @property
    def is_weighted(self) -> bool:
        keys = ("criterion.class_weights", "criterion.class_weight_scheme", "criterion.corpus_weights")
        return any(self.option(key) for key in (*keys, "task.data_weights"))

    def option(self, key: str) -> object:
        """The value of a dotted key, or None."""
        group, _, name = key.partition(".")
        return section(self.cfg, group).get(name)

    def changed_facts(self, other: "Run") -> list[str]:
        """Only facts that both state: an older checkpoint says nothing of the others."""
        theirs = other.record.facts
        return [name for name, value in self.record.facts.items() if theirs.get(name, value) != value]

    def loss_settings(self) -> dict[str, object]:
        """What sets this run's `loss` apart from plain cross entropy, by dotted key.

        A file may move, so the digest stands for the weights and the prior, and a fact for the teacher.
        """
        options = self._criterion_options()
        plain = _defaults(_MAIN_CRITERION)
        left_out = {"_name", "teacher", "class_counts", "smoothing_convention", *_BEHIND_THE_DIGEST}
        settings: dict[str, object] = {"criterion._name": family(self.criterion_class)}
        for key, value in options.items():
            if value and value != plain.get(key) and key not in left_out:
                settings[f"criterion.{key}"] = value
        if options.get("label_smoothing"):  # Without smoothing, the conventions agree.
            settings["criterion.smoothing_convention"] = options.get("smoothing_convention", "fairseq")
        if any(options.get(key) is not None for key in _BEHIND_THE_DIGEST):
            settings["criterion.class_weights"] = self.digest
        if self.option("task.data_weights"):
            settings["task.data_weights"] = self.option("task.data_weights")
            settings["task.data_weights_type"] = self.option("task.data_weights_type")
        return settings

    def _criterion_options(self) -> dict[str, object]:
        """With defaults for flags that are newer than the run. Empty for a criterion that has no config class."""
        given = self.criterion
        options = {}
        for key, default in _defaults(given.get("_name")).items():
            is_reference = str(default).startswith("${")  # to another part, such as the training subset
            if not is_reference:
                options[key] = given.get(key, default)
            elif key == "sentence_avg":
                options[key] = given.get(key) is True
        return options


def _defaults(criterion: str | None) -> dict[str, object]:
    schema = CRITERION_DATACLASS_REGISTRY.get(criterion)
    return {} if schema is None else dataclasses.asdict(schema())


def _validation_digest(trainer: Trainer) -> str | None:
    first_subset, *_ = trainer.cfg.dataset.valid_subset.split(",")
    dataset = trainer.task.datasets.get(first_subset)
    sizes = getattr(dataset, "sizes", None)
    if not isinstance(sizes, np.ndarray):
        return None
    return hashlib.sha256(sizes.astype(np.int64).tobytes()).hexdigest()
