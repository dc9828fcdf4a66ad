"""From a request to a call: its tensors checked, and put in the one form that the engine takes."""

import math
from functools import partial

import torch
from torch import Tensor

from xentw._compat.torch import detached
from xentw.checks import check_choice, check_number
from xentw.engine import shapes
from xentw.engine.call import NOTHING, ROWS_ONLY, Call, ClassShard, Comparison, Request, Sources, Wanted
from xentw.engine.options import Options
from xentw.engine.shapes import Extent
from xentw.engine.sources import (
    Distillation,
    Ensemble,
    Projection,
    RDrop,
    Source,
    TopK,
    mapped,
    rows_of,
    some_classes,
    tensors_of,
)
from xentw.engine.terms import DIVERGENCES, make_divergence
from xentw.kernels.arithmetic import floored_log
from xentw.kernels.interface import arithmetic_dtype


def arrange(request: Request, extent: Extent, shard: ClassShard | None = None) -> tuple[Call, Sources]:
    """`extent` is that of `request.input`. With a shard, the caller has checked the target and the weights."""
    options = request.options
    if shard is None:
        check_fit(request, extent)
    first = classes_last(request.input, extent.axis, options)
    device = rows_of(first).device
    dtype = arithmetic_dtype(extent.dtype)
    _check_devices(request, device)

    chosen = None if request.chosen is None else _by_position(request.chosen, extent).long()
    position_weight = request.position_weight
    if position_weight is not None:
        position_weight = position_weight.to(device, dtype).expand(extent.positions).reshape(-1).contiguous()
    call = Call(
        options=options,
        classes=extent.classes,
        target=_target(request, chosen, extent, device),
        position_weight=position_weight,
        denominator=_denominator(request, dtype, device),
        dtype=extent.dtype,
        wanted=_wanted(first),
        second_wanted=NOTHING,
        predict=request.predict,
        entropy=request.entropy,
        chosen=chosen,
        shard=shard,
    )
    if request.pairing is None:
        return call, Sources(first)
    if isinstance(request.pairing, RDrop):
        return call, Sources(first, _add_rdrop(call, first, request.pairing, extent, request.dim))
    return call, Sources(first, _add_distillation(call, request.pairing, extent, request.dim))


def check_fit(request: Request, extent: Extent) -> None:
    """Raise unless the target and the weights fit scores of this extent."""
    shapes.check_weights(request.options, request.position_weight, extent)
    if request.chosen is not None:
        shapes.check_chosen(request.chosen, extent)
    elif request.target is not None or not isinstance(request.pairing, Distillation):
        shapes.check_target(request.target, extent)


def classes_last(source: Source, axis: int, options: Options) -> Source:
    """Log-scores of at most three axes, or contiguous ones. It is a view if the input is dense or channels-last."""
    if isinstance(source, Projection):
        return source
    if options.input_kind == "probs":
        source = floored_log(source.to(arithmetic_dtype(source.dtype)))
    shape = source.shape
    if axis == len(shape) - 1 and (axis < 3 or source.is_contiguous()):
        return source
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if after == 1:
        return source.movedim(axis, -1).reshape(before, shape[axis])
    return source.movedim(axis, -1).reshape(before, after, shape[axis])


def _check_devices(request: Request, device: torch.device) -> None:
    if request.target is not None and request.target.device != device:
        raise ValueError(f"expected one device, but input is on {device}, target is on {request.target.device}")
    if request.pairing is None and request.chosen is None and not isinstance(request.input, Projection):
        return
    others = tensors_of(request.input) + tensors_of(second_of(request)) + tensors_of(request.chosen)
    for tensor in others:
        if isinstance(tensor, Tensor) and tensor.device != device:
            raise ValueError(f"expected one device, but input is on {device}, another tensor is on {tensor.device}")


def second_of(request: Request) -> Source | Ensemble | TopK | None:
    if request.pairing is None:
        return None
    return request.pairing.second if isinstance(request.pairing, RDrop) else request.pairing.teacher


def _wanted(source: Source) -> Wanted:
    if not torch.is_grad_enabled():
        return NOTHING
    if not isinstance(source, Projection):
        return ROWS_ONLY if source.requires_grad else NOTHING
    of_bias = source.bias is not None and source.bias.requires_grad
    return Wanted(rows=source.hidden.requires_grad, weight=source.weight.requires_grad, bias=of_bias)


def _by_position(entries: Tensor, extent: Extent) -> Tensor:
    """Positions x K. A copy, because the backward pass reads it, and by then the caller may have changed it."""
    count = entries.shape[-1] if entries.dim() > len(extent.positions) else 1
    return entries.reshape(-1, count).clone(memory_format=torch.contiguous_format)


def _target(request: Request, chosen: Tensor | None, extent: Extent, device: torch.device) -> Tensor:
    target, ignore_index = request.target, request.options.ignore_index
    if target is None:  # Any class will do, so long as it says which positions are ignored.
        target = torch.zeros(extent.positions, dtype=torch.int64, device=device).reshape(-1)
        if chosen is None or ignore_index is None:
            return target
        kept = (chosen != ignore_index).to(torch.int32).argmax(1, keepdim=True)
        return chosen.gather(1, kept).reshape(-1)
    if target.is_floating_point():
        return target.movedim(extent.axis, -1).reshape(-1, extent.classes).to(arithmetic_dtype(extent.dtype))
    if target.dim() != 1:
        target = target.reshape(-1)
    return target.contiguous() if target.dtype == torch.int64 else target.long().contiguous()


def _denominator(request: Request, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    denominator, reduction = request.denominator, request.options.reduction
    if denominator is None:
        return None
    if reduction != "mean":
        raise ValueError(f"denominator needs the reduction 'mean', not {reduction!r}")
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
        return torch.full((), denominator, dtype=dtype, device=device)
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, not shape {tuple(denominator.shape)}")
    return denominator.to(device, dtype)


def _add_rdrop(call: Call, first: Source, pairing: RDrop, extent: Extent, dim: int | None) -> Source:
    """Complete the call, and return its second source."""
    check_number("alpha", pairing.alpha)
    call.second_dtype = shapes.extent_of_second(pairing.second, extent, dim, call.options, any_classes=False).dtype
    second = classes_last(pairing.second, extent.axis, call.options)
    call.second_wanted = _wanted(second)
    if isinstance(first, Projection) and isinstance(second, Projection):
        call.shares_head = first.weight is second.weight and first.bias is second.bias
    if call.shares_head:
        call.second_wanted = Wanted(rows=call.second_wanted.rows)
    call.comparison = Comparison(
        symmetric=True,
        alpha=float(pairing.alpha),
        pair_temperature=float(call.options.temperature),
        compared_classes=extent.classes,
    )
    return second


def _add_distillation(call: Call, pairing: Distillation, extent: Extent, dim: int | None) -> Source | Ensemble | None:
    """Complete the call, and return its second source, which a saved teacher is not."""
    check_number("alpha", pairing.alpha, most=1)
    check_number("distillation_temperature", pairing.temperature, positive=True)
    check_choice("divergence", pairing.divergence, DIVERGENCES)
    make_divergence(pairing.divergence, pairing.jsd_beta)  # which checks its parameter
    call.comparison = Comparison(
        symmetric=False,
        divergence=pairing.divergence,
        divergence_parameter=float(pairing.jsd_beta),
        alpha=float(pairing.alpha),
        pair_temperature=float(pairing.temperature),
        compared_classes=extent.classes,
    )
    teacher = pairing.teacher
    if isinstance(teacher, TopK):
        shapes.check_top_k(teacher, extent)
        log_probs = detached(_by_position(teacher.log_probs, extent)).to(arithmetic_dtype(extent.dtype))
        call.top_k = TopK(classes=_by_position(teacher.classes, extent).long(), log_probs=log_probs)
        return None

    of_teacher = shapes.extent_of_second(teacher, extent, dim, call.options, any_classes=pairing.shared_classes)
    compared = min(extent.classes, of_teacher.classes)
    call.comparison.compared_classes = compared
    if isinstance(teacher, Ensemble):
        call.second_dtype = arithmetic_dtype(extent.dtype)
        members = []
        for member in teacher.members:
            dtype = shapes.extent_of(member, dim, call.options).dtype  # autocast's, for a Projection
            members.append(
                mapped(partial(Tensor.to, dtype=dtype), _frozen(member, extent.axis, compared, call.options))
            )
        return Ensemble(members)
    call.second_dtype = of_teacher.dtype
    return _frozen(teacher, extent.axis, compared, call.options)


def _frozen(teacher: Source, axis: int, classes: int, options: Options) -> Source:
    return some_classes(mapped(detached, classes_last(teacher, axis, options)), slice(0, classes))
