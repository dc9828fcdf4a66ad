"""The four `_with_` criterions. Each is `label_smoothed_xent_w` with one term on by default."""

from dataclasses import dataclass

from fairseq.criterions import register_criterion

from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.criterions.terms import alignment, ctc, distillation, rdrop
from xentw.criterions.token_loss import LabelSmoothedXentWWithTermsConfig


@dataclass
class LabelSmoothedXentWWithAlignmentConfig(LabelSmoothedXentWWithTermsConfig):
    alignment_lambda: float = flag(0.05, alignment.HELP)


@register_criterion("label_smoothed_xent_w_with_alignment", dataclass=LabelSmoothedXentWWithAlignmentConfig)
class LabelSmoothedXentWWithAlignmentCriterion(LabelSmoothedXentWCriterion):
    """Logs `alignment_loss` even under `--alignment-lambda 0`, as the stock criterion does."""

    resumes_from = ("LabelSmoothedCrossEntropyCriterionWithAlignment", "LabelSmoothedCrossEntropyCriterion")
    xentw_term = alignment.AlignmentTerm


@dataclass
class LabelSmoothedXentWWithCtcConfig(LabelSmoothedXentWWithTermsConfig):
    ctc_weight: float = flag(1.0, ctc.HELP)


@register_criterion("label_smoothed_xent_w_with_ctc", dataclass=LabelSmoothedXentWWithCtcConfig)
class LabelSmoothedXentWWithCtcCriterion(LabelSmoothedXentWCriterion):
    """Logs `ctc_loss` even under `--ctc-weight 0`, as the stock criterion does."""

    resumes_from = ("LabelSmoothedCrossEntropyWithCtcCriterion",)
    xentw_term = ctc.CtcTerm


@dataclass
class LabelSmoothedXentWWithDistillationConfig(LabelSmoothedXentWWithTermsConfig):
    """A teacher has no default."""


@register_criterion("label_smoothed_xent_w_with_distillation", dataclass=LabelSmoothedXentWWithDistillationConfig)
class LabelSmoothedXentWWithDistillationCriterion(LabelSmoothedXentWCriterion):
    """Stops without `--teacher`."""

    xentw_term = distillation.DistillationTerm


@dataclass
class LabelSmoothedXentWWithRDropConfig(LabelSmoothedXentWWithTermsConfig):
    rdrop_alpha: float = flag(1.0, rdrop.HELP)


@register_criterion("label_smoothed_xent_w_with_rdrop", dataclass=LabelSmoothedXentWWithRDropConfig)
class LabelSmoothedXentWWithRDropCriterion(LabelSmoothedXentWCriterion):
    """Under `--rdrop-alpha 0` it makes one pass, and equals a plain run."""

    resumes_from = ("RdropLabelSmoothedCrossEntropyCriterion", "LabelSmoothedCrossEntropyCriterion")
