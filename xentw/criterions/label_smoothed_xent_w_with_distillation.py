"""The criterion `label_smoothed_xent_w_with_distillation`: word-level distillation (Hinton et al., 2015)."""

from dataclasses import dataclass
from typing import Any, Optional

from fairseq.criterions import register_criterion

from xentw import LossOutput
from xentw.checks import check_choice, check_number
from xentw.criterions.base import Batch, Terms
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.criterions.teachers.live import Teacher
from xentw.engine.options import DIVERGENCES
from xentw.losses.modules import evaluate_pair


@dataclass
class LabelSmoothedXentWWithDistillationConfig(LabelSmoothedXentWConfig):
    teacher: Optional[str] = flag(None, "checkpoint of a model with the same dictionaries")
    distillation_alpha: float = flag(0.5, "the teacher's share of the loss, in [0, 1]")
    distillation_temperature: float = flag(1.0, "divide both models' logits by this in the divergence")
    distillation_divergence: str = flag("forward_kl", "direction of the divergence", DIVERGENCES)


@register_criterion("label_smoothed_xent_w_with_distillation", dataclass=LabelSmoothedXentWWithDistillationConfig)
class LabelSmoothedXentWWithDistillationCriterion(LabelSmoothedXentWCriterion):
    """Trains on `(1 - alpha) * xent_loss + alpha * distillation_loss`, and logs both."""

    terms = ("xent_loss", "distillation_loss")

    def __init__(self, cfg: LabelSmoothedXentWWithDistillationConfig, task: Any) -> None:
        check_number("--distillation-alpha", cfg.distillation_alpha, most=1)
        check_number("--distillation-temperature", cfg.distillation_temperature, positive=True)
        check_choice("--distillation-divergence", cfg.distillation_divergence, DIVERGENCES)
        if not cfg.teacher:
            raise ValueError("distillation needs --teacher, a fairseq checkpoint")
        super().__init__(cfg, task)
        self.teacher = Teacher(cfg.teacher, task)
        self.checkpoint_facts = {"teacher": self.teacher.digest}
        self._options: dict[str, Any] = {
            "alpha": cfg.distillation_alpha,
            "distillation_temperature": cfg.distillation_temperature,
            "divergence": cfg.distillation_divergence,
            "predict": self.predict,
        }

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        student, teacher = batch.output.scores, self.teacher.scores(batch, self.padding_idx)
        pair = evaluate_pair(
            self.cross_entropy, student, teacher, batch.target, position_weight=batch.position_weight, **self._options
        )
        assert pair.cross_entropy is not None
        assert pair.divergence is not None
        outcome = LossOutput(pair.loss, pair.nll, pair.weight, pair.prediction)
        return outcome, {"xent_loss": pair.cross_entropy, "distillation_loss": pair.divergence}
