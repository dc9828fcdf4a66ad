"""Importing this module repairs fairseq, and registers xentw's criterions and tasks with it."""

from xentw import repairs

repairs.apply()

import xentw.checkpoints.resuming  # noqa: E402
import xentw.criterions.label_smoothed_xent_w  # noqa: E402
import xentw.criterions.label_smoothed_xent_w_with_alignment  # noqa: E402
import xentw.criterions.label_smoothed_xent_w_with_distillation  # noqa: E402
import xentw.criterions.label_smoothed_xent_w_with_rdrop  # noqa: E402
import xentw.criterions.reports.xla_logs  # noqa: E402
import xentw.criterions.sentence_prediction_xent_w  # noqa: E402
import xentw.criterions.task_check  # noqa: E402
import xentw.tasks.translation  # noqa: E402, F401

repairs.apply()  # What the criterions add to the trainer goes through the same mechanism.
repairs.warn_of_unknown_names()
