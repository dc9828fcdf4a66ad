"""Read `train1` and later parts at the default `--upsample-primary`, which is -1 and means once."""

from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.tasks.translation"


def install(module: ModuleType) -> bool:
    @around(module.TranslationTask, "__init__")
    def once(original: Any, task: Any, *args: Any, **kwargs: Any) -> None:
        original(task, *args, **kwargs)
        if getattr(task.cfg, "upsample_primary", None) == -1:
            task.cfg.upsample_primary = 1

    return True
