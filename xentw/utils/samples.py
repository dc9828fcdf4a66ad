"""Tensors inside nested batches."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def apply_to_sample(f: Callable[[torch.Tensor], Any], sample: Any) -> Any:
    """A copy of `sample` with `f(tensor)` in place of each tensor.

    Goes through mappings, lists, tuples, named tuples, sets and dataclasses. Each keeps its type, and its attributes
    (such as a state dict's `_metadata`). Any other value passes through. `sample` is not changed.

    >>> apply_to_sample(torch.neg, {"target": (torch.tensor(2), "text"), "links": []})
    {'target': (tensor(-2), 'text'), 'links': []}
    """
    if isinstance(sample, torch.Tensor):
        return f(sample)
    if isinstance(sample, Mapping):
        return _with_items(sample, {key: apply_to_sample(f, value) for key, value in sample.items()})
    if isinstance(sample, (list, tuple, set, frozenset)):
        values = [apply_to_sample(f, value) for value in sample]
        if isinstance(sample, list):
            result = copy.copy(sample)
            result[:] = values
            return result
        # A named tuple's constructor takes separate arguments, which a subclass may have changed.
        return getattr(type(sample), "_make", type(sample))(values)
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        # Not `dataclasses.replace`: that runs `__post_init__` again, and refuses fields with `init=False`.
        instance = copy.copy(sample)
        for field in dataclasses.fields(sample):
            if hasattr(sample, field.name):
                object.__setattr__(instance, field.name, apply_to_sample(f, getattr(sample, field.name)))
        return instance
    return sample


def move_to_device(sample: Any, device: torch.device | str | int, non_blocking: bool = False) -> Any:
    """A copy of `sample` with every tensor on `device`, in its own dtype. See `apply_to_sample`."""
    return apply_to_sample(lambda tensor: tensor.to(device, non_blocking=non_blocking), sample)


def strip_pad(tensor: torch.Tensor, pad: int) -> torch.Tensor:
    """The elements that are not `pad`, as a vector.

    >>> strip_pad(torch.tensor([1, 1, 7, 2]), pad=1)
    tensor([7, 2])
    """
    return tensor.masked_select(tensor != pad)


def _with_items(mapping: Mapping, items: dict) -> Mapping:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)  # type: ignore[call-arg]
    # A shallow copy of a mapping that wraps a dict shares that dict, unless its class knows how to copy itself.
    if isinstance(mapping, dict) or hasattr(mapping, "__copy__"):
        result = copy.copy(mapping)
    else:
        result = copy.deepcopy(mapping, memo={id(value): value for value in mapping.values()})
    for key, value in items.items():
        result[key] = value
    return result
