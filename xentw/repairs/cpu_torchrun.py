"""Start under torchrun on a machine without GPUs, where some fairseq versions divide by the number of GPUs.

Those versions also ignore torchrun when `--distributed-world-size` is 1, its default on CPU. That gets a warning.
"""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.distributed.utils"

_VARIABLES = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}


def install(distributed: ModuleType) -> bool:
    if "device_count" not in distributed._infer_torch_distributed_launch_init.__code__.co_names:
        return False

    @around(distributed, "infer_init_method")
    def read_environment(original: Callable[..., None], cfg: Any, *args: Any, **kwargs: Any) -> None:
        if cfg.distributed_init_method is None and not cfg.tpu and os.environ.keys() >= _VARIABLES:
            world_size = int(os.environ["WORLD_SIZE"])
            if cfg.distributed_world_size == 1 and world_size > 1:
                training.logger.warning(
                    "each of torchrun's processes is running alone: add --distributed-world-size %d", world_size
                )
            elif cfg.distributed_world_size > 1 and torch.cuda.device_count() == 0:
                cfg.distributed_init_method = "env://"
                cfg.distributed_world_size = world_size
                cfg.distributed_rank = int(os.environ["RANK"])
                cfg.distributed_no_spawn = True
        original(cfg, *args, **kwargs)

    return True
