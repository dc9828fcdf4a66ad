"""The criterion `sentence_prediction_xent_w`, for classification heads."""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.criterions import register_criterion
from fairseq.logging import metrics
from omegaconf import II
from torch import Tensor

from xentw.criterions.base import Sample, Step, XentwCriterion, for_trainer
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import flag
from xentw.criterions.metrics import log_bits, log_mean, sum_outputs
from xentw.criterions.weighting import Weighting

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

    def __init__(self, cfg: SentencePredictionXentWConfig, task: Any) -> None:
        if cfg.regression_target:
            raise ValueError("--regression-target has no classes to weigh; use --criterion sentence_prediction")
        super().__init__(cfg, task, labels=True)
        self.head = cfg.classification_head_name

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> Step:
        """Return the summed loss in nats (or one a sentence), the sample size and the logging output."""
        if self.head not in getattr(model, "classification_heads", ()):
            raise RuntimeError(f"the model has no classification head {self.head!r}; use --task sentence_prediction")
        logits = model(**sample["net_input"], features_only=True, classification_head_name=self.head)[0]
        target = model.get_targets(sample, [logits]).reshape(-1)
        module = self.loss_module(target.device, reduce)
        position_weight = self.weighting.position_weight(sample)
        position_weight = None if position_weight is None else position_weight.reshape(-1)
        outcome = module.evaluate(logits, target, position_weight=position_weight, predict=True)

        penalties = {
            name: getattr(model, method)().float()
            for name, factor, method in _PENALTIES
            if getattr(getattr(model, "args", None), factor, 0)
        }
        loss = outcome.loss + sum(penalties.values()) / max(outcome.loss.numel(), 1)
        sample_size = outcome.weight.detach().sum() if self.normalize_by == "weights" else len(target)
        classes = torch.arange(logits.shape[-1], device=target.device)
        assert outcome.prediction is not None
        is_label, is_predicted = (
            target[:, None] == classes,
            outcome.prediction[:, None] == classes,
        )  # sentences x classes
        logging_output = {
            "loss": loss.detach().sum(),
            "nll_loss": outcome.nll.detach().sum(),
            "ntokens": sample["ntokens"],  # of the input, for fairseq's words per second
            "nsentences": len(target),
            "sample_size": sample_size,
            "class_correct": (is_label & is_predicted).sum(0),
            "class_mentions": is_label.sum(0) + is_predicted.sum(0),
            **{name: penalty.detach() for name, penalty in penalties.items()},
            **self.weighting.logging_outputs(sample, outcome.nll.detach(), torch.ones_like(target, dtype=torch.bool)),
        }
        return loss, for_trainer(sample_size), logging_output

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        totals = sum_outputs(logging_outputs)
        sample_size, sentences = totals.get("sample_size", 0), totals.get("nsentences", 0)
        log_bits("loss", totals.get("loss", 0), sample_size)
        log_bits("nll_loss", totals.get("nll_loss", 0), sentences)
        for name, _, _ in _PENALTIES:
            if name in totals:
                log_bits(name, totals[name], sample_size)
        Weighting.log_metrics(totals)
        if "class_correct" in totals:
            log_mean("accuracy", totals["class_correct"].sum(), sentences, 100)
            # F1 is not a mean over batches, so the counts are kept until it is printed.
            metrics.log_scalar("_class_counts", torch.stack([totals["class_correct"], totals["class_mentions"]]))
            metrics.log_derived("macro_f1", _macro_f1)


def _macro_f1(meters: Any) -> float | None:
    """The mean F1, in percent, of the classes that occur as a label or as a prediction."""
    counts = meters["_class_counts"].sum
    if not isinstance(counts, Tensor) or not counts.any():
        return None
    correct, mentions = counts
    return round(100 * float((2 * correct / mentions)[mentions > 0].mean()), 3)
