"""Supply what `--tpu` expects of an older torch-xla: `xrt_world_size`, `get_ordinal` and memory in kilobytes."""

import math
from collections.abc import Callable
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "torch_xla.core.xla_model"


def install(xla_model: Any) -> bool:
    if hasattr(xla_model, "xrt_world_size"):
        return False
    xla_model.xrt_world_size = lambda: xla_model.runtime.world_size()
    xla_model.get_ordinal = lambda: xla_model.runtime.global_ordinal()

    @around(xla_model, "get_memory_info")
    def in_kilobytes(original: Callable[..., dict[str, float]], *args: Any, **kwargs: Any) -> dict[str, float]:
        if training.current_trainer() is None:
            return original(*args, **kwargs)
        try:
            memory = original(*args, **kwargs)
        except RuntimeError:  # Not every device reports its memory, and the trainer only logs it.
            return {"kb_free": math.nan, "kb_total": math.nan}
        total, used = memory["bytes_limit"], memory["bytes_used"]
        return {**memory, "kb_free": (total - used) / 1024, "kb_total": total / 1024}

    return True
