"""Word-level distillation (Hinton et al., 2015): `--criterion label_smoothed_xent_w_with_distillation`.

With `s` and `t` the student's and the teacher's softmax at the temperature `T`, a target token `y` costs

    (1 - alpha) * (what it costs under label_smoothed_xent_w) + alpha * w[y] * T^2 * divergence(t, s)

The two parts are logged as `xent_loss` and `distillation_loss`. `teachers/` finds `t`, and checks that it is right.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from fairseq.criterions import register_criterion
from fairseq.tasks import FairseqTask

from xentw import LossOutput, Projection
from xentw.checks import check_number
from xentw.criterions import Batch, LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, Terms, flag
from xentw.criterions.teachers import FACT, Teacher, open_teacher
from xentw.engine.sources import Distillation
from xentw.engine.terms import DIVERGENCES

_EVEN_JSD_BETA = 0.5


@dataclass
class LabelSmoothedXentWWithDistillationConfig(LabelSmoothedXentWConfig):
    teacher: Optional[str] = flag(None, "a checkpoint, an ensemble as a.pt:b.pt, or a folder that `xentw teach` wrote")
    teacher_data: Optional[str] = flag(None, "the teacher's data folder, if its checkpoint does not identify it")
    distillation_alpha: float = flag(0.5, "the teacher's share of the loss, in [0, 1]")
    distillation_temperature: float = flag(1.0, "divide both models' logits by this in the divergence")
    distillation_divergence: str = flag("forward_kl", "how the two distributions are compared", DIVERGENCES)
    distillation_jsd_beta: float = flag(_EVEN_JSD_BETA, "the teacher's share of the mixture in jsd, between 0 and 1")


@register_criterion("label_smoothed_xent_w_with_distillation", dataclass=LabelSmoothedXentWWithDistillationConfig)
class LabelSmoothedXentWWithDistillationCriterion(LabelSmoothedXentWCriterion):
    """Trains on `(1 - alpha) * xent_loss + alpha * distillation_loss`, and logs both."""

    config_class = LabelSmoothedXentWWithDistillationConfig
    terms = ("xent_loss", "distillation_loss")
    cfg: LabelSmoothedXentWWithDistillationConfig

    def __init__(self, cfg: LabelSmoothedXentWWithDistillationConfig, task: FairseqTask) -> None:
        _check_flags(cfg)
        super().__init__(cfg, task)
        self.teacher = _teacher(cfg, task)
        self.checkpoint_facts[FACT] = self.teacher.digest

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        fuse = isinstance(batch.output.scores, Projection)
        scores = self.teacher.scores(batch.sample, batch.model, fuse=fuse, masked_only=batch.output.masked_only)
        assert scores is not None
        pairing = Distillation(
            teacher=scores,
            alpha=self.cfg.distillation_alpha,
            divergence=self.cfg.distillation_divergence,
            temperature=self.cfg.distillation_temperature,
            jsd_beta=self.cfg.distillation_jsd_beta,
        )
        outcome = self.outcome_of(batch, pairing=pairing)
        assert outcome.cross_entropy is not None
        assert outcome.divergence is not None
        loss = LossOutput(loss=outcome.loss, nll=outcome.nll, weight=outcome.weight, prediction=outcome.prediction)
        return loss, {"xent_loss": outcome.cross_entropy, "distillation_loss": outcome.divergence}


def _check_flags(cfg: LabelSmoothedXentWWithDistillationConfig) -> None:
    check_number("--distillation-alpha", cfg.distillation_alpha, most=1)
    check_number("--distillation-temperature", cfg.distillation_temperature, positive=True)
    if not 0 < cfg.distillation_jsd_beta < 1:
        raise ValueError(f"--distillation-jsd-beta must be above 0 and below 1, not {cfg.distillation_jsd_beta}")
    if cfg.distillation_jsd_beta != _EVEN_JSD_BETA and cfg.distillation_divergence != "jsd":
        raise ValueError("--distillation-jsd-beta does nothing without --distillation-divergence jsd")


def _teacher(cfg: LabelSmoothedXentWWithDistillationConfig, task: FairseqTask) -> Teacher:
    if not cfg.teacher:
        raise ValueError("distillation needs --teacher: a fairseq checkpoint, or a folder that `xentw teach` wrote")
    if cfg.gradient_samples is not None and not Path(cfg.teacher).is_dir():
        raise ValueError(
            "--gradient-samples cannot serve a live teacher, which has a probability for every class: "
            "save the teacher with `xentw teach`, and name that folder with --teacher"
        )
    return open_teacher(cfg.teacher, task, data=cfg.teacher_data, temperature=cfg.distillation_temperature)
