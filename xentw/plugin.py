"""Importing this module repairs fairseq, and registers xentw's criterions and tasks with it."""

from xentw import repairs

repairs.apply()

import xentw.criterions.alignment  # noqa: E402
import xentw.criterions.distillation  # noqa: E402
import xentw.criterions.label_smoothed  # noqa: E402
import xentw.criterions.rdrop  # noqa: E402
import xentw.criterions.resuming  # noqa: E402
import xentw.criterions.sentence_prediction  # noqa: E402
import xentw.criterions.task_check  # noqa: E402
import xentw.criterions.xla_logs  # noqa: E402
import xentw.tasks.translation  # noqa: E402, F401

repairs.apply()  # What the criterions add to the trainer goes through the same mechanism.
repairs.warn_of_unknown_names()
