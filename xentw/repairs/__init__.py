"""Repairs of fairseq's faults on current Python, NumPy, torch and torch-xla.

A repair is a module of this package, named in `REPAIRS`, with:

- a docstring, whose first line `xentw doctor` prints;
- `TARGET`, the name of the module (of fairseq, fairseq_cli or torch_xla) that must be imported before it can act;
- `install(module) -> bool`, which patches, or returns False where the fault is absent.

It imports fairseq only inside functions. If it changes a training run's numbers, it asks `training.applies` first.
"""

import functools
import importlib
import warnings
from types import ModuleType

from _xentw_autoload import after_import

REPAIRS = (
    "user_dir",
    "safe_loading",
    "encoder_fast_path",
    "last_batch",
    "old_numpy",
    "mbart_task",
    "denoising_flags",
    "upsample_primary",
    "nan_detector",
    "stock_resume",
    "resume_batches",
    "atomic_checkpoints",
    "weights_digest",
    "dummy_batch",
    "cpu_ddp",
    "unused_parameters",
    "cpu_torchrun",
    "resume_broadcast",
    "xla_names",
    "xla_launch",
    "xla_loader",
    "xla_tied_weights",
    "hydra_base_layers",
    "hydra_errors",
    "hydra_job_state",
    "hydra_paths",
    "hydra_score",
)

_states: dict[str, str] = {}


def apply() -> None:
    """Install each repair as soon as its target has been imported. Calling it again does nothing."""
    import fairseq  # noqa: F401  (whole, because a repair may use more of it than its target)

    if _states:
        return
    _states.update(dict.fromkeys(REPAIRS, "target not imported"))
    after_import("fairseq.trainer", importlib.import_module(f"{__name__}.training").track_trainers)
    for name in REPAIRS:
        after_import(_repair(name).TARGET, functools.partial(_install, name))


def describe() -> dict[str, tuple[str, str]]:
    """Import every target, and return each repair's state ("active", "not needed", ...) and summary."""
    apply()
    for name in REPAIRS:
        try:
            importlib.import_module(_repair(name).TARGET)
        except ModuleNotFoundError:
            _states[name] = "not needed"
    return {name: (_states[name], (_repair(name).__doc__ or "").partition("\n")[0]) for name in REPAIRS}


def _repair(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _install(name: str, target: ModuleType) -> None:
    try:
        _states[name] = "active" if _repair(name).install(target) else "not needed"
    except Exception as error:  # A user's own fairseq may differ from the ones that we know.
        _states[name] = f"failed: {error!r}"
        warnings.warn(f"xentw could not apply its repair {name!r} to this fairseq: {error!r}", stacklevel=1)
