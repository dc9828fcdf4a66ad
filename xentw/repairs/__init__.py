"""Repairs of fairseq's faults on current Python, NumPy, torch and torch-xla, in a module for each subject.

They act on every run, whatever its criterion. One that changes a run's numbers logs that with `Repair.announce`. The
modules import fairseq only inside functions, so that `xentw doctor` runs without it.
"""

from xentw.repairs import (  # noqa: F401
    checkpoints,
    data,
    distributed,
    guards,
    hydra_jobs,
    launching,
    models,
    validating,
    xla,
)
from xentw.repairs.patching import REPAIRS, apply

__all__ = ["REPAIRS", "apply"]
