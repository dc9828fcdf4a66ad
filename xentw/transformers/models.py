"""What can be told about a model without calling it, whatever has wrapped it, and how to read its output."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

ModelOutput = Mapping[str, Any] | tuple[Any, ...] | Tensor
PLAIN_TENSORS = (Tensor, nn.Parameter)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module in whose forward the loss is computed: the one inside DDP, `torch.compile` and peft."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def pretrained_of(model: nn.Module) -> PreTrainedModel | None:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def config_of(model: nn.Module) -> PretrainedConfig | None:
    pretrained = pretrained_of(model)
    return None if pretrained is None else pretrained.config


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that scores a vocabulary. A classifier has none."""
    pretrained = pretrained_of(model)
    head = None if pretrained is None else pretrained.get_output_embeddings()
    return head if isinstance(head, nn.Module) else None


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either version, frees the module's parameters after its forward."""
    is_fsdp2 = hasattr(type(module), "reshard")
    is_fsdp1 = any(cls.__name__ == "FullyShardedDataParallel" for cls in type(module).__mro__)
    return is_fsdp2 or is_fsdp1


def named_arguments(model: nn.Module) -> list[str]:
    """The arguments that the model's forward names."""
    _self, *parameters = inspect.signature(type(unwrapped(model)).forward).parameters.values()
    collecting = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind not in collecting]


def without_arguments_of(other: nn.Module, batch: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The batch, less the arguments that are meant for `other`, and that `model` would refuse."""
    parameters = inspect.signature(type(unwrapped(model)).forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(batch)
    refused = set(named_arguments(other)) - set(parameters)
    return {name: value for name, value in batch.items() if name not in refused}


def void_labels(model: nn.Module) -> list[int]:
    """The labels that the model's config tells its loss to skip, such as 255 in segmentation."""
    settings = getattr(config_of(model), "__dict__", {})
    return [value for name, value in settings.items() if name.endswith("loss_ignore_index") and isinstance(value, int)]


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """Switch dropout and gradients off for a while."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # It may hold copies of the weights that have no gradient.
        for module, mode in modes.items():
            module.training = mode


def loss_of(output: ModelOutput) -> Tensor:
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, Tensor):
        loss = output
    else:
        loss, *_rest = output
    if loss is None or loss.numel() != 1:
        raise ValueError("the model returned no loss: the batch needs 'labels'")
    return loss


def zero_that_depends_on(tensor: Tensor) -> Tensor:
    """0, even beside an infinite number. Adding it makes backward pass through the tensor.

    DDP and FSDP hang their hooks on a model's output, so a result that went round the output would miss them.
    """
    return tensor.reshape(-1)[:0].sum()
