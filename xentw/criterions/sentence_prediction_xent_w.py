"""The criterion `sentence_prediction_xent_w`, for classification heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion
from omegaconf import II
from torch import Tensor

from xentw import LossOutput
from xentw.criterions.base import Batch, Sample, Scored, Terms, XentwCriterion
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import ModelOutput
from xentw.criterions.reports.labels import label_counts, log_label_reports

# RoBERTa's penalties for pruning: the name in the log, the model's flag, and its method.
_PENALTIES = (
    ("mha_reg_loss", "mha_reg_scale_factor", "_get_adaptive_head_loss"),
    ("ffn_reg_loss", "ffn_reg_scale_factor", "_get_adaptive_ffn_loss"),
)


@dataclass
class SentencePredictionXentWConfig(LossConfig):
    # fairseq's sentence_prediction task reads these two from the criterion's config.
    classification_head_name: str = flag("sentence_classification_head", "the model's head to train")
    regression_target: bool = flag(False, "not supported: use the criterion sentence_prediction for regression")
    train_subset: str = II("dataset.train_subset")


@register_criterion("sentence_prediction_xent_w", dataclass=SentencePredictionXentWConfig)
class SentencePredictionXentWCriterion(XentwCriterion):
    """Cross entropy over a head's classes. There is no pad class: the task's pad index, 1, is a real label here."""

    resumes_from = ("SentencePredictionCriterion",)
    default_metric = "macro_f1"
    terms = tuple(name for name, _, _ in _PENALTIES)

    def __init__(self, cfg: SentencePredictionXentWConfig, task: Any) -> None:
        if cfg.regression_target:
            raise ValueError("--regression-target has no classes to weigh; use --criterion sentence_prediction")
        super().__init__(cfg, task, labels=True)
        self.head = cfg.classification_head_name
        dictionary = getattr(task, "label_dictionary", None)
        self.labels: list[str] = [] if dictionary is None else dictionary.symbols[dictionary.nspecial :]

    @property
    def predict(self) -> bool:
        return True

    def run(self, model: Any, sample: Sample) -> ModelOutput:
        if self.head not in getattr(model, "classification_heads", ()):
            raise RuntimeError(f"the model has no classification head {self.head!r}; use --task sentence_prediction")
        logits = model(**sample["net_input"], features_only=True, classification_head_name=self.head)[0]
        return ModelOutput(model=model, net_output=[logits])

    def targets(self, model: Any, sample: Sample, output: ModelOutput) -> Tensor:
        return model.get_targets(sample, output.net_output).reshape(-1)

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        outcome, _ = super().evaluate(batch)
        args = getattr(batch.model, "args", None)
        penalties = {
            name: getattr(batch.model, method)().float()
            for name, factor, method in _PENALTIES
            if getattr(args, factor, 0)
        }
        if penalties:
            outcome = outcome._replace(loss=outcome.loss + sum(penalties.values()) / max(outcome.loss.numel(), 1))
        return outcome, penalties

    def count_targets(self, model: Any, sample: Sample, kept: Tensor) -> int:
        return len(kept)

    def report(self, sample: Sample, output: ModelOutput, scored: Scored, kept: Tensor) -> dict[str, Tensor]:
        target, outcome = scored.target, scored.outcome
        assert outcome.prediction is not None
        classes = output.net_output[0].shape[-1]
        # Three numbers a label would drown the lines of training.
        names = [] if self.training else [*self.labels[:classes], *map(str, range(len(self.labels), classes))]
        return label_counts(target, outcome.prediction, classes, names)

    @classmethod
    def log_reports(cls, totals: Mapping[str, Tensor]) -> None:
        log_label_reports(totals)
