"""What the plugin imports of this package: each module that adds something to fairseq."""

import xentw.criterions.label_smoothed_xent_w
import xentw.criterions.named_terms
import xentw.criterions.reports.gathering
import xentw.criterions.reports.xla_logs
import xentw.criterions.sentence_prediction_xent_w
import xentw.criterions.task_check
import xentw.criterions.teachers.trainer  # noqa: F401
