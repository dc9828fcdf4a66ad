"""Start each `--multirun` job without the previous job's best score and patience.

fairseq keeps both as attributes of functions, and Hydra runs all jobs in one process. So a job that is worse than an
earlier one writes no `checkpoint_best.pt`, and stops early although it is still improving.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq_cli.train"


def install(train: ModuleType) -> bool:
    from hydra.core.hydra_config import HydraConfig

    # A job builds its trainer before it loads a checkpoint, so a resumed job still gets its own best score back.
    @around(train.Trainer, "__init__")
    def forget_previous_job(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if not HydraConfig.initialized():
            return
        vars(train.checkpoint_utils.save_checkpoint).pop("best", None)
        # Patience decides how long a job trains, and so changes its numbers.
        if hasattr(train.should_stop_early, "best") and training.applies(trainer, "each job has its own patience"):
            forget_patience(train)

    return True


def forget_patience(train: ModuleType) -> None:
    # fairseq restarts its count of validations without progress when there is no best score.
    vars(train.should_stop_early).pop("best", None)
