"""The criterion `label_smoothed_xent_w_with_rdrop`: R-Drop (Liang et al., 2021)."""

from dataclasses import dataclass
from typing import Any

from fairseq import utils
from fairseq.criterions import register_criterion
from torch import Tensor

from xentw import LossOutput
from xentw.checks import check_number
from xentw.criterions.base import Batch, Sample, Terms
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.criterions.model_output.rows import rows_of, with_rows
from xentw.criterions.model_output.running import ModelOutput
from xentw.losses.modules import evaluate_pair


@dataclass
class LabelSmoothedXentWWithRDropConfig(LabelSmoothedXentWConfig):
    rdrop_alpha: float = flag(1.0, "weight of the divergence between the two passes; 0 turns R-Drop off")


@register_criterion("label_smoothed_xent_w_with_rdrop", dataclass=LabelSmoothedXentWWithRDropConfig)
class LabelSmoothedXentWWithRDropCriterion(LabelSmoothedXentWCriterion):
    """Trains on each sentence under two dropouts. As in fairseq's R-Drop, the divisor counts each token once."""

    resumes_from = ("RdropLabelSmoothedCrossEntropyCriterion", "LabelSmoothedCrossEntropyCriterion")
    terms = ("xent_loss", "rdrop_kl_loss")

    def __init__(self, cfg: LabelSmoothedXentWWithRDropConfig, task: Any) -> None:
        check_number("--rdrop-alpha", cfg.rdrop_alpha)
        super().__init__(cfg, task)
        self.alpha = cfg.rdrop_alpha

    def flags_that_need_forward(self) -> list[str]:
        flags = super().flags_that_need_forward()
        return ["--rdrop-alpha", *flags] if self.alpha else flags

    def run(self, model: Any, sample: Sample) -> ModelOutput:
        if self.alpha and model.training:
            sample = {**sample, **utils.apply_to_sample(_twice, {key: sample[key] for key in ("net_input", "target")})}
        return super().run(model, sample)

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        if not self.alpha:
            return super().evaluate(batch)
        if not batch.model.training:  # without dropout, a second pass would repeat the first
            outcome, _ = super().evaluate(batch)
            loss = 2 * outcome.loss
            return outcome._replace(loss=loss), {"xent_loss": loss}

        scores = batch.output.scores
        first, second = (with_rows(scores, rows) for rows in self._passes(rows_of(scores), batch))
        options: dict[str, Any] = {"position_weight": batch.position_weight, "predict": self.predict}
        pair = evaluate_pair(
            self.cross_entropy, first, second, batch.target, divergence="rdrop", alpha=self.alpha, **options
        )
        assert pair.cross_entropy is not None
        assert pair.divergence is not None
        outcome = LossOutput(pair.loss, (pair.nll + pair.second_nll) / 2, pair.weight, pair.prediction)
        return outcome, {"xent_loss": pair.cross_entropy, "rdrop_kl_loss": pair.divergence}

    def _passes(self, rows: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        if not batch.output.masked_only:
            return rows.unflatten(0, (-1, 2)).unbind(1)
        is_second = _twice(batch.sample["target"] != self.padding_idx).nonzero()[:, 0] % 2 == 1
        return rows[~is_second], rows[is_second]


def _twice(sentences: Tensor) -> Tensor:
    """Each copy follows its original, because an LSTM needs the batch to stay sorted by length."""
    return sentences.unsqueeze(1).expand(-1, 2, *sentences.shape[1:]).flatten(0, 1) if sentences.dim() else sentences
