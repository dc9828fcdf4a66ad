"""Repairs of fairseq's faults on current Python, NumPy, torch and torch-xla, in a module for each subject.

Those modules import fairseq only inside functions, so that `xentw doctor` runs without it. A repair that changes a
training run's numbers asks `training.applies` first.
"""

import importlib

from _xentw_autoload import after_import
from xentw.repairs import checkpoints, data, distributed, hydra_jobs, models, training, user_dir, xla  # noqa: F401
from xentw.repairs.patching import REPAIRS, logger, skipped_names


def apply() -> None:
    """Install each repair that is new since the last call, as soon as its target has been imported."""
    import fairseq  # noqa: F401  (whole, because a repair may use more of it than its target)

    skipped = skipped_names()
    for name, repair in REPAIRS.items():
        if repair.state:
            continue
        if name in skipped or ("all" in skipped and not repair.is_feature):
            repair.state = "skipped: XENTW_SKIP_REPAIRS"
        else:
            repair.state = "waiting for its target"
            after_import(repair.target, repair.install)


def warn_of_unknown_names() -> None:
    known = ["all", *REPAIRS, *(part for repair in REPAIRS.values() for part in repair.parts)]
    for name in sorted(skipped_names().difference(known)):
        logger.warning("XENTW_SKIP_REPAIRS: there is no repair %r; the names are %s", name, ", ".join(known))


def describe() -> dict[str, tuple[str, str]]:
    """Import every target, and return each repair's state ("active", "not needed", ...) and summary."""
    apply()
    for repair in REPAIRS.values():
        try:
            if repair.state.startswith("waiting"):
                importlib.import_module(repair.target)
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and f"{repair.target}.".startswith(f"{error.name}.")
            repair.state = "not needed" if is_absent else f"failed: `import {repair.target}` raises {error!r}"
    return {name: (repair.state, (repair.patches.__doc__ or "").partition("\n")[0]) for name, repair in REPAIRS.items()}
