"""A student with adapters, taught by its own base.

peft puts the adapters into the base model itself, so the base is the student until they are switched off.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def peft_model_of(model: nn.Module) -> Any:
    """peft's `PeftModel`, or None. peft need not be installed."""
    return next((module for module in model.modules() if hasattr(type(module), "disable_adapter")), None)


def has_adapters(model: nn.Module) -> bool:
    """Whether it has any, from peft's `get_peft_model` or from transformers' `add_adapter`."""
    return peft_model_of(model) is not None or bool(_active_layers(model))


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    peft_model = peft_model_of(model)
    with ExitStack() as undo:
        # Switching an adapter on again would also thaw the parts of it that the user has frozen.
        undo.callback(_freeze, [parameter for parameter in model.parameters() if not parameter.requires_grad])
        if peft_model is not None:
            undo.enter_context(peft_model.disable_adapter())
        else:
            # transformers' own `enable_adapters` would leave the `modules_to_save` switched off.
            for layer in _active_layers(model):
                layer.enable_adapters(False)
                undo.callback(layer.enable_adapters, True)
        yield


def _active_layers(model: nn.Module) -> list[Any]:
    """peft's layers whose adapters are switched on."""
    return [module for module in model.modules() if getattr(module, "disable_adapters", None) is False]


def _freeze(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)
