"""Let the denoising tasks declare `--max-source-positions` after the model has."""

from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.tasks.denoising"


def install(module: ModuleType) -> bool:
    if "add_args" not in vars(module.DenoisingTask):
        return False

    @around(module.DenoisingTask, "add_args")
    def override_the_models(original: Any, parser: Any, *args: Any, **kwargs: Any) -> None:
        group = getattr(parser, "_optionals", parser)
        handler, group.conflict_handler = group.conflict_handler, "resolve"
        original(parser, *args, **kwargs)
        group.conflict_handler = handler

    return True
