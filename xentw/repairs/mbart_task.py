"""Give mBART's task the `args` that it reads, which its parent class now calls `cfg`."""

from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.tasks.translation_from_pretrained_bart"


def install(module: ModuleType) -> bool:
    @around(module.TranslationFromPretrainedBARTTask, "__init__")
    def keep_args(original: Any, task: Any, *args: Any, **kwargs: Any) -> None:
        original(task, *args, **kwargs)
        if not hasattr(task, "args"):
            task.args = task.cfg

    return True
