"""Find a Hydra job's inputs from the folder where the command was typed, although the job runs in its own."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq_cli.hydra_train"

# Each key that names an input, and the value of it that is a keyword and not a path.
_INPUTS = {
    "task.data": None,
    "criterion.class_weights": None,
    "criterion.smoothing_prior": "unigram",
    "checkpoint.finetune_from_model": None,
    "checkpoint.restore_file": "checkpoint_last.pt",
    "common.user_dir": None,
}


def install(hydra_train: ModuleType) -> bool:
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    @around(hydra_train, "_hydra_main")
    def anchor_inputs(original: Callable[..., float], cfg: Any, **kwargs: Any) -> float:
        if HydraConfig.initialized():
            launch_folder = Path(HydraConfig.get().runtime.cwd)
            for key, keyword in _INPUTS.items():
                value = OmegaConf.select(cfg, key)
                if isinstance(value, str) and value != keyword:
                    paths = value.split(os.pathsep) if key == "task.data" else [value]  # Shards.
                    anchored = os.pathsep.join(_anchored(path, launch_folder) for path in paths)
                    if anchored != value:
                        OmegaConf.update(cfg, key, anchored, merge=False)
        return original(cfg, **kwargs)

    return True


def _anchored(path: str, launch_folder: Path) -> str:
    """A path that already works from the job's folder keeps its meaning."""
    return str(launch_folder / path) if not Path(path).exists() and (launch_folder / path).exists() else path
