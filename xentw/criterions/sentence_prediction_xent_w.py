"""Cross entropy with class weights for a classification head: `--criterion sentence_prediction_xent_w`.

The formula is that of `label_smoothed_xent_w`, with one target a sentence. There is no pad class: the task's pad index,
1, is a real label here.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from xentw import LossOutput
from xentw.criterions.base import Scored, XentwCriterion
from xentw.criterions.batch import Batch, Terms
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import ModelOutput, Sample
from xentw.criterions.refusing import Refusal
from xentw.criterions.reports.labels import label_counts, log_label_reports
from xentw.engine.sources import rows_of


@dataclass(frozen=True, kw_only=True)
class _Penalty:
    """One of RoBERTa's penalties for pruning."""

    term: str  # its name in the log
    factor: str  # the model's flag that turns it on
    method: str  # the model's method that computes it


_PENALTIES = (
    _Penalty(term="mha_reg_loss", factor="mha_reg_scale_factor", method="_get_adaptive_head_loss"),
    _Penalty(term="ffn_reg_loss", factor="ffn_reg_scale_factor", method="_get_adaptive_ffn_loss"),
)


@dataclass
class SentencePredictionXentWConfig(LossConfig):
    # fairseq's sentence_prediction task reads these two from the criterion's config.
    classification_head_name: str = flag("sentence_classification_head", "the name of the model's head to train")
    regression_target: bool = flag(False, "read by fairseq's task; for regression use --criterion sentence_prediction")
    train_subset: str = II("dataset.train_subset")


@register_criterion("sentence_prediction_xent_w", dataclass=SentencePredictionXentWConfig)
class SentencePredictionXentWCriterion(XentwCriterion):
    """Always logs accuracy, balanced accuracy and macro-F1, and in validation each label's own scores."""

    resumes_from = ("SentencePredictionCriterion",)
    default_metric = "macro_f1"
    terms = tuple(penalty.term for penalty in _PENALTIES)

    def __init__(self, cfg: SentencePredictionXentWConfig, task: FairseqTask) -> None:
        if cfg.regression_target:
            raise ValueError("--regression-target has no classes to weigh; use --criterion sentence_prediction")
        super().__init__(cfg, task, labels=True)
        self.head = cfg.classification_head_name
        dictionary = getattr(task, "label_dictionary", None)
        self.labels: list[str] = [] if dictionary is None else dictionary.symbols[dictionary.nspecial :]

    @property
    def predict(self) -> bool:
        return True

    def run(self, model: BaseFairseqModel, sample: Sample) -> ModelOutput:
        if self.head not in getattr(model, "classification_heads", ()):
            raise Refusal(f"the model has no classification head {self.head!r}; use --task sentence_prediction")
        logits, *_ = model(**sample["net_input"], features_only=True, classification_head_name=self.head)
        return ModelOutput(model=model, net_output=[logits])

    def targets(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput) -> Tensor:
        return model.get_targets(sample, output.net_output).reshape(-1)

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        outcome, _ = super().evaluate(batch)
        model_flags = getattr(batch.model, "args", None)
        terms: Terms = {}
        for penalty in _PENALTIES:
            if getattr(model_flags, penalty.factor, 0):
                terms[penalty.term] = getattr(batch.model, penalty.method)().float()
        if terms:
            share = sum(terms.values()) / max(outcome.loss.numel(), 1)  # all of it, or an even share for each sentence
            outcome = outcome._replace(loss=outcome.loss + share)
        return outcome, terms

    def count_targets(self, model: BaseFairseqModel, sample: Sample, kept: Tensor) -> int:
        return len(kept)

    def report(self, sample: Sample, output: ModelOutput, scored: Scored, kept: Tensor) -> dict[str, Tensor]:
        prediction = scored.outcome.prediction
        assert prediction is not None
        classes = rows_of(output.scores).shape[-1]
        if self.training:  # three numbers a label would drown its lines
            return label_counts(scored.target, prediction, classes)
        unnamed = [str(index) for index in range(len(self.labels), classes)]
        return label_counts(scored.target, prediction, classes, self.labels[:classes] + unnamed)

    @classmethod
    def log_reports(cls, totals: Mapping[str, Tensor]) -> None:
        log_label_reports(totals)
