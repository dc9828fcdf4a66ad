"""One teacher on all ranks.

With FSDP's `cpu_ram_efficient_loading`, transformers reads a model's weights on the first rank of a machine alone, to
be sent to the others when FSDP shards the model. It never shards the teacher. What the other ranks hold depends on the
version: zeros, meta tensors, or whatever was in memory. The last cannot be recognised, so the weights are always sent.
"""

import itertools

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import nn

from xentw.transformers.logits import PLAIN_TENSORS
from xentw.transformers.models import is_sharded, pretrained_of


def is_unloaded(model: nn.Module) -> bool:
    """Whether the model's parameters are all zeros, or were never read."""
    parameters = list(model.parameters())
    if not parameters or not _is_whole(model):
        return False
    return all(parameter.is_meta or not parameter.any() for parameter in parameters)


def copy_from_first_rank(teacher: nn.Module, accelerator: Accelerator) -> None:
    """Give every rank the teacher of rank 0, as DDP does the student. All ranks must call this."""
    if accelerator.num_processes == 1 or not _is_whole(teacher):
        return
    if any(parameter.is_meta for parameter in teacher.parameters()):
        if accelerator.is_main_process:
            raise ValueError("the teacher's weights are not in memory: load it with from_pretrained")
        teacher.to_empty(device="cpu")
    # `to_empty` unties weights, so a tied one is sent under each of its names.
    parameters = teacher.named_parameters(remove_duplicate=False)
    buffers = teacher.named_buffers(remove_duplicate=False)
    with torch.no_grad():
        for _name, tensor in itertools.chain(parameters, buffers):
            tensor.copy_(broadcast(tensor.detach().to(accelerator.device).contiguous()))


def _is_whole(model: nn.Module) -> bool:
    """Whether a rank is meant to hold all of it as ordinary tensors: not sharded, quantised or spread over devices."""
    pretrained = pretrained_of(model)
    is_spread = bool(getattr(pretrained, "hf_device_map", None)) or (getattr(pretrained, "tp_size", None) or 1) > 1
    if is_spread or any(is_sharded(module) for module in model.modules()):
        return False
    # DeepSpeed's stage 3 leaves empty parameters behind.
    return all(type(parameter) in PLAIN_TENSORS and parameter.numel() > 0 for parameter in model.parameters())
