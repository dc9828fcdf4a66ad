"""A call's tensors, checked and put in the one form that the engine takes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xentw.kernels.interface import arithmetic_dtype
from xentw.losses.formula import floored_log
from xentw.losses.options import Options, check_class_values, check_number, check_tensor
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

    @property
    def classes(self) -> int:
        return self.sides[0].shape[-1] if self.sides[1] is None else self.sides[1].shape[0]

    @property
    def fused(self) -> bool:
        return self.sides[1] is not None or (len(self.sides) > 3 and self.sides[4] is not None)


def arrange(
    options: Options, sources: list[Any], target: Any, dim: int | None, position_weight: Any, denominator: Any
) -> tuple[Inputs, list[torch.dtype], torch.Size]:
    """The inputs, the dtype of each side's scores, and the shape of the positions. A pair may have no target."""
    sides: tuple[Any, ...] = ()
    dtypes, shapes = [], []
    for source in sources:
        side, dtype, shape, axis = (_projected if isinstance(source, Projection) else _held)(
            source, dim, options, target
        )
        sides, dtypes, shapes = sides + side, [*dtypes, dtype], [*shapes, (shape, axis)]
    positions, device = shape[:axis] + shape[axis + 1 :], sides[0].device
    if len(sources) > 1 and shapes[0] != shapes[1]:
        raise ValueError(f"both sides must have one shape and class axis, not {tuple(shapes[0][0])} and {tuple(shape)}")
    if arithmetic_dtype(dtypes[0]) != (dtype := arithmetic_dtype(dtype)):
        raise TypeError(f"both sides or neither must be float64, not {dtypes[0]} and {dtypes[1]}")
    if target is None and len(sources) > 1:
        target = torch.zeros(positions, dtype=torch.int64, device=device)
    _check_target(target, shape, axis, positions)
    for tensor in (*sides[1:], target):
        if tensor is not None and tensor.device != device:
            other = "target" if tensor is target else "another of the input's tensors"
            raise ValueError(f"expected one device, but input is on {device}, {other} is on {tensor.device}")
    for name, vector in (("weight", options.weight), ("smoothing_prior", options.smoothing_prior)):
        if vector is not None and vector.shape[0] != shape[axis]:
            raise ValueError(f"{name} must have one number for each of {shape[axis]} classes, not {vector.shape[0]}")

    if target.is_floating_point():
        target = target.movedim(axis, -1).reshape(-1, shape[axis]).to(dtype)
    else:
        target = contiguous(target if target.dim() == 1 else target.reshape(-1), torch.int64, device)
    if position_weight is not None:
        check_tensor("position_weight", position_weight)
        given = tuple(position_weight.shape)
        if len(given) > len(positions) or any(
            a != 1 and a != b for a, b in zip(given[::-1], positions[::-1], strict=False)
        ):
            raise ValueError(f"position_weight of shape {given} does not broadcast to the target's {tuple(positions)}")
        position_weight = position_weight.to(device, dtype).expand(positions).reshape(-1).contiguous()
    if denominator is not None:
        denominator = _denominator(denominator, options.reduction, dtype, device)
    return Inputs(sides, target, position_weight, denominator), dtypes, positions


def check_values(options: Options, inputs: Inputs, loss: Tensor) -> None:
    """Raise for a bad weight or target. A bad target has made the loss NaN, so only then are the targets read."""
    check_class_values(options)
    target, weight, pad = inputs.target, inputs.position_weight, options.ignore_index
    if weight is not None and weight.numel() and not weight.min().item() >= 0:
        kept = True if pad is None or target.dim() > 1 else target != pad
        for position in ((weight < 0) & kept).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"position_weight must be at least 0, not {weight[position].item()} at position {position}"
            )
    if target.dim() == 1 and math.isnan((loss.sum() if loss.dim() else loss).item()):
        unknown = ((target < 0) | (target >= inputs.classes)) & (True if pad is None else target != pad)
        for position in unknown.nonzero()[:1, 0].tolist():
            raise ValueError(
                f"target {target[position].item()} at position {position} is neither a class in "
                f"[0, {inputs.classes}) nor ignore_index ({pad})"
            )


def _held(input: Tensor, dim: int | None, options: Options, target: Any) -> tuple[Any, torch.dtype, torch.Size, int]:
    check_tensor("input", input)
    shape, rank = input.shape, input.dim()
    if not input.is_floating_point():
        raise TypeError(f"input must be floating-point, not {input.dtype}")
    if not rank:
        raise ValueError(
            f"input of shape () has no class axis for a target of shape {tuple(getattr(target, 'shape', ()))}"
        )
    if dim is None and rank > 2:
        raise ValueError(f"input of shape {tuple(shape)} needs dim: -1 for classes last, 1 for N x C x ...")
    if dim is not None and not -rank <= dim < rank:
        raise ValueError(f"dim must be in [{-rank}, {rank}) for input of shape {tuple(shape)}, not {dim}")
    axis = rank - 1 if dim is None else dim % rank
    if options.input_kind == "probs":
        input = floored_log(input.to(arithmetic_dtype(input.dtype)))
    if axis < rank - 1 or (rank > 3 and not input.is_contiguous()):  # a view, for contiguous and channels-last input
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        input = input.movedim(axis, -1).reshape((before, shape[axis]) if after == 1 else (before, after, shape[axis]))
    return (input, None, None), input.dtype, shape, axis


def _projected(source: Projection, dim: int | None, options: Options, _: Any) -> tuple[Any, torch.dtype, Any, int]:
    hidden, weight, bias = source.hidden, source.weight, source.bias
    tensors = {"hidden": hidden, "linear_weight": weight, **({} if bias is None else {"linear_bias": bias})}
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    if (
        weight.dim() != 2
        or hidden.shape[-1:] != weight.shape[1:]
        or not (bias is None or bias.shape == weight.shape[:1])
    ):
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
    return (hidden, weight, bias), dtypes[0], hidden.shape[:-1] + weight.shape[:1], hidden.dim() - 1


def _check_target(target: Tensor, shape: torch.Size, axis: int, positions: torch.Size) -> None:
    check_tensor("target", target)
    if shape[axis] == 0:
        raise ValueError(f"there must be at least one class, but the scores have shape {tuple(shape)}")
    soft, not_numbers = target.is_floating_point(), target.dtype == torch.bool or target.is_complex()
    if not_numbers or target.shape != (shape if soft else positions):
        raise (TypeError if not_numbers or (soft and target.shape == positions) else ValueError)(
            f"for scores of shape {tuple(shape)} with classes on axis {axis}, target must be integers of shape "
            f"{tuple(positions)} or floating-point shares of shape {tuple(shape)}, not {target.dtype} of shape "
            f"{tuple(target.shape)}"
        )


def _denominator(denominator: float | Tensor, reduction: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    if reduction != "mean":
        raise ValueError(f"denominator needs the reduction 'mean', not {reduction!r}")
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
        return torch.full((), denominator, dtype=dtype, device=device)
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, not shape {tuple(denominator.shape)}")
    return denominator.to(device, dtype)
