"""One teacher on all ranks.

With FSDP's `cpu_ram_efficient_loading`, transformers reads a model's weights on the first rank of a machine alone. The
others get zeros or nothing, to be filled when FSDP shards the model. It never shards the teacher.
"""

import itertools
import os

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import nn

from xentw.transformers.logits import PLAIN_TENSORS
from xentw.transformers.models import is_sharded


def is_unloaded(model: nn.Module) -> bool:
    """Whether the model's parameters are all zeros, or were never read."""
    if any(is_sharded(module) for module in model.modules()) or getattr(model, "hf_device_map", None):
        return False  # Its weights are elsewhere on purpose.
    parameters = list(model.parameters())
    are_whole = all(type(parameter) in PLAIN_TENSORS and parameter.numel() for parameter in parameters)
    return bool(parameters) and are_whole and all(parameter.is_meta or not parameter.any() for parameter in parameters)


def copy_from_first_rank(teacher: nn.Module, accelerator: Accelerator) -> None:
    """If some rank may lack the teacher's weights, give every rank those of rank 0. All ranks must call this."""
    if accelerator.num_processes == 1 or any(is_sharded(module) for module in teacher.modules()):
        return
    saves_memory = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true", "yes")
    may_lack_them = torch.tensor([int(saves_memory or is_unloaded(teacher))], device=accelerator.device)
    if not accelerator.gather(may_lack_them).any():
        return
    if any(parameter.is_meta for parameter in teacher.parameters()):
        if accelerator.is_local_main_process:
            raise ValueError("some of the teacher's weights are not in memory: load it without a device_map")
        teacher.to_empty(device="cpu")
    # `to_empty` unties weights, so a tied one is sent under each of its names.
    parameters = teacher.named_parameters(remove_duplicate=False)
    buffers = teacher.named_buffers(remove_duplicate=False)
    with torch.no_grad():
        for _name, tensor in itertools.chain(parameters, buffers):
            if type(tensor) in PLAIN_TENSORS:  # Quantised weights are read on every rank.
                tensor.copy_(broadcast(tensor.detach().to(accelerator.device).contiguous()))
