"""Cross entropy with class weights for a classification head: `--criterion sentence_prediction_xent_w`.

The formula is that of `label_smoothed_xent_w`, with one target a sentence. There is no pad class: the task's pad index,
1, is a real label here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from xentw.checkpoints.distribution import raw_scores
from xentw.criterions.base import BatchLoss, WeightedLoss, XentwCriterion, batch_loss, total
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import Sample
from xentw.criterions.refusing import Refusal
from xentw.criterions.reports.labels import label_counts, log_label_reports
from xentw.criterions.reports.sums import LoggingOutput, log_losses, sum_outputs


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
        super().__init__(task)
        self.xentw = WeightedLoss(cfg, LossConfig, task, pad=None)
        self.checkpoint_facts = {}
        self.head = cfg.classification_head_name
        dictionary = getattr(task, "label_dictionary", None)
        self.labels: list[str] = [] if dictionary is None else dictionary.symbols[dictionary.nspecial :]

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> BatchLoss:
        """Run the model on a batch, and give its loss: the sum, or without `reduce` one value a sentence."""
        if self.head not in getattr(model, "classification_heads", ()):
            raise Refusal(f"the model has no classification head {self.head!r}; use --task sentence_prediction")
        with raw_scores(model):  # a model that is loaded for inference would apply the temperature too
            logits, *_ = model(**sample["net_input"], features_only=True, classification_head_name=self.head)
        target = model.get_targets(sample, [logits]).reshape(-1)
        weight = sample.get("position_weight")
        self.xentw.prepare(self, target.device, reduce=reduce, predict=True)
        outcome = self.xentw(logits, target, None if weight is None else weight.reshape(-1), "logits")

        loss = outcome.loss
        penalties = _penalties(model)
        if penalties:
            loss = loss + sum(penalties.values()) / max(loss.numel(), 1)  # all, or an even share for each sentence

        classes = logits.shape[-1]
        names = []  # In training, three numbers a label would drown the log's lines.
        if not self.training:
            names = self.labels[:classes] + [str(index) for index in range(len(self.labels), classes)]
        sample_size = outcome.weight.sum() if self.xentw.divides_by_weights else len(target)
        losses = {"loss": loss, "nll_loss": outcome.nll, **penalties}
        logging_output: LoggingOutput = {
            **{name: total(values) for name, values in losses.items()},
            "ntokens": sample["ntokens"],
            "ntargets": len(target),
            "nsentences": len(target),
            "sample_size": sample_size,
            **label_counts(target, outcome.prediction, classes, names),
        }
        return batch_loss(loss, sample_size, logging_output)

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[LoggingOutput]) -> None:
        totals = sum_outputs(logging_outputs)
        log_losses(totals, cls.terms)
        log_label_reports(totals)


def _penalties(model: BaseFairseqModel) -> dict[str, Tensor]:
    """Those that the model's flags turn on, by their names in the log."""
    flags = getattr(model, "args", None)
    turned_on = [penalty for penalty in _PENALTIES if getattr(flags, penalty.factor, 0)]
    return {penalty.term: getattr(model, penalty.method)().float() for penalty in turned_on}
