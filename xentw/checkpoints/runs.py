"""A training run as a checkpoint records it, in a form that compares with another."""

import dataclasses
from argparse import Namespace
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from omegaconf import OmegaConf

from xentw.checkpoints.format import Record
from xentw.criterions.config import LabelSmoothedXentWConfig

WEIGHTS = "class weights or smoothing prior"
MASKED_COUNT = "the count of masked targets"

_TOKEN_LOSS = "LabelSmoothedCrossEntropyCriterion"
_ALSO_TOKEN_LOSSES = ("CrossEntropyCriterion", "MaskedLmLoss", f"{_TOKEN_LOSS}WithAlignment", f"Rdrop{_TOKEN_LOSS}")
_BEHIND_THE_DIGEST = ("class_weights", "class_weight_scheme", "class_weight_param", "smoothing_prior")
# Any other key of a criterion is taken to change its loss, so that a new option is safe by default. The logged loss
# leaves out the alignment term, and a teacher is compared by its content.
_NEUTRAL = {"_name", "loss_backend", "fuse_projection", "class_counts", "alignment_lambda", "teacher"}
_NEUTRAL |= {"classification_head_name", "regression_target", *_BEHIND_THE_DIGEST}


def criterion_class(class_name: str) -> Any:
    return next((cls for cls in CRITERION_REGISTRY.values() if cls.__name__ == class_name), None)


def family(class_name: str) -> str:
    """One name for all the criterions, stock or xentw's, that train the same outputs of a model."""
    stock = next(iter(getattr(criterion_class(class_name), "resumes_from", ())), class_name)
    return _TOKEN_LOSS if stock in _ALSO_TOKEN_LOSSES else stock


def section(cfg: Any, name: str) -> dict[str, Any]:
    part = cfg.get(name, None) if cfg else None
    if OmegaConf.is_config(part):
        return OmegaConf.to_container(part, resolve=True, enum_to_str=True)
    return dict(vars(part) if isinstance(part, Namespace) else part or {})


@dataclasses.dataclass
class Run:
    name: str  # of the criterion's class
    cfg: Any
    digest: str | None
    facts: dict[str, str]
    updates: int = 0

    @classmethod
    def of_checkpoint(cls, state: dict[str, Any]) -> "Run":
        last, record = state["optimizer_history"][-1], Record.of(state)
        return cls(last["criterion_name"], state.get("cfg"), record.weights_digest, record.facts, last["num_updates"])

    @property
    def is_xentw(self) -> bool:
        return self.digest is not None

    @property
    def criterion(self) -> dict[str, Any]:
        return section(self.cfg, "criterion")

    @property
    def divides_by_all_tokens(self) -> bool:
        """Under `masked_lm`, as xentw 0.1.0 did. Its checkpoints are those without `class_counts`."""
        is_masked = str(section(self.cfg, "task").get("_name")).endswith("masked_lm")
        return is_masked and self.is_xentw and "class_counts" not in self.criterion

    def changed_facts(self, other: "Run") -> list[str]:
        """Only facts that both state: an older checkpoint says nothing of the others."""
        return [name for name, value in self.facts.items() if other.facts.get(name, value) != value]

    def loss_settings(self) -> dict[str, Any]:
        """What sets this run's `loss` apart from plain cross entropy, by config key."""
        given, task = self.criterion, section(self.cfg, "task")
        defaults = {field.name: field.default for field in dataclasses.fields(LabelSmoothedXentWConfig)}
        defaults |= {"sentence_avg": False, "rdrop_alpha": 0}
        own = CRITERION_DATACLASS_REGISTRY.get(given.get("_name"))
        # A reference to another section, such as the training subset, is no setting of the loss.
        references = {field.name for field in dataclasses.fields(own) if "${" in str(field.default)} if own else set()
        settings = {
            key: value
            for key, value in given.items()
            if key not in _NEUTRAL | references - {"sentence_avg"}
            and not key.startswith("report_")
            and value not in (None, defaults.get(key))
        }
        settings.pop("smoothing_convention", None)
        if "label_smoothing" in settings:  # Without smoothing, the conventions agree.
            settings["smoothing_convention"] = given.get("smoothing_convention", "fairseq")
        if any(given.get(key) is not None for key in _BEHIND_THE_DIGEST):
            settings[WEIGHTS] = self.digest
        if self.divides_by_all_tokens:
            settings[MASKED_COUNT] = "all tokens"
        if task.get("data_weights"):
            settings["data_weights"] = (task["data_weights"], task.get("data_weights_type"))
        return settings
