"""Resume on several ranks under torch's `weights_only` default, which stays on.

Rank 0 reads the checkpoint and sends it on with its config as an OmegaConf object and its tensors as placeholders. The
other ranks may unpickle neither.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from xentw.repairs.patching import around

TARGET = "fairseq.distributed.utils"


def install(distributed: ModuleType) -> bool:
    from omegaconf import OmegaConf

    torch.serialization.add_safe_globals([distributed._TensorPlaceholder])

    @around(distributed, "broadcast_object")
    def with_plain_config(original: Callable[..., Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(obj, dict) and OmegaConf.is_config(obj.get("cfg")):
            obj = {**obj, "cfg": OmegaConf.to_container(obj["cfg"], enum_to_str=True)}
        return original(obj, *args, **kwargs)

    return True
