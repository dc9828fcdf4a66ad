"""Checking a call's options and tensors, and putting them in the one form that the engine takes."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xentw._compat.torch import detached
from xentw.checks import check_choice, check_count, check_number, check_tensor
from xentw.engine.call import Call, Comparison, Side
from xentw.engine.options import CONVENTIONS, INPUT_KINDS, REDUCTIONS, Options
from xentw.engine.sources import Ensemble, Projection, Second, Source, TopK
from xentw.engine.terms import DIVERGENCES, make_divergence
from xentw.kernels import BACKENDS
from xentw.kernels.arithmetic import floored_log
from xentw.kernels.interface import arithmetic_dtype

_DEFAULTS = tuple(vars(Options()).items())


def arrange(call: Call, input: Source, second: Second | None) -> list[Side]:
    """Check the call, flatten its positions, and complete it in place. Returns its sides."""
    check_options(call)
    shape, axis, call.dtype = extent_of(input, call.dim, call.input_kind)
    call.loss_dtype = torch.float64 if call.dtype == torch.float64 else torch.float32
    call.positions = shape[:axis] + shape[axis + 1 :]
    call.classes = call.all_classes = call.compared_classes = shape[axis]
    if call.shard is not None:
        call.all_classes = call.shard.all_classes
        call.is_spread = bool(call.shard.groups)
    check_fit(call, call.positions, axis, call.all_classes)

    sides = [side_of(input, axis, call.dtype, call.input_kind)]
    if call.comparison is not None:
        sides += _arrange_comparison(call, call.comparison, sides[0], second, axis)
    _arrange_positions(call, axis)

    device = sides[0].rows.device
    others = [call.target, call.top_classes, call.top_log_probs, call.top_log_rest]
    call.is_fused = len(sides) > 2
    for side in sides:
        others += [side.rows, side.weight, side.bias]
        call.is_fused = call.is_fused or side.weight is not None
        call.wants_gradients = call.wants_gradients or side.wants_rows or side.wants_weight or side.wants_bias
    for tensor in others:
        if tensor is not None and tensor.device != device:
            name = "target" if tensor is call.target else "another tensor"
            raise ValueError(f"expected one device, but input is on {device}, {name} is on {tensor.device}")
    for side in sides:
        if call.is_fused and side.rows.dim() != 2:
            side.rows = as_matrix(side.rows)
    return sides


def check_options(options: Options) -> None:
    """Raise for all that can be known without reading a tensor."""
    for name, default in _DEFAULTS:
        value = getattr(options, name)
        if type(value) is not type(default) or value != default:  # A default needs no check, but a tensor of it does.
            _OPTION_CHECKS[name](name, value)
    if options.smoothing_prior is not None and options.convention != "nonpad":
        raise ValueError(f"smoothing_prior needs the convention 'nonpad', not {options.convention!r}")
    if options.input_kind != "logits" and (options.z_loss or options.softcap):
        name = "z_loss" if options.z_loss else "softcap"
        raise ValueError(f"{name} needs logits, but the input is {options.input_kind}, which has lost its normaliser")


def check_temperature(name: str, temperature: float) -> None:
    if isinstance(temperature, Tensor):
        raise TypeError(
            f"{name} must be a number, not a tensor. To learn it, or to give each position its own, divide the logits "
            "by it, or the hidden states and the bias"
        )
    check_number(name, temperature, positive=True)


def extent_of(source: Source, dim: int | None, input_kind: str = "logits") -> tuple[torch.Size, int, torch.dtype]:
    """The shape, the class axis and the dtype of a source's scores. It raises unless the source is sound."""
    if isinstance(source, Projection):
        return _extent_of_projection(source, dim, input_kind)
    check_tensor("input", source)
    shape, dtype = source.shape, source.dtype
    rank = len(shape)
    if not dtype.is_floating_point:
        raise TypeError(f"input must be floating-point, not {dtype}")
    if not rank:
        raise ValueError("input of shape () has no class axis")
    if dim is None and rank > 2:
        raise ValueError(f"input of shape {tuple(shape)} needs dim: -1 for classes last, 1 for N x C x ...")
    if dim is not None and not -rank <= dim < rank:
        raise ValueError(f"dim must be in [{-rank}, {rank}) for input of shape {tuple(shape)}, not {dim}")
    if input_kind == "probs":
        dtype = arithmetic_dtype(dtype)
    return shape, rank - 1 if dim is None else dim % rank, dtype


def check_fit(call: Call, positions: tuple[int, ...], axis: int, classes: int) -> None:
    """Raise unless the target and the weights fit scores of these positions and classes."""
    if classes == 0:
        raise ValueError(f"there must be at least one class, but the scores have none on axis {axis}")
    for name, vector in (("weight", call.weight), ("smoothing_prior", call.smoothing_prior)):
        if vector is not None and vector.shape[0] != classes:
            raise ValueError(f"{name} must have one number for each of {classes} classes, not {vector.shape[0]}")
    if call.position_weight is not None:
        check_tensor("position_weight", call.position_weight)
        given, wanted = tuple(call.position_weight.shape), tuple(positions)
        from_the_end = zip(given[::-1], wanted[::-1], strict=False)
        if len(given) > len(wanted) or any(size != 1 and size != whole for size, whole in from_the_end):
            raise ValueError(f"position_weight of shape {given} does not broadcast to the target's {wanted}")

    target = call.target
    if call.gives_scores:
        _check_integers("classes", target)
        if target.shape != positions and not _has_entries(target, positions):
            raise ValueError(
                f"classes must have the positions' shape {tuple(positions)}, or one more axis of K classes, not "
                f"shape {tuple(target.shape)}"
            )
        return
    check_tensor("target", target)
    shape = (*positions[:axis], classes, *positions[axis:])
    is_numbers = target.dtype != torch.bool and not target.dtype.is_complex
    if not is_numbers or target.shape != (shape if target.dtype.is_floating_point else positions):
        error = TypeError if not is_numbers or target.shape == positions else ValueError
        raise error(
            f"for scores of shape {shape} with classes on axis {axis}, target must be integers of shape "
            f"{tuple(positions)} or floating-point shares of shape {shape}, not {target.dtype} of shape "
            f"{tuple(target.shape)}"
        )


def side_of(source: Source, axis: int, dtype: torch.dtype, input_kind: str = "logits") -> Side:
    """A checked source, with its classes last. Dense or channels-last logits are not copied."""
    has_gradients = torch.is_grad_enabled()
    if isinstance(source, Projection):
        side = Side(source.hidden, source.weight, source.bias, dtype)
        side.wants_weight = has_gradients and source.weight.requires_grad
        side.wants_bias = has_gradients and source.bias is not None and source.bias.requires_grad
    else:
        scores = floored_log(source.to(dtype)) if input_kind == "probs" else source
        shape = scores.shape
        if axis != len(shape) - 1 or (axis >= 3 and not scores.is_contiguous()):
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            groups = (before,) if after == 1 else (before, after)
            scores = scores.movedim(axis, -1).reshape(*groups, shape[axis])
        side = Side(scores, None, None, dtype)
    side.wants_rows = has_gradients and side.rows.requires_grad
    return side


def as_matrix(rows: Tensor) -> Tensor:
    """With one axis of positions."""
    return rows[None] if rows.dim() == 1 else rows.flatten(0, -2)


def members_of(second: Source | Ensemble) -> list[Source]:
    if not isinstance(second, Ensemble):
        return [second]
    if not second.members:
        raise ValueError("an ensemble needs at least one member")
    return list(second.members)


def tensors_of(source: Second | None) -> list[Tensor | None]:
    """All that an unchecked source holds, for a question such as whether any is a DTensor."""
    if isinstance(source, Projection):
        return [source.hidden, source.weight, source.bias]
    if isinstance(source, Ensemble):
        return [tensor for member in source.members for tensor in tensors_of(member)]
    if isinstance(source, TopK):
        return [source.classes, source.log_probs, source.log_rest]
    return [source]


def _arrange_positions(call: Call, axis: int) -> None:
    """Give the target and the position weights one axis of positions, and put the denominator on the device."""
    target, dtype = call.target, call.loss_dtype
    if call.gives_scores:  # a copy, since the backward pass reads it, and by then the caller may have changed it
        entries = target.shape[-1] if target.dim() > len(call.positions) else 1
        call.chosen = target.reshape(-1, entries).to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        call.target = call.chosen[:, 0]
    elif target.dtype.is_floating_point:
        call.target = target.movedim(axis, -1).reshape(-1, call.classes).to(dtype)
    else:
        call.target = target.flatten().long().contiguous()
    if call.position_weight is not None:
        call.position_weight = call.position_weight.to(target.device, dtype).expand(call.positions)
        call.position_weight = call.position_weight.flatten().contiguous()

    denominator, call.denominator = call.denominator, None
    if denominator is None:
        return
    if call.reduction != "mean":
        raise ValueError(f"denominator needs the reduction 'mean', not {call.reduction!r}")
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
        call.divisor = torch.full((), denominator, dtype=dtype, device=target.device)
    elif denominator.numel() == 1:
        call.divisor = denominator.to(target.device, dtype)
    else:
        raise ValueError(f"denominator must be one number, not shape {tuple(denominator.shape)}")


def _arrange_comparison(call: Call, given: Comparison, first: Side, second: Second | None, axis: int) -> list[Side]:
    """Complete the call, and return the sides after the first. A `TopK` has none."""
    comparison = call.comparison = _checked_comparison(given, call.temperature)
    if isinstance(second, TopK) and not comparison.symmetric:
        _arrange_top_k(call, second, comparison.temperature)
        return []
    if isinstance(second, Ensemble) and comparison.teacher_softcap:
        raise ValueError("an ensemble takes no soft cap: cap each member's logits")

    sides = []
    for member in members_of(second):  # type: ignore[arg-type]
        shape, own_axis, dtype = extent_of(member, call.dim, call.input_kind)
        has_same_positions = own_axis == axis and shape[:axis] + shape[axis + 1 :] == call.positions
        if not has_same_positions or (shape[axis] != call.classes and not comparison.shared_classes):
            expected = (*call.positions[:axis], call.classes, *call.positions[axis:])
            raise ValueError(f"both sides must have one shape and class axis, not {expected} and {tuple(shape)}")
        if (call.dtype == torch.float64) != (dtype == torch.float64):
            raise TypeError(f"both sides or neither must be float64, not {call.dtype} and {dtype}")
        call.compared_classes = min(call.compared_classes, shape[axis])
        sides.append(side_of(member, axis, dtype, call.input_kind))
    if not comparison.symmetric:
        return [_as_teacher(side, call.compared_classes) for side in sides]
    (other,) = sides
    call.shares_head = first.weight is not None and first.weight is other.weight and first.bias is other.bias
    return sides


def _checked_comparison(given: Comparison, own_temperature: float) -> Comparison:
    """A copy whose numbers are floats."""
    check_number("alpha", given.alpha, most=math.inf if given.symmetric else 1)
    check_temperature("distillation_temperature", given.temperature)
    check_choice("divergence", given.divergence, DIVERGENCES)
    make_divergence(given.divergence, given.jsd_beta)  # which checks its parameter
    if given.teacher_softcap is not None:
        check_number("teacher_softcap", given.teacher_softcap, positive=True)
    return Comparison(
        alpha=float(given.alpha),
        divergence=given.divergence,
        jsd_beta=float(given.jsd_beta),
        temperature=float(own_temperature if given.symmetric else given.temperature),
        teacher_softcap=None if given.teacher_softcap is None else float(given.teacher_softcap),
        shared_classes=given.shared_classes,
        symmetric=given.symmetric,
        with_cross_entropy=given.with_cross_entropy,
    )


def _as_teacher(side: Side, classes: int) -> Side:
    """Its first so many classes, with no gradient."""
    if side.weight is None:
        return Side(detached(side.rows)[..., :classes], None, None, side.dtype)
    bias = None if side.bias is None else detached(side.bias)[:classes]
    return Side(detached(side.rows), detached(side.weight)[:classes], bias, side.dtype)


def _arrange_top_k(call: Call, teacher: TopK, temperature: float) -> None:
    classes, log_probs, log_rest = teacher.classes, teacher.log_probs, teacher.log_rest
    _check_integers("TopK.classes", classes)
    check_tensor("TopK.log_probs", log_probs)
    if not log_probs.is_floating_point():
        raise TypeError(f"TopK.log_probs must be floating-point, not {log_probs.dtype}")
    if classes.shape != log_probs.shape or not _has_entries(classes, call.positions):
        raise ValueError(
            f"for positions of shape {tuple(call.positions)}, a TopK's classes and log_probs must both have one more "
            f"axis of K entries, not shapes {tuple(classes.shape)} and {tuple(log_probs.shape)}"
        )
    if teacher.temperature is not None and abs(teacher.temperature - temperature) > 1e-6 * temperature:
        raise ValueError(
            f"the TopK was made at temperature {teacher.temperature}, but distillation_temperature is {temperature}: "
            "use the same one for both"
        )
    dtype = call.loss_dtype
    call.top_classes = as_matrix(classes).long().contiguous()
    call.top_log_probs = detached(as_matrix(log_probs)).to(dtype).contiguous()
    if log_rest is not None:
        check_tensor("TopK.log_rest", log_rest)
        if log_rest.shape != call.positions:
            raise ValueError(f"TopK.log_rest must have shape {tuple(call.positions)}, not {tuple(log_rest.shape)}")
        call.top_log_rest = detached(log_rest.flatten()).to(dtype).contiguous()


def _extent_of_projection(source: Projection, dim: int | None, input_kind: str) -> tuple[torch.Size, int, torch.dtype]:
    hidden, weight, bias = source.hidden, source.weight, source.bias
    tensors = {"hidden": hidden, "head weight": weight}
    if bias is not None:
        tensors["head bias"] = bias
    dtypes = []
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        dtypes.append(tensor.dtype)
    weight_fits = weight.dim() == 2 and hidden.dim() > 0 and hidden.shape[-1] == weight.shape[1]
    if not weight_fits or (bias is not None and bias.shape != weight.shape[:1]):
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"expected hidden (..., width), head weight (classes, width), head bias (classes,): {found}")
    axis = hidden.dim() - 1
    if dim not in (None, -1, axis) or input_kind != "logits":
        raise ValueError(f"a Projection gives logits with the classes last, not {input_kind} with dim={dim}")

    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        lower = torch.get_autocast_dtype(hidden.device.type)
        dtypes = [lower if own.is_floating_point and own != torch.float64 else own for own in dtypes]
    dtype = dtypes[0]
    if not dtype.is_floating_point or dtypes != [dtype] * len(dtypes):
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"expected one floating-point dtype, but {found}")
    return hidden.shape[:-1] + weight.shape[:1], axis, dtype


def _check_class_vector(name: str, vector: Tensor) -> None:
    check_tensor(name, vector)
    if vector.dim() != 1 or vector.shape[0] == 0:
        raise ValueError(f"{name} must have one number a class, not shape {tuple(vector.shape)}")
    if vector.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which the loss does not give it: pass {name}.detach()")


def _check_integers(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {tensor.dtype}")


def _has_entries(tensor: Tensor, positions: tuple[int, ...]) -> bool:
    """Whether it has the positions' shape and one more axis, of at least one entry."""
    return tensor.dim() > 0 and tensor.shape[:-1] == positions and tensor.shape[-1] > 0


def _check_index(name: str, value: object) -> None:
    if value is not None and not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


_OPTION_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "weight": _check_class_vector,
    "smoothing_prior": _check_class_vector,
    "ignore_index": _check_index,
    "reduction": partial(check_choice, choices=REDUCTIONS),
    "label_smoothing": partial(check_number, most=1),
    "convention": partial(check_choice, choices=CONVENTIONS),
    "temperature": check_temperature,
    "softcap": partial(check_number, positive=True),
    "focal_gamma": check_number,
    "z_loss": check_number,
    "input_kind": partial(check_choice, choices=INPUT_KINDS),
    "backend": partial(check_choice, choices=BACKENDS),
    "recompute": _check_flag,
    "gradient_samples": check_count,
}
