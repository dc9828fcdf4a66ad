"""Carry a checkpoint between fairseq 0.12.2 and later versions, optimizer and all.

In 0.12.2 each layer of a transformer's encoder has eight more parameters. They are copies of its weights for
a fused path, which get no gradient and are made anew on loading. But they have places in the optimizer's state.
"""

import logging
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any

import torch
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from fairseq.trainer import Trainer
from omegaconf import DictConfig, open_dict
from torch import Tensor, nn

from xentw.checkpoints.format import State
from xentw.repairs.distributed import ENCODER_COPIES
from xentw.repairs.patching import Call, Patches, around, repair, step

logger = logging.getLogger("xentw")

# In the order of `parameters()`: each copy's name, and the linear layers that it is made from.
_SOURCES = {
    "in_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out_proj": ("self_attn.out_proj",),
    "fc1": ("fc1",),
    "fc2": ("fc2",),
}


@dataclass(frozen=True, kw_only=True)
class Place:
    """A parameter's place in the optimizer of fairseq 0.12.2."""

    size: int
    is_copy: bool


@repair("fairseq.trainer")
def encoder_copies(_: ModuleType) -> Patches:
    """Load a transformer of fairseq 0.12.2 on a later fairseq."""

    def without_copies(call: Call, self: nn.Module, state_dict: dict[str, Tensor], prefix: str) -> None:
        for name in ENCODER_COPIES:
            if not hasattr(self, name):
                state_dict.pop(prefix + name, None)
        call()

    yield around(TransformerEncoderLayerBase, "_load_from_state_dict", without_copies)


@step
def later_task_options(state: State) -> None:
    """Load a checkpoint whose task has options that this fairseq lacks, as long as they were off."""
    task = state["cfg"].get("task") if state.get("cfg") else None
    if not isinstance(task, DictConfig) or task.get("_name") not in TASK_DATACLASS_REGISTRY:
        return
    known = {field.name for field in fields(TASK_DATACLASS_REGISTRY[task._name])}
    with open_dict(task):
        for key in set(task) - known:
            if task[key] is None or task[key] is False:
                del task[key]


def fit_optimizer(state: State, trainer: Trainer) -> None:
    """Rearrange the optimizer's part of `state`, if only one of its model and the trainer's has the copies."""
    model = trainer.get_model()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, TransformerEncoderLayerBase)}
    has_copies = any(hasattr(layer, "fc1_weight") for layer in layers.values())
    had_copies = any(f"{name}.fc1_weight" in state["model"] for name in layers)
    if had_copies != has_copies and state.get("last_optimizer_state") and not trainer.is_fsdp:
        logger.info("fitting the optimizer's state to the encoder layers of this fairseq")
        places = _places(nn.ModuleList([model, trainer.get_criterion()]))
        rearrange(state["last_optimizer_state"], places, had_copies=had_copies)


def _places(model: nn.Module) -> list[Place]:
    places = []
    seen = set()
    for module in model.modules():
        is_layer = isinstance(module, TransformerEncoderLayerBase)
        if is_layer and module.get_parameter("fc1.weight").requires_grad:
            for sources in _SOURCES.values():
                for kind in ("weight", "bias"):
                    size = sum(module.get_parameter(f"{source}.{kind}").numel() for source in sources)
                    places.append(Place(size=size, is_copy=True))
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and id(parameter) not in seen and not (is_layer and name in ENCODER_COPIES):
                seen.add(id(parameter))
                places.append(Place(size=parameter.numel(), is_copy=False))
    return places


def rearrange(optimizer: dict[str, Any], places: list[Place], *, had_copies: bool) -> None:
    """Take the copies out of an optimizer's state dictionary if it `had_copies`, or else make room for them.

    >>> places = [Place(size=2, is_copy=False), Place(size=1, is_copy=True), Place(size=1, is_copy=False)]
    >>> flat = {"param_groups": [{"params": [0]}], "state": {0: {"exp_avg": torch.tensor([1.0, 2, 3])}}}
    >>> rearrange(flat, places, had_copies=False)
    >>> flat["state"][0]["exp_avg"]
    tensor([1., 2., 0., 3.])
    """
    groups = optimizer.get("param_groups", [])
    saved_places = [place for place in places if had_copies or not place.is_copy]
    if len(groups) != 1 or len(groups[0]["params"]) not in (1, len(saved_places)):
        raise ValueError(
            "this checkpoint is from a fairseq whose encoder layers have other parameters, and its optimizer's state "
            "cannot be fitted to these: add --reset-optimizer, or resume with the fairseq that wrote it"
        )
    (group,) = groups

    if len(group["params"]) == 1:  # --fp16 joins all parameters into one vector
        is_own = torch.cat([torch.full((place.size,), not place.is_copy) for place in places])
        for moments in optimizer["state"].values():
            for name, value in moments.items():
                if isinstance(value, Tensor) and value.dim() == 1:
                    spread = value.new_zeros(len(is_own)).masked_scatter_(is_own, value)
                    moments[name] = value[is_own] if had_copies else spread
        return

    new_places = [place for place in places if not (had_copies and place.is_copy)]
    old_keys = [key for key, place in zip(group["params"], saved_places, strict=True) if not place.is_copy]
    new_keys = [key for key, place in enumerate(new_places) if not place.is_copy]
    moments_of = optimizer["state"]
    optimizer["state"] = {
        new: moments_of[old] for old, new in zip(old_keys, new_keys, strict=True) if old in moments_of
    }
    group["params"] = list(range(len(new_places)))
