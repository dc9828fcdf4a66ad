"""Checks of the values in a call's tensors. Where they may not be read, a bad value makes the loss NaN instead."""

import math

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.options import Options
from xentw.kernels.interface import SAVED_EXCESS, SAVED_PADDING


def check_values(call: Call, loss: Tensor | None) -> None:
    """Raise for a bad weight, target or saved teacher. A `loss` without NaN proves the last two sound."""
    check_class_values(call, call.loss_dtype)
    ignore_index = call.ignore_index
    is_soft = call.target.dim() > 1
    kept = torch.ones(len(call.target), dtype=torch.bool, device=call.target.device)
    if ignore_index is not None and not is_soft:
        kept = call.target != ignore_index

    weight = call.position_weight
    if weight is not None and (at := _first(kept & (weight < 0))) is not None:
        raise ValueError(f"position_weight must be at least 0, not {weight[at].item()} at position {at}")
    if loss is not None and not math.isnan(loss.sum().item()):
        return
    classes = call.all_classes
    if call.chosen is not None:
        _check_classes("class", call.chosen, classes, ignore_index)
    elif not is_soft:
        _check_classes("target", call.target[:, None], classes, ignore_index)
    if call.top_classes is not None and call.top_log_probs is not None:
        for fault, is_broken in faults_of(call.top_classes, call.top_log_probs, classes).items():
            if (at := _first(kept & is_broken)) is not None:
                raise ValueError(f"the TopK at position {at} {fault}")


def check_class_values(options: Options, dtype: torch.dtype = torch.float64) -> None:
    """`dtype` is the one that they will be used in."""
    for name, vector in (("weight", options.weight), ("smoothing_prior", options.smoothing_prior)):
        if vector is None or not vector.is_cpu:
            continue
        if (index := _first(~(vector.isfinite() & (vector >= 0)))) is not None:
            raise ValueError(f"{name}[{index}] must be finite and at least 0, not {vector[index].item()}")
        check_range(name, vector, dtype)
    prior = options.smoothing_prior
    if prior is not None and prior.is_cpu and prior.nonzero()[:2, 0].tolist() in ([], [options.ignore_index]):
        raise ValueError("smoothing_prior has no mass on any class but ignore_index")


def check_range(name: str, weights: Tensor, dtype: torch.dtype) -> None:
    """Raise if float64 weights would turn into infinity in `dtype`, or all into 0."""
    if weights.dtype != torch.float64 or dtype == torch.float64 or not weights.is_cpu or not weights.numel():
        return
    largest = weights.detach().nan_to_num(nan=0, posinf=0).max().item()
    if largest > torch.finfo(dtype).max or 0 < largest < torch.finfo(dtype).tiny:
        raise ValueError(f"the largest of {name} is {largest}, which float32 cannot hold: scale them all towards 1")


def faults_of(saved: Tensor, log_probs: Tensor, classes: int) -> dict[str, Tensor]:
    """For each fault that a teacher's `saved` classes and their `log_probs` can have, the positions that have it."""
    present = ~(log_probs <= SAVED_PADDING)
    outside = (saved < 0) | (saved >= classes)
    distinct_padding = -1 - torch.arange(present.shape[1], device=present.device)
    ordered = torch.where(present, saved, distinct_padding).sort(1).values
    return {
        f"has a class outside [0, {classes})": (present & outside).any(1),
        "has a class twice": (ordered[:, 1:] == ordered[:, :-1]).any(1),
        "has probabilities that add up to more than 1: log_probs must be normalised over all classes": (
            log_probs.exp().sum(1) > 1 + SAVED_EXCESS
        ),
    }


def _check_classes(noun: str, entries: Tensor, classes: int, ignore_index: int | None) -> None:
    is_bad = (entries < 0) | (entries >= classes)
    if ignore_index is not None:
        is_bad &= entries != ignore_index
    if (at := _first(is_bad.any(1))) is not None:
        raise ValueError(
            f"{noun} {entries[at][is_bad[at]][0].item()} at position {at} is neither a class in [0, {classes}) nor "
            f"ignore_index ({ignore_index})"
        )


def _first(mask: Tensor) -> int | None:
    return int(mask.nonzero()[0]) if mask.any() else None
