"""The passes as `torch.library` operators, which a tracer records as one step, with a gradient.

An operator takes only tensors and plain values, so a call crosses by name: `flatten` and `unflatten` are the two
sides of that boundary. The dispatcher would double the time of a small input, so an unwatched call goes around it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xentw.engine import autograd, reference
from xentw.engine.arranging import check_fit
from xentw.engine.call import Call, Comparison, FlatTensors, Side
from xentw.engine.objectives import objective_class
from xentw.engine.objectives.objective import BUFFER_NAMES, Statistics
from xentw.engine.options import Options
from xentw.engine.projection import accumulate, plans, sample
from xentw.engine.route import choose_kernels
from xentw.engine.sources import logits_of, mixed
from xentw.kernels.interface import GradOutput, gradient_strides, is_planar
from xentw.kernels.tables import RowTable

Flat = Mapping[str, Any]  # an operator's arguments by name: what the dispatcher hands over is untyped

_SCHEMA_TYPES: dict[object, str] = {Tensor | None: "Tensor?", int | None: "int?", float | None: "float?"}
_SCHEMA_TYPES |= {float: "float", int: "SymInt", str: "str", bool: "bool"}
_SIDE_NAMES = ("first", "first_weight", "first_bias", "second", "second_weight", "second_bias")
_CALL = {field.name: _SCHEMA_TYPES[field.type] for field in dataclasses.fields(Options)}
_CALL |= dict.fromkeys(("target", "position_weight", "divisor", "chosen", "uniforms"), "Tensor?")
_CALL |= dict.fromkeys(("top_classes", "top_log_probs", "top_log_rest"), "Tensor?")
_CALL |= {
    "dtype": "ScalarType",
    "loss_dtype": "ScalarType",
    "predict": "bool",
    "entropy": "bool",
    "shares_head": "bool",
}
_CALL_NAMES = tuple(_CALL)
_COMPARISON = {field.name: _SCHEMA_TYPES[field.type].rstrip("?") + "?" for field in dataclasses.fields(Comparison)}
_COMPARISON_NAMES = tuple(_COMPARISON)
_ARGUMENTS = dict.fromkeys(_SIDE_NAMES, "Tensor?") | _CALL | {"second_dtype": "ScalarType?", "wanted": "bool[]"}
_ARGUMENTS |= {f"comparison_{name}": kind for name, kind in _COMPARISON.items()}
_ARGUMENT_NAMES = tuple(_ARGUMENTS)
_TENSOR_NAMES = tuple(name for name, kind in _ARGUMENTS.items() if kind == "Tensor?")

_CARRIED_NAMES = tuple(f"carried_{number}" for number in range(len(_SIDE_NAMES)))  # the sums, or the sample
KNOWN_NAMES = (*BUFFER_NAMES, "reciprocal", *_CARRIED_NAMES)  # what the backward operator is told of the forward pass
RESULT_NAMES = ("result", *KNOWN_NAMES)
_BACKWARD_NAMES = (*_ARGUMENT_NAMES, *[f"known_{name}" for name in KNOWN_NAMES], "upstream")


def run(call: Call, sides: list[Side]) -> tuple[Tensor, Statistics]:
    """As `KernelLoss`. An operator takes no ensemble and keeps no logits, so the graph itself may make them."""
    first, *others = sides
    if call.comparison is not None and others:
        others = [mixed(others, call.comparison.temperature)]
    may_keep = not call.recompute and call.gradient_samples is None and call.comparison is None
    if may_keep and first.wants_weight and call.dtype.itemsize == 2 and first.rows.shape[0] <= 2 * first.rows.shape[1]:
        ignored = plans.ignored_rows(call)
        if ignored is not None:  # A NaN in an ignored row would reach the weight's gradient.
            first = Side(first.rows.masked_fill(ignored[:, None], 0), first.weight, first.bias, first.dtype)
        first = Side(logits_of(first), None, None, first.dtype, wants_rows=True)
    results = present(RESULT_NAMES, torch.ops.xentw.loss.default(*flatten(call, [first, *others])))
    return results["result"], Statistics.from_buffers(results)


def flatten(call: Call, sides: list[Side]) -> list[object]:
    """The operator's arguments, in the order of its schema."""
    tensors: list[Tensor | None] = []
    wanted: list[bool] = []
    for side in sides:
        tensors += [side.rows, side.weight, side.bias]
        wanted += [side.wants_rows, side.wants_weight, side.wants_bias]
    if len(sides) == 1:
        tensors += [None, None, None]
        wanted += [False, False, False]
    second_dtype = sides[1].dtype if len(sides) > 1 else None
    comparison = [None if call.comparison is None else getattr(call.comparison, name) for name in _COMPARISON_NAMES]
    return [*tensors, *[getattr(call, name) for name in _CALL_NAMES], second_dtype, wanted, *comparison]


def unflatten(flat: Flat) -> tuple[Call, list[Side]]:
    dtypes = [flat["dtype"]] if flat["second"] is None else [flat["dtype"], flat["second_dtype"]]
    sides = autograd.sides_from([flat[name] for name in _SIDE_NAMES], dtypes, flat["wanted"])
    classes = [side.rows.shape[-1] if side.weight is None else side.weight.shape[0] for side in sides]
    call = Call(**{name: flat[name] for name in _CALL_NAMES})
    call.classes = call.all_classes = classes[0]
    call.compared_classes = classes[-1]
    call.is_fused = any(side.weight is not None for side in sides)
    call.wants_gradients = any(flat["wanted"])
    if flat["comparison_symmetric"] is not None:
        call.comparison = Comparison(**{name: flat[f"comparison_{name}"] for name in _COMPARISON_NAMES})
    return call, sides


def present(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """A result that is absent crosses as an empty tensor of booleans."""
    return {name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor.dtype != torch.bool}


def _padded(names: Sequence[str], results: Mapping[str, Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    found = [results.get(name) for name in names]
    return tuple(like.new_empty(0, dtype=torch.bool) if tensor is None else tensor for tensor in found)


def _loss(*arguments: object) -> tuple[Tensor, ...]:
    call, sides = unflatten(dict(zip(_ARGUMENT_NAMES, arguments, strict=True)))
    _check_again(call, sides)
    choose_kernels(call, sides)
    result, statistics, reciprocal, carried = autograd.forward_pass(autograd.make_objective(call), sides)
    if isinstance(reciprocal, float):
        reciprocal = result.new_full((), reciprocal)
    results = {"result": result, "reciprocal": reciprocal, **statistics.buffers()}
    return _padded(RESULT_NAMES, results | dict(zip(_CARRIED_NAMES, carried, strict=False)), result)


def _loss_shapes(*arguments: object) -> tuple[Tensor, ...]:
    call, sides = unflatten(dict(zip(_ARGUMENT_NAMES, arguments, strict=True)))
    count, lines = call.target.shape[0], objective_class(call).shapes(call)
    floats: dict[str, Sequence[int]] = {"rows": (RowTable.height, count), "result": ()}
    integers: dict[str, Sequence[int]] = {"checked_target": (count,)}
    if call.chosen is not None:
        floats["result"] = (call.chosen.shape[1] + 1 + call.entropy, count)
    elif call.reduction == "none":
        floats["result"] = (count,)
    elif call.reduction == "mean":
        floats["reciprocal"] = ()
    if call.predict:
        integers["prediction"] = (count,)
    if call.entropy:
        floats["entropy"] = (count,)
    if lines.second_rows:
        floats["second_rows"] = (RowTable.height, count)
    if lines.term:
        floats["term"] = (lines.term, count)
    if lines.per_entry:
        floats["per_entry"] = (lines.per_entry, count)

    results: dict[str, Tensor | None] = {}
    for shapes, dtype in ((floats, call.loss_dtype), (integers, torch.int64)):
        results |= {name: call.target.new_empty(shape, dtype=dtype) for name, shape in shapes.items()}
    plan = plans.plan_of(call, sides) if call.is_fused else None
    if plan == "sample":
        results |= zip(_CARRIED_NAMES, sample.new_sample(call), strict=False)
    elif plan == "accumulate":
        sums = accumulate.flattened(accumulate.new_sums(call, sides, torch.empty))
        results |= zip(_CARRIED_NAMES, sums, strict=False)
    return _padded(RESULT_NAMES, results, call.target)


def _gradients(*arguments: object) -> tuple[Tensor, ...]:
    flat: Flat = dict(zip(_BACKWARD_NAMES, arguments, strict=True))
    call, sides = unflatten(flat)
    call.target = call.target.long()
    known = {name: flat[f"known_{name}"].contiguous() for name in KNOWN_NAMES if flat[f"known_{name}"] is not None}
    carried = [known[name] for name in _CARRIED_NAMES if name in known]
    choose_kernels(call, sides)
    if call.is_fused:
        plans.choose(call, sides)
    if call.plan == "accumulate" or (call.plan == "sample" and not carried):  # traced for other gradients than these
        call.plan = "recompute"
    objective, statistics = autograd.make_objective(call), Statistics.from_buffers(known)
    with torch.no_grad():
        made = autograd.backward_pass(objective, sides, statistics, carried, flat["upstream"], known.get("reciprocal"))
        promised = list(_gradients_shapes(*arguments))
        for number, gradient in enumerate(made):
            if gradient is not None:  # Plain torch chooses its own layout.
                out = promised[number]
                promised[number] = gradient if gradient.stride() == out.stride() else out.copy_(gradient)
    return tuple(promised)


def _gradients_shapes(*arguments: object) -> tuple[Tensor, ...]:
    flat: Flat = dict(zip(_BACKWARD_NAMES, arguments, strict=True))
    call, sides = unflatten(flat)
    wanted = {name: flat[name] for name, is_wanted in zip(_SIDE_NAMES, flat["wanted"], strict=True) if is_wanted}
    if call.shares_head:
        wanted = {name: like for name, like in wanted.items() if name not in ("second_weight", "second_bias")}
    if call.is_fused:
        return _padded(_SIDE_NAMES, {name: like.new_empty(like.shape) for name, like in wanted.items()}, call.target)
    block, results = autograd.whole_block(call, sides, is_real=False), {}
    for name, scores in (("first", block.first), ("second", block.second)):
        if name in wanted and scores is not None:
            dense = scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, is_planar(scores)))
            results[name] = dense.reshape(wanted[name].shape)
    return _padded(_SIDE_NAMES, results, call.target)


def _check_again(call: Call, sides: list[Side]) -> None:
    """A recorded graph may be given other tensors than it was traced with, and kernels read raw memory."""
    dtype, device = call.loss_dtype, call.target.device
    call.target = call.target.long().contiguous()
    if call.position_weight is not None:
        call.position_weight = call.position_weight.to(device, dtype).contiguous()
    if call.divisor is not None:
        call.divisor = call.divisor.to(device, dtype)
    count = sides[0].rows.shape[:-1].numel()
    check_fit(call, (count,), 1, call.classes)
    counts = [side.rows.shape[:-1].numel() for side in sides]
    for name in ("chosen", "top_classes", "top_log_probs", "top_log_rest"):
        if (entries := getattr(call, name)) is not None:
            setattr(call, name, entries.to(dtype if "log" in name else torch.int64).contiguous())
            counts.append(len(entries))
    if call.uniforms is not None:
        counts.append(call.uniforms.shape[-1])
    if set(counts) != {count}:
        raise ValueError("both sides must have one shape and class axis")


def _remember(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    flat = dict(zip(_ARGUMENT_NAMES, inputs, strict=True))
    _, *others = output
    ctx.save_for_backward(*[flat.pop(name) for name in _TENSOR_NAMES], *others)
    ctx.plain_values = flat
    ctx.mark_non_differentiable(*others)


def _differentiate(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = iter(ctx.saved_tensors)
    flat = {name: next(saved) for name in _TENSOR_NAMES} | ctx.plain_values
    known = present(KNOWN_NAMES, list(saved))
    # A recorded graph may be run on tensors that want other gradients than those that it was traced with.
    wanted = list(ctx.needs_input_grad[: len(_SIDE_NAMES)])
    is_as_traced = wanted == flat["wanted"]
    flat["wanted"] = wanted
    call, sides = unflatten(flat)
    sums = [known.get(name) for name in _CARRIED_NAMES]
    has_sums = call.is_fused and call.wants_gradients and plans.plan_of(call, sides) == "accumulate"

    gradients: FlatTensors
    if torch.is_grad_enabled():
        gradients = reference.gradients(call, sides, upstream)
    elif has_sums and is_as_traced:
        grad_output = GradOutput(values=upstream, factor=known.get("reciprocal"))
        gradients = accumulate.scaled(sums, sides, grad_output, in_place=False)
    else:
        if has_sums:
            known = {name: tensor for name, tensor in known.items() if name not in _CARRIED_NAMES}
        arguments = [flat[name] for name in _ARGUMENT_NAMES] + [known.get(name) for name in KNOWN_NAMES]
        found = present(_SIDE_NAMES, torch.ops.xentw.gradients.default(*arguments, upstream))
        gradients = [found.get(name) for name in _SIDE_NAMES]
    return (*gradients, *[None] * (len(_ARGUMENT_NAMES) - len(gradients)))


def _schema(arguments: Mapping[str, str], results: int) -> str:
    listed = ", ".join(f"{kind} {name}" for name, kind in arguments.items())
    return f"({listed}) -> ({', '.join('Tensor' for _ in range(results))})"


torch.library.define("xentw::loss", _schema(_ARGUMENTS, len(RESULT_NAMES)))
torch.library.impl("xentw::loss", "default", _loss)
torch.library.register_fake("xentw::loss", _loss_shapes)
torch.library.register_autograd("xentw::loss", _differentiate, setup_context=_remember)

torch.library.define(
    "xentw::gradients", _schema(dict.fromkeys(_BACKWARD_NAMES, "Tensor?") | _ARGUMENTS, len(_SIDE_NAMES))
)
torch.library.impl("xentw::gradients", "default", _gradients)
torch.library.register_fake("xentw::gradients", _gradients_shapes)
