"""A call's tensors, checked and put in the one form that the engine takes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xentw.checks import check_number, check_tensor
from xentw.engine.options import Options, check_class_values
from xentw.kernels.arithmetic import floored_log
from xentw.kernels.interface import arithmetic_dtype
from xentw.kernels.tracing import detached
from xentw.losses.plan import contiguous


@dataclass(frozen=True, eq=False)
class Projection:
    """Stands for `F.linear(hidden, weight, bias)`, which a loss then computes a chunk at a time."""

    hidden: Tensor  # ... x width
    weight: Tensor  # classes x width
    bias: Tensor | None = None


class Inputs(NamedTuple):
    """A side is scores with the classes last, or hidden states with a weight and perhaps a bias."""

    sides: tuple[Any, ...]  # three items for the first, and three more for the second of a pair
    target: Tensor  # int64, one a position; or positions x classes of shares
    position_weight: Tensor | None
    denominator: Tensor | None

    # Not properties, which torch 2.9 cannot compile on a named tuple.
    def classes(self) -> int:
        return self.sides[0].shape[-1] if self.sides[1] is None else self.sides[1].shape[0]

    def fused(self) -> bool:
        return self.sides[1] is not None or (len(self.sides) > 3 and self.sides[4] is not None)


def tensors_of(source: Any) -> tuple[Any, Any, Any]:
    return (source.hidden, source.weight, source.bias) if isinstance(source, Projection) else (source, None, None)


def arrange(
    options: Options, sources: list[Any], target: Any, dim: int | None, position_weight: Any, denominator: Any,
    classes: int | None = None,
) -> tuple[Inputs, list[torch.dtype], torch.Size]:  # fmt: skip
    """The inputs, the dtype of each side's scores, and the shape of the positions. `classes` is given for a shard."""
    shape, axis, dtypes = shape_of(sources, dim, options)
    sides: tuple[Any, ...] = ()
    for source in sources:
        sides += tensors_of(source) if isinstance(source, Projection) else (_scores(source, axis, options), None, None)
    if len(sources) > 1 and options.divergence != "rdrop":
        sides = (*sides[:3], *[None if tensor is None else detached(tensor) for tensor in sides[3:]])
    positions, device, dtype = shape[:axis] + shape[axis + 1 :], sides[0].device, arithmetic_dtype(dtypes[0])
    if target is None and len(sources) > 1:
        target = torch.zeros(positions, dtype=torch.int64, device=device)
    if classes is None:
        check_targets(options, target, position_weight, shape, axis)
    for tensor in (*sides[1:], target):
        if tensor is not None and tensor.device != device:
            other = "target" if tensor is target else "another of the input's tensors"
            raise ValueError(f"expected one device, but input is on {device}, {other} is on {tensor.device}")

    if target.is_floating_point():
        target = target.movedim(axis, -1).reshape(-1, shape[axis]).to(dtype)
    else:
        target = contiguous(target if target.dim() == 1 else target.reshape(-1), torch.int64, device)
    if position_weight is not None:
        position_weight = position_weight.to(device, dtype).expand(positions).reshape(-1).contiguous()
    if denominator is not None:
        denominator = _denominator(denominator, options.reduction, dtype, device)
    return Inputs(sides, target, position_weight, denominator), dtypes, positions


def shape_of(sources: list[Any], dim: int | None, options: Options) -> tuple[torch.Size, int, list[torch.dtype]]:
    """The scores' shape, their class axis, and each side's dtype."""
    found = [(_projected if isinstance(source, Projection) else _held)(source, dim, options) for source in sources]
    (shape, axis, dtype), (other_shape, other_axis, other_dtype) = found[0], found[-1]
    if (shape, axis) != (other_shape, other_axis):
        raise ValueError(f"both sides must have one shape and class axis, not {tuple(shape)} and {tuple(other_shape)}")
    if (dtype == torch.float64) != (other_dtype == torch.float64):
        raise TypeError(f"both sides or neither must be float64, not {dtype} and {other_dtype}")
    return shape, axis, [dtype, other_dtype][: len(sources)]


def check_targets(options: Options, target: Tensor, position_weight: Any, shape: torch.Size, axis: int) -> None:
    """Raise unless the target and the weights fit scores of this shape."""
    check_tensor("target", target)
    positions, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    if classes == 0:
        raise ValueError(f"there must be at least one class, but the scores have shape {tuple(shape)}")
    soft, not_numbers = target.is_floating_point(), target.dtype == torch.bool or target.is_complex()
    if not_numbers or target.shape != (shape if soft else positions):
        raise (TypeError if not_numbers or (soft and target.shape == positions) else ValueError)(
            f"for scores of shape {tuple(shape)} with classes on axis {axis}, target must be integers of shape "
            f"{tuple(positions)} or floating-point shares of shape {tuple(shape)}, not {target.dtype} of shape "
            f"{tuple(target.shape)}"
        )
    for name, vector in (("weight", options.weight), ("smoothing_prior", options.smoothing_prior)):
        if vector is not None and vector.shape[0] != classes:
            raise ValueError(f"{name} must have one number for each of {classes} classes, not {vector.shape[0]}")
    if position_weight is not None:
        check_tensor("position_weight", position_weight)
        given = tuple(position_weight.shape)
        sizes = zip(given[::-1], positions[::-1], strict=False)
        if len(given) > len(positions) or any(size != 1 and size != wanted for size, wanted in sizes):
            raise ValueError(f"position_weight of shape {given} does not broadcast to the target's {tuple(positions)}")


def check_values(options: Options, inputs: Inputs, classes: int, loss: Tensor | None) -> None:
    """Raise for a bad weight or target. A bad target makes the loss NaN, so a sound `loss` saves reading them."""
    check_class_values(options)
    target, weight, pad = inputs.target, inputs.position_weight, options.ignore_index
    if weight is not None and weight.numel() and not weight.min().item() >= 0:
        for at in ((weight < 0) & (pad is None or target.dim() > 1 or target != pad)).nonzero()[:1, 0].tolist():
            raise ValueError(f"position_weight must be at least 0, not {weight[at].item()} at position {at}")
    if target.dim() == 1 and (loss is None or math.isnan((loss.sum() if loss.dim() else loss).item())):
        for at in (((target < 0) | (target >= classes)) & (pad is None or target != pad)).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"target {target[at].item()} at position {at} is neither a class in [0, {classes}) nor "
                f"ignore_index ({pad})"
            )


def _held(input: Tensor, dim: int | None, options: Options) -> tuple[torch.Size, int, torch.dtype]:
    check_tensor("input", input)
    shape, rank = input.shape, input.dim()
    if not input.is_floating_point():
        raise TypeError(f"input must be floating-point, not {input.dtype}")
    if not rank:
        raise ValueError("input of shape () has no class axis")
    if dim is None and rank > 2:
        raise ValueError(f"input of shape {tuple(shape)} needs dim: -1 for classes last, 1 for N x C x ...")
    if dim is not None and not -rank <= dim < rank:
        raise ValueError(f"dim must be in [{-rank}, {rank}) for input of shape {tuple(shape)}, not {dim}")
    dtype = arithmetic_dtype(input.dtype) if options.input_kind == "probs" else input.dtype
    return shape, rank - 1 if dim is None else dim % rank, dtype


def _scores(input: Tensor, axis: int, options: Options) -> Tensor:
    shape = input.shape
    if options.input_kind == "probs":
        input = floored_log(input.to(arithmetic_dtype(input.dtype)))
    if axis == len(shape) - 1 and (axis < 3 or input.is_contiguous()):
        return input
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])  # a view, if contiguous or channels-last
    return input.movedim(axis, -1).reshape((before, shape[axis]) if after == 1 else (before, after, shape[axis]))


def _projected(source: Projection, dim: int | None, options: Options) -> tuple[torch.Size, int, torch.dtype]:
    hidden, weight, bias = tensors_of(source)
    tensors = {"hidden": hidden, "linear_weight": weight, **({} if bias is None else {"linear_bias": bias})}
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    fits = weight.dim() == 2 and hidden.shape[-1:] == weight.shape[1:]
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"expected hidden (..., width), linear_weight (classes, width), linear_bias (classes,): {found}"
        )
    if dim not in (None, -1, hidden.dim() - 1) or options.input_kind != "logits":
        raise ValueError(f"a Projection gives logits with the classes last, not {options.input_kind} with dim={dim}")
    dtypes, kind = [tensor.dtype for tensor in tensors.values()], hidden.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        lower = torch.get_autocast_dtype(kind)
        dtypes = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in dtypes]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"expected one floating-point dtype, but {found}")
    return hidden.shape[:-1] + weight.shape[:1], hidden.dim() - 1, dtypes[0]


def _denominator(denominator: float | Tensor, reduction: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    if reduction != "mean":
        raise ValueError(f"denominator needs the reduction 'mean', not {reduction!r}")
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
        return torch.full((), denominator, dtype=dtype, device=device)
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, not shape {tuple(denominator.shape)}")
    return denominator.to(device, dtype)
