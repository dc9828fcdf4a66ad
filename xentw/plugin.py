"""Importing this module repairs fairseq, and registers xentw's criterions and tasks with it."""

import fairseq  # noqa: F401  (whole, because a repair may use more of it than its target)

from _xentw_autoload import after_import
from xentw import repairs

repairs.apply(after_import, applied_by=__name__)

import xentw.checkpoints.registration  # noqa: E402
import xentw.criterions.registration  # noqa: E402
import xentw.tasks.translation  # noqa: E402, F401
