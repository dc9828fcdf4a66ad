"""Targets and weights as flat vectors of one number a position, and the reduction of such vectors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.kernels.tracing import is_traced
from xentw.losses.formula import Formula, build_formula, weigh
from xentw.losses.options import LossOptions, check_tensor


class Positions(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # the target as the kernels take it
    formula: Formula
    position_weight: Tensor | None  # 0 at ignored positions
    weight: Tensor  # position_weight * w[y]: its sum is the mean's divisor


class Outcome(NamedTuple):
    """A loss, and what the same pass learned. All but `loss` have the target's shape and are 0 where it is ignored."""

    loss: Tensor
    nll: Tensor  # neither weighted nor smoothed
    weight: Tensor
    best: Tensor | None  # the class with the highest score, if asked for


class LossOutput(NamedTuple):
    """A loss, and for each position its nll, its weight and, if asked for, the class with the highest score."""

    loss: Tensor
    nll: Tensor
    weight: Tensor
    prediction: Tensor | None


def is_soft(target: Tensor, scores_shape: tuple[int, ...], dim: int) -> bool:
    """Whether `target` holds distributions rather than indices. Raise if it fits the scores as neither."""
    check_tensor("target", target)
    shape, index_shape = tuple(target.shape), scores_shape[:dim] + scores_shape[dim + 1 :]
    if scores_shape[dim] == 0:
        raise ValueError(f"there must be at least one class, but the scores have shape {scores_shape}")
    soft = target.is_floating_point()
    not_numbers = target.dtype == torch.bool or target.is_complex()
    if not_numbers or shape != (scores_shape if soft else index_shape):
        error = TypeError if not_numbers or (soft and shape == index_shape) else ValueError
        raise error(
            f"for scores of shape {scores_shape} with classes on axis {dim}, target must be integers of shape "
            f"{index_shape} or floating-point shares of shape {scores_shape}, not {target.dtype} of shape {shape}"
        )
    return soft


def check_same_device(**tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        raise ValueError("expected one device, but " + ", ".join(f"{name} is on {on}" for name, on in devices.items()))


def class_weight_vector(options: LossOptions, classes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    for name, vector in (("weight", options.weight), ("smoothing_prior", options.smoothing_prior)):
        if vector is not None and vector.shape[0] != classes:
            raise ValueError(f"{name} must have one number for each of {classes} classes, not {vector.shape[0]}")
    if options.weight is None:
        return torch.ones(classes, dtype=dtype, device=device)
    return options.weight.detach().to(device, dtype)


def flat_position_weight(options: LossOptions, shape: tuple[int, ...], ignored: Tensor, dtype: torch.dtype) -> Tensor:
    weight = options.position_weight
    assert weight is not None
    sizes = zip(reversed(weight.shape), reversed(shape), strict=False)
    if weight.dim() > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"position_weight of shape {tuple(weight.shape)} does not broadcast to the target's {shape}")
    return weight.to(ignored.device, dtype).expand(shape).reshape(ignored.shape).masked_fill(ignored, 0)


def prepare_positions(target: Tensor, classes: int, dtype: torch.dtype, options: LossOptions) -> Positions:
    class_weight = class_weight_vector(options, classes, dtype, target.device)
    flat = target.reshape(-1).to(torch.int64)
    checked = torch.ops.xentw.encode_checked.default if is_traced(flat) else _encode_checked
    encode = checked if flat.is_cpu else _encode
    index = encode(flat, classes, options.ignore_index)
    weight = F.pad(class_weight, (0, 2)).index_select(0, index)
    formula = build_formula(options, class_weight, weight)
    if options.position_weight is None:
        return Positions(index, formula, None, weight)
    position_weight = flat_position_weight(options, tuple(target.shape), index == classes, dtype)
    return Positions(index, formula, position_weight, weight * position_weight)


def reduce_positions(losses: Tensor, position_weight: Tensor | None, weight: Tensor, options: LossOptions) -> Tensor:
    """Apply the position weights and the reduction. `weight` has the target's shape."""
    if position_weight is not None:
        losses = weigh(position_weight, losses)
    return losses.view(weight.shape) if options.reduction == "none" else reduce_sum(losses.sum(), weight, options)


def reduce_sum(total: Tensor, weight: Tensor, options: LossOptions) -> Tensor:
    if options.reduction == "sum":
        return total
    if options.denominator is None:
        divisor = weight.sum()
    elif isinstance(options.denominator, Tensor):
        divisor = options.denominator.to(total).reshape(())
    else:
        divisor = torch.full_like(total, options.denominator)
    # Not `divisor != 0`: XLA turns a product with a boolean into a choice, which would swallow a NaN.
    return weigh(divisor.detach().sign().abs(), total) / divisor.masked_fill(divisor == 0, 1)


def _encode(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Ignored targets become `classes`, and those out of range `classes + 1`, for which the kernels give NaN."""
    index = target.masked_fill((target < 0) | (target >= classes), classes + 1)
    return index if ignore_index is None else index.masked_fill(target == ignore_index, classes)


def _encode_checked(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    ignored = torch.zeros_like(target, dtype=torch.bool) if ignore_index is None else target == ignore_index
    index = target.masked_fill(ignored, 0)
    for bound in index.aminmax() if len(index) else ():
        if not 0 <= bound.item() < classes:
            raise ValueError(
                f"target {bound.item()} at position {int((index == bound).nonzero()[0])} is neither a class in "
                f"[0, {classes}) nor ignore_index ({ignore_index})"
            )
    return index.masked_fill_(ignored, classes)


# An operator, so that a compiled graph keeps the check.
torch.library.define("xentw::encode_checked", "(Tensor target, SymInt classes, SymInt? ignore_index) -> Tensor")
torch.library.register_fake("xentw::encode_checked", _encode)
torch.library.impl("xentw::encode_checked", "cpu", _encode_checked)
