"""The shape and dtype of a request's scores, and the checks that its tensors fit one another."""

from typing import NamedTuple

import torch
from torch import Tensor

from xentw.checks import check_tensor
from xentw.engine.options import Options
from xentw.engine.sources import Ensemble, Projection, Source, TopK
from xentw.kernels.interface import arithmetic_dtype


class Extent(NamedTuple):
    """Of scores, whether they are in memory or not."""

    shape: torch.Size
    axis: int  # of the classes
    classes: int
    positions: torch.Size  # the shape without that axis
    dtype: torch.dtype


def extent_of(source: Source, dim: int | None, options: Options) -> Extent:
    if isinstance(source, Projection):
        return _extent_of_projection(source, dim, options)
    return _extent_of_tensor(source, dim, options)


def extent_of_second(
    second: Source | Ensemble, first: Extent, dim: int | None, options: Options, *, any_classes: bool
) -> Extent:
    """Raise unless it has the first's shape. Of an ensemble, it gives the member with the fewest classes."""
    members = second.members if isinstance(second, Ensemble) else [second]
    if not members:
        raise ValueError("an ensemble needs at least one member")
    narrowest = None
    for member in members:
        extent = extent_of(member, dim, options)
        fits_classes = any_classes or extent.classes == first.classes
        if extent.positions != first.positions or extent.axis != first.axis or not fits_classes:
            raise ValueError(
                f"both sides must have one shape and class axis, not {tuple(first.shape)} and {tuple(extent.shape)}"
            )
        if (first.dtype == torch.float64) != (extent.dtype == torch.float64):
            raise TypeError(f"both sides or neither must be float64, not {first.dtype} and {extent.dtype}")
        if narrowest is None or extent.classes < narrowest.classes:
            narrowest = extent
    assert narrowest is not None
    return narrowest


def check_target(target: object, extent: Extent) -> None:
    check_tensor("target", target)
    assert isinstance(target, Tensor)
    is_soft = target.is_floating_point()
    is_numbers = target.dtype != torch.bool and not target.is_complex()
    if is_numbers and target.shape == (extent.shape if is_soft else extent.positions):
        return
    message = (
        f"for scores of shape {tuple(extent.shape)} with classes on axis {extent.axis}, target must be integers of "
        f"shape {tuple(extent.positions)} or floating-point shares of shape {tuple(extent.shape)}, not {target.dtype} "
        f"of shape {tuple(target.shape)}"
    )
    if not is_numbers or target.shape == extent.positions:
        raise TypeError(message)
    raise ValueError(message)


def check_weights(options: Options, position_weight: Tensor | None, extent: Extent) -> None:
    if extent.classes == 0:
        raise ValueError(f"there must be at least one class, but the scores have shape {tuple(extent.shape)}")
    if options.weight is not None:
        _check_length("weight", options.weight, extent.classes)
    if options.smoothing_prior is not None:
        _check_length("smoothing_prior", options.smoothing_prior, extent.classes)
    if position_weight is not None:
        check_tensor("position_weight", position_weight)
        given, wanted = tuple(position_weight.shape), tuple(extent.positions)
        from_the_end = zip(given[::-1], wanted[::-1], strict=False)
        if len(given) > len(wanted) or any(size != 1 and size != whole for size, whole in from_the_end):
            raise ValueError(f"position_weight of shape {given} does not broadcast to the target's {wanted}")


def check_top_k(teacher: TopK, extent: Extent) -> None:
    _check_integers("TopK.classes", teacher.classes)
    check_tensor("TopK.log_probs", teacher.log_probs)
    if not teacher.log_probs.is_floating_point():
        raise TypeError(f"TopK.log_probs must be floating-point, not {teacher.log_probs.dtype}")
    if teacher.classes.shape != teacher.log_probs.shape or not _has_entries(teacher.classes, extent):
        raise ValueError(
            f"for positions of shape {tuple(extent.positions)}, a TopK's classes and log_probs must both have one more "
            f"axis of K entries, not shapes {tuple(teacher.classes.shape)} and {tuple(teacher.log_probs.shape)}"
        )


def check_chosen(chosen: Tensor, extent: Extent) -> None:
    _check_integers("classes", chosen)
    if chosen.shape != extent.positions and not _has_entries(chosen, extent):
        raise ValueError(
            f"classes must have the positions' shape {tuple(extent.positions)}, or one more axis of K classes, not "
            f"shape {tuple(chosen.shape)}"
        )


def _has_entries(tensor: Tensor, extent: Extent) -> bool:
    return tensor.dim() > 0 and tensor.shape[:-1] == extent.positions and tensor.shape[-1] > 0


def _check_integers(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {tensor.dtype}")


def _check_length(name: str, vector: Tensor, classes: int) -> None:
    if vector.shape[0] != classes:
        raise ValueError(f"{name} must have one number for each of {classes} classes, not {vector.shape[0]}")


def _extent_of_tensor(input: Tensor, dim: int | None, options: Options) -> Extent:
    check_tensor("input", input)
    shape, dtype = input.shape, input.dtype
    rank = len(shape)
    if not dtype.is_floating_point:
        raise TypeError(f"input must be floating-point, not {dtype}")
    if not rank:
        raise ValueError("input of shape () has no class axis")
    if dim is None and rank > 2:
        raise ValueError(f"input of shape {tuple(shape)} needs dim: -1 for classes last, 1 for N x C x ...")
    if dim is not None and not -rank <= dim < rank:
        raise ValueError(f"dim must be in [{-rank}, {rank}) for input of shape {tuple(shape)}, not {dim}")
    if options.input_kind == "probs":
        dtype = arithmetic_dtype(dtype)
    axis = rank - 1 if dim is None else dim % rank
    positions = shape[:axis] if axis == rank - 1 else shape[:axis] + shape[axis + 1 :]
    return Extent(shape=shape, axis=axis, classes=shape[axis], positions=positions, dtype=dtype)


def _extent_of_projection(source: Projection, dim: int | None, options: Options) -> Extent:
    hidden, weight, bias = source.hidden, source.weight, source.bias
    tensors = {"hidden": hidden, "linear_weight": weight}
    if bias is not None:
        tensors["linear_bias"] = bias
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    weight_fits = weight.dim() == 2 and hidden.shape[-1:] == weight.shape[1:]
    if not weight_fits or (bias is not None and bias.shape != weight.shape[:1]):
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"expected hidden (..., width), linear_weight (classes, width), linear_bias (classes,): {found}"
        )
    axis = hidden.dim() - 1
    if dim not in (None, -1, axis) or options.input_kind != "logits":
        raise ValueError(f"a Projection gives logits with the classes last, not {options.input_kind} with dim={dim}")
    dtype = _dtype_in_a_matmul(hidden)
    if not dtype.is_floating_point or any(_dtype_in_a_matmul(tensor) != dtype for tensor in tensors.values()):
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"expected one floating-point dtype, but {found}")
    positions = hidden.shape[:-1]
    shape = positions + weight.shape[:1]
    return Extent(shape=shape, axis=axis, classes=weight.shape[0], positions=positions, dtype=dtype)


def _dtype_in_a_matmul(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_cast and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
