"""xentw's fairseq criterions, and the names that a criterion of one's own builds on.

Extend `LabelSmoothedXentWConfig` with fields made by `flag`, and override `LabelSmoothedXentWCriterion.evaluate`, which
takes a `Batch` and returns the loss and its `Terms`. `label_smoothed_xent_w_with_ctc.py` is written that way.
"""

from xentw.criterions.batch import Batch, Terms
from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion

__all__ = ["Batch", "LabelSmoothedXentWConfig", "LabelSmoothedXentWCriterion", "Terms", "flag"]
