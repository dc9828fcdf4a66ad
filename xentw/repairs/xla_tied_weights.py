"""Keep shared embeddings shared under `--tpu` on several devices.

Moving a model to XLA gives each use of a shared parameter its own copy. The trainer ties them again, but with several
devices it does so before the move.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.trainer"


def install(trainer_module: ModuleType) -> bool:
    if trainer_module.utils.xm is None:
        return False

    @around(trainer_module.Trainer, "__init__")
    def move_then_tie(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if not (trainer.tpu and trainer.use_distributed_wrapper):
            return
        model = trainer.get_model()
        shared = trainer_module._catalog_shared_params(model)
        if shared and training.applies(trainer, "shared parameters stay shared on the XLA device"):
            model.to(trainer.device)
            for first, *others in shared:
                for path in others:
                    trainer_module._set_module_by_path(model, path, model.get_parameter(first))

    return True
