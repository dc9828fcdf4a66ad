"""Let `--ddp-backend pytorch_ddp` run on CPU, where torch refuses the `device_ids` that fairseq always passes."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from xentw.repairs.patching import around

TARGET = "fairseq.models.distributed_fairseq_model"


def install(wrappers: ModuleType) -> bool:
    @around(wrappers, "DistributedDataParallel")
    def without_device_ids(original: Callable[..., Any], module: torch.nn.Module, **options: Any) -> Any:
        if all(parameter.is_cpu for parameter in module.parameters()):
            options.update(device_ids=None, output_device=None)
        return original(module, **options)

    return True
