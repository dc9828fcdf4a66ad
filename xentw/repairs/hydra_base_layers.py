"""Let a Hydra job save and load checkpoints when its model config does not mention `base_layers`.

The trainer asks `getattr(cfg.model, "base_layers", 0) > 0`, and OmegaConf 2.0 answers None for a missing key.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.trainer"


def install(trainer_module: ModuleType) -> bool:
    from omegaconf import DictConfig, open_dict

    if getattr(DictConfig({}), "base_layers", 0) is not None:
        return False

    @around(trainer_module.Trainer, "__init__")
    def supply_default(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        model = trainer.cfg.model
        if isinstance(model, DictConfig) and getattr(model, "base_layers", 0) is None:
            with open_dict(model):
                model.base_layers = 0

    return True
