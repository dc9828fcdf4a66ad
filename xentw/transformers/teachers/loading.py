"""Getting a teacher and its tokenizer into memory, on every rank."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import broadcast
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase

from xentw.transformers.models import PLAIN_TENSORS, is_sharded, pretrained_of

ModelOrName = nn.Module | str | os.PathLike


def loaded_teacher(teacher: ModelOrName) -> nn.Module:
    """The model itself, or the one of that name or folder, in float32 as TRL loads a model."""
    if isinstance(teacher, nn.Module):
        return teacher
    if not isinstance(teacher, (str, os.PathLike)):
        raise TypeError(f"teacher must be a model or its name, not {type(teacher).__name__}")
    name = os.fspath(teacher)
    classes = [cls for cls in AutoConfig.from_pretrained(name).architectures or [] if hasattr(transformers, cls)]
    if not classes:
        raise ValueError(f"the config of {name} names no class of transformers: load the teacher yourself")
    return getattr(transformers, classes[0]).from_pretrained(name, dtype=torch.float32)


def tokenizer_beside(config: PretrainedConfig | None, *, download: bool = False) -> PreTrainedTokenizerBase | None:
    """The tokenizer in the folder that a model was loaded from, or among its repository's files in the cache."""
    name = "" if config is None else config.name_or_path
    if not name:
        return None
    with suppress(OSError, ValueError, ImportError):
        folder = Path(name)
        if not folder.is_dir():
            cached = try_to_load_from_cache(name, "config.json")
            if not isinstance(cached, str):  # The name of a folder that is gone is not sent to the hub.
                return None
            if download:
                AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            folder = Path(cached).parent
        # From a config alone, transformers would make up a tokenizer with no words in it.
        if (folder / "tokenizer.json").exists() or (folder / "tokenizer_config.json").exists():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return None


def check_is_loaded(teacher: nn.Module) -> None:
    """Raise if the teacher's parameters are all zeros, or were never read."""
    parameters = list(teacher.parameters())
    if parameters and _is_whole(teacher) and all(parameter.is_meta or not parameter.any() for parameter in parameters):
        raise ValueError(
            "the teacher's weights are all zeros or were never read, as on all ranks but the first under FSDP's "
            "cpu_ram_efficient_loading: load the teacher while FSDP_CPU_RAM_EFFICIENT_LOADING is False"
        )


def copy_from_first_rank(teacher: nn.Module, accelerator: Accelerator) -> None:
    """Give every rank the teacher of rank 0, as DDP does the student. All ranks must call this.

    With FSDP's `cpu_ram_efficient_loading`, transformers reads weights on a machine's first rank alone. The others hold
    zeros, meta tensors or whatever was in memory. The last cannot be recognised, so the weights are always sent.
    """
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
