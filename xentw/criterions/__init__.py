"""xentw's fairseq criterions, and the names that a criterion of one's own builds on.

Extend `LabelSmoothedXentWConfig` with fields made by `flag`, and override `LabelSmoothedXentWCriterion.evaluate`, which
takes a `Batch` and returns the loss and its `Terms`. To offer one of xentw's terms too, extend that term's config.
"""

from xentw.criterions.batch import Batch, Terms
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.criterions.terms.alignment import AlignmentConfig
from xentw.criterions.terms.ctc import CtcConfig
from xentw.criterions.terms.distillation import DistillationConfig
from xentw.criterions.terms.rdrop import RDropConfig

__all__ = [
    "AlignmentConfig",
    "Batch",
    "CtcConfig",
    "DistillationConfig",
    "LabelSmoothedXentWConfig",
    "LabelSmoothedXentWCriterion",
    "RDropConfig",
    "Terms",
    "flag",
]
