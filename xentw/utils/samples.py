"""Tensors inside nested batches."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import TypeVar, cast

import torch

Sample = TypeVar("Sample")


def apply_to_sample(f: Callable[[torch.Tensor], object], sample: Sample) -> Sample:
    """A copy of `sample` with `f(tensor)` in place of each tensor.

    Args:
        f: called once for each tensor, of whatever shape.
        sample: tensors within mappings, lists, tuples, named tuples, sets and dataclasses. Each container keeps its
            type and its attributes, such as a state dict's `_metadata`. Other values pass through. It is not changed.

    Example:
        >>> apply_to_sample(torch.neg, {"target": (torch.tensor(2), "text"), "links": []})
        {'target': (tensor(-2), 'text'), 'links': []}
    """
    return cast(Sample, _apply(f, sample))


def move_to_device(sample: Sample, device: torch.device | str | int, non_blocking: bool = False) -> Sample:
    """A copy of `sample` with every tensor on `device`, in its own shape and dtype.

    Args:
        sample: as in `apply_to_sample`.
        device: a device, its name, or the number of a GPU.
        non_blocking: as in `Tensor.to`.

    Example:
        >>> moved = move_to_device({"tokens": torch.tensor([7, 2]), "ntokens": 2}, "meta")
        >>> moved["tokens"].device, moved["ntokens"]
        (device(type='meta'), 2)
    """
    return apply_to_sample(lambda tensor: tensor.to(device, non_blocking=non_blocking), sample)


def strip_pad(tensor: torch.Tensor, pad: int) -> torch.Tensor:
    """The elements that are not `pad`, as a vector.

    Args:
        tensor: indices, of any shape.
        pad: the index of padding.

    Example:
        >>> strip_pad(torch.tensor([1, 1, 7, 2]), pad=1)
        tensor([7, 2])
    """
    return tensor.masked_select(tensor != pad)


def _apply(f: Callable[[torch.Tensor], object], sample: object) -> object:
    if isinstance(sample, torch.Tensor):
        return f(sample)
    if isinstance(sample, Mapping):
        return _with_items(sample, {key: _apply(f, value) for key, value in sample.items()})
    if isinstance(sample, list):
        copied = copy.copy(sample)
        copied[:] = [_apply(f, value) for value in sample]
        return copied
    if isinstance(sample, tuple | set | frozenset):
        # A named tuple's constructor takes separate arguments, which a subclass may have changed.
        from_values = getattr(type(sample), "_make", type(sample))
        return from_values([_apply(f, value) for value in sample])
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        # Not `dataclasses.replace`: that runs `__post_init__` again, and refuses fields with `init=False`.
        instance = copy.copy(sample)
        for field in dataclasses.fields(sample):
            if hasattr(sample, field.name):
                object.__setattr__(instance, field.name, _apply(f, getattr(sample, field.name)))
        return instance
    return sample


def _with_items(mapping: Mapping[object, object], items: dict[object, object]) -> Mapping[object, object]:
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
