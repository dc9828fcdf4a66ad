"""A student with adapters, taught by its own base.

peft puts the adapters into the base model itself, so the base is the student until they are switched off.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from xentw.transformers.models import unwrapped

# The values of LoRA's `init_lora_weights` that leave the base as it is. PiSSA, OLoRA and others move weight out of it.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def check_base_can_teach(student: nn.Module, teacher: nn.Module) -> None:
    """Raise unless switching the student's adapters off gives the base as it was loaded."""
    if _peft_model_of(student) is None and not active_layers(student):
        raise ValueError("the teacher is the student itself: to distil from its present weights, pass a deepcopy of it")
    if _peft_model_of(teacher) not in (None, _peft_model_of(student)):
        raise ValueError("the teacher and the student are adapters on one base: load a second base for the teacher")
    for config in getattr(unwrapped(student), "peft_config", {}).values():
        for name, harmless in (("init_lora_weights", _KEEP_THE_BASE), ("bias", ("none",))):
            if hasattr(config, name) and getattr(config, name) not in harmless:
                raise ValueError(
                    f"adapters with {name}={getattr(config, name)!r} change the base's own weights, so it cannot "
                    "teach: load a second base for the teacher"
                )


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Switch off the adapters of peft's `get_peft_model`, or of transformers' `add_adapter`, for a while."""
    peft_model = _peft_model_of(model)
    with ExitStack() as undo:
        # Switching an adapter on again would also thaw the parts of it that the user has frozen.
        for parameter in model.parameters():
            if not parameter.requires_grad:
                undo.callback(parameter.requires_grad_, False)
        if peft_model is not None:
            undo.enter_context(peft_model.disable_adapter())
        else:
            # transformers' own `enable_adapters` would leave the `modules_to_save` switched off.
            for layer in active_layers(model):
                layer.enable_adapters(False)
                undo.callback(layer.enable_adapters, True)
        yield


def active_layers(model: nn.Module) -> list[Any]:
    """peft's layers whose adapters are switched on."""
    return [module for module in model.modules() if getattr(module, "disable_adapters", None) is False]


def _peft_model_of(model: nn.Module) -> Any:
    """peft's `PeftModel`, or None. peft need not be installed."""
    return next((module for module in model.modules() if hasattr(type(module), "disable_adapter")), None)
