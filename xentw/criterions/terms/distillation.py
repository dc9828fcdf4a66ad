"""Word-level distillation (Hinton et al., 2015): `--teacher`.

With `s` and `t` the student's and the teacher's softmax at the temperature `T`, a target token `y` costs

    (1 - alpha) * (what it costs without a teacher) + alpha * w[y] * T^2 * divergence(t, s)

The two parts are logged as `xent_loss` and `distillation_loss`. `teachers/` finds `t`, and checks that it is right.
"""

from dataclasses import dataclass
from typing import Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask

from xentw import Projection, TopK
from xentw.checks import check_number
from xentw.corpora.settings import Flags
from xentw.criterions.batch import Batch
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers import open_teacher
from xentw.engine.call import Comparison
from xentw.engine.sources import Ensemble, Source
from xentw.engine.terms import DIVERGENCES

_EVEN_JSD_BETA = 0.5


@dataclass
class DistillationConfig(FairseqDataclass):
    """The flags of a teacher."""

    teacher: Optional[str] = flag(None, "a checkpoint, an ensemble as a.pt:b.pt, or a folder that `xentw teach` wrote")
    teacher_data: Optional[str] = flag(None, "the teacher's data folder, if its checkpoint does not identify it")
    distillation_alpha: float = flag(0.5, "the teacher's share of the loss, in [0, 1]")
    distillation_temperature: float = flag(1.0, "divide both models' logits by this in the divergence")
    distillation_divergence: str = flag("forward_kl", "how the two distributions are compared", DIVERGENCES)
    distillation_jsd_beta: float = flag(_EVEN_JSD_BETA, "the teacher's share of the mixture in jsd, between 0 and 1")


class DistillationTerm:
    """Holds the teacher, and gives the cross entropy its second distribution."""

    config = DistillationConfig
    switch = "teacher"
    logged = ("xent_loss", "distillation_loss")

    def __init__(self, cfg: Flags, task: FairseqTask) -> None:
        if not cfg.teacher:
            raise ValueError("distillation needs --teacher: a fairseq checkpoint, or a folder that `xentw teach` wrote")
        beta = cfg.distillation_jsd_beta
        check_number("--distillation-alpha", cfg.distillation_alpha, most=1)
        check_number("--distillation-temperature", cfg.distillation_temperature, positive=True)
        if not 0 < beta < 1:
            raise ValueError(f"--distillation-jsd-beta must be above 0 and below 1, not {beta}")
        if beta != _EVEN_JSD_BETA and cfg.distillation_divergence != "jsd":
            raise ValueError("--distillation-jsd-beta does nothing without --distillation-divergence jsd")
        self.comparison = Comparison(
            alpha=cfg.distillation_alpha,
            divergence=cfg.distillation_divergence,
            temperature=cfg.distillation_temperature,
            jsd_beta=beta,
        )
        self.teacher = open_teacher(cfg.teacher, task, data=cfg.teacher_data, temperature=cfg.distillation_temperature)
        if self.teacher.is_live and cfg.gradient_samples is not None:
            raise ValueError(
                "--gradient-samples cannot serve a live teacher, which has a probability for every class: "
                "save the teacher with `xentw teach`, and name that folder with --teacher"
            )

    def scores(self, batch: Batch, sample: Sample, student: Source) -> Source | Ensemble | TopK | None:
        """The teacher's, for `sample`, fused if `student` is. None for a split that a saved teacher does not hold."""
        fuse = isinstance(student, Projection)
        return self.teacher.scores(sample, batch.model, fuse=fuse, masked_only=batch.output.masked is not None)
