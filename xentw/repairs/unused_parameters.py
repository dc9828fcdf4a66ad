"""Let `--ddp-backend pytorch_ddp` train a transformer without `--find-unused-parameters`.

fairseq 0.12.2 gives each encoder layer a second copy of its weights, for inference. DDP waits for their gradients,
which never come.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from xentw.repairs.patching import around

TARGET = "fairseq.models.distributed_fairseq_model"

_COPIES = [f"{part}_{kind}" for part in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")]


def install(wrappers: ModuleType) -> bool:
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    if "fc1_weight" not in inspect.unwrap(TransformerEncoderLayerBase.__init__).__code__.co_names:
        return False

    @around(wrappers, "DistributedDataParallel")
    def ignoring_copies(original: Callable[..., Any], module: Any, **options: Any) -> Any:
        layers = [name for name, layer in module.named_modules() if isinstance(layer, TransformerEncoderLayerBase)]
        ignored = [f"{layer}.{copy}" for layer in layers for copy in _COPIES]
        ignored += getattr(module, "_ddp_params_and_buffers_to_ignore", [])
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
        return original(module, **options)

    return True
