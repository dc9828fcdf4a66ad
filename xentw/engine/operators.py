"""The passes as `torch.library` operators, which a tracer records as one step, with a gradient.

An operator takes only tensors and plain values, so a call crosses by name: `flatten` and `unflatten` are the two
sides of that boundary. The dispatcher would double the time of a small input, so an unwatched call goes around it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xentw.engine import passes, reference, shapes
from xentw.engine.call import Call, CallGradients, Comparison, Sources, Wanted
from xentw.engine.flattening import (
    SOURCE_NAMES,
    flatten_gradients,
    flatten_sources,
    unflatten_gradients,
    unflatten_sources,
)
from xentw.engine.objectives import objective_class
from xentw.engine.options import Options
from xentw.engine.projection import passes as projection
from xentw.engine.projection import sample
from xentw.engine.projection.accumulate import Sums, scaled
from xentw.engine.projection.plans import Plan, choose_plan
from xentw.engine.projection.sides import sides_of
from xentw.engine.route import Path, Route, kernel_route
from xentw.engine.sources import TopK, count_classes, rows_of
from xentw.engine.statistics import BUFFER_NAMES, Statistics
from xentw.kernels.interface import GradOutput, arithmetic_dtype, gradient_strides, is_planar
from xentw.kernels.tables import RowTable

Flat = Mapping[str, Any]  # an operator's arguments by name: what the dispatcher hands over is untyped
Results = dict[str, Tensor]

_SCHEMA_TYPES: dict[object, str] = {Tensor | None: "Tensor?", int | None: "int?", float | None: "float?"}
_SCHEMA_TYPES |= {float: "float", int: "SymInt", str: "str", bool: "bool"}
_OPTIONS = {field.name: _SCHEMA_TYPES[field.type] for field in dataclasses.fields(Options)}
_COMPARISON = {field.name: _SCHEMA_TYPES[field.type] + "?" for field in dataclasses.fields(Comparison)}
_CALL_TENSORS = ("target", "position_weight", "denominator", "chosen")
_CALL_VALUES = {
    "dtype": "ScalarType",
    "second_dtype": "ScalarType?",
    "predict": "bool",
    "entropy": "bool",
    "shares_head": "bool",
}
_ARGUMENTS = dict.fromkeys((*SOURCE_NAMES, *_CALL_TENSORS, "top_classes", "top_log_probs"), "Tensor?")
_ARGUMENTS |= _OPTIONS | _COMPARISON | _CALL_VALUES | {"wanted_flags": "bool[]"}
ARGUMENT_NAMES = tuple(_ARGUMENTS)
_OPTION_NAMES = tuple(_OPTIONS)
_COMPARISON_NAMES = tuple(_COMPARISON)
_CALL_NAMES = (*_CALL_TENSORS, *_CALL_VALUES)
_TENSOR_NAMES = tuple(name for name, kind in _ARGUMENTS.items() if kind == "Tensor?")

KNOWN_NAMES = (*BUFFER_NAMES, "reciprocal")  # what the backward operator is told of the forward pass
_SUM_NAMES = tuple(f"sum_of_{name}" for name in SOURCE_NAMES)
RESULT_NAMES = ("result", *KNOWN_NAMES, "weight_unit", *_SUM_NAMES)
_BACKWARD_NAMES = (*ARGUMENT_NAMES, *[f"known_{name}" for name in KNOWN_NAMES], "upstream")


def flatten(call: Call, sources: Sources) -> list[object]:
    """In the order of ARGUMENT_NAMES."""
    flat: dict[str, object] = dict(zip(SOURCE_NAMES, flatten_sources(sources), strict=True))
    for name in _CALL_NAMES:
        flat[name] = getattr(call, name)
    for name in _OPTION_NAMES:
        flat[name] = getattr(call.options, name)
    for name in _COMPARISON_NAMES:
        flat[name] = None if call.comparison is None else getattr(call.comparison, name)
    flat["top_classes"] = None if call.top_k is None else call.top_k.classes
    flat["top_log_probs"] = None if call.top_k is None else call.top_k.log_probs
    first, second = call.wanted, call.second_wanted
    flat["wanted_flags"] = [first.rows, first.weight, first.bias, second.rows, second.weight, second.bias]
    return [flat[name] for name in ARGUMENT_NAMES]


def unflatten(flat: Flat) -> tuple[Call, Sources]:
    sources = unflatten_sources([flat[name] for name in SOURCE_NAMES])
    wants = dict(zip(SOURCE_NAMES, flat["wanted_flags"], strict=True))
    call = Call(
        options=Options(**{name: flat[name] for name in _OPTION_NAMES}),
        classes=count_classes(sources.first),
        wanted=Wanted(rows=wants["first"], weight=wants["first_weight"], bias=wants["first_bias"]),
        second_wanted=Wanted(rows=wants["second"], weight=wants["second_weight"], bias=wants["second_bias"]),
        **{name: flat[name] for name in _CALL_NAMES},
    )
    if flat["symmetric"] is not None:
        call.comparison = Comparison(**{name: flat[name] for name in _COMPARISON_NAMES})
        if sources.second is not None:
            call.comparison.compared_classes = count_classes(sources.second)
    if flat["top_classes"] is not None:
        call.top_k = TopK(classes=flat["top_classes"], log_probs=flat["top_log_probs"])
    return call, sources


def run(call: Call, sources: Sources) -> tuple[Tensor, Statistics]:
    results = present(RESULT_NAMES, torch.ops.xentw.loss.default(*flatten(call, sources)))
    return results["result"], Statistics.from_buffers(results)


def backward_of(done: passes.Forward, sources: Sources, upstream: Tensor) -> CallGradients:
    """For a tracer that watches the backward pass of a forward pass that it did not see."""
    return _backward(done.objective.call, sources, _results_of(done), upstream)


def present(names: Sequence[str], tensors: Sequence[Tensor]) -> Results:
    """A result that is absent crosses as an empty tensor of booleans."""
    return {name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor.dtype != torch.bool}


def _padded(names: Sequence[str], results: Mapping[str, Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    found = [results.get(name) for name in names]
    return tuple(like.new_empty(0, dtype=torch.bool) if tensor is None else tensor for tensor in found)


def _results_of(done: passes.Forward) -> Results:
    results: dict[str, Tensor | None] = {**done.statistics.buffers()}
    if isinstance(done.reciprocal, float):
        results["reciprocal"] = done.statistics.rows.table.buffer.new_full((), done.reciprocal)
    else:
        results["reciprocal"] = done.reciprocal
    if done.carried is not None and done.carried.sums is not None:
        results["weight_unit"] = done.carried.sums.weight_unit
        results |= zip(_SUM_NAMES, flatten_gradients(done.carried.sums.gradients), strict=True)
    return {name: tensor for name, tensor in results.items() if tensor is not None}


def _backward(call: Call, sources: Sources, results: Results, upstream: Tensor) -> CallGradients:
    if any(name in results for name in _SUM_NAMES):
        totals = unflatten_gradients([results.get(name) for name in _SUM_NAMES])
        sums = Sums(gradients=totals, weight_unit=results.get("weight_unit"))
        return scaled(sums, sources, GradOutput(values=upstream, factor=results.get("reciprocal")), in_place=False)
    known = [results.get(name) for name in KNOWN_NAMES]
    gradients = present(SOURCE_NAMES, torch.ops.xentw.gradients.default(*flatten(call, sources), *known, upstream))
    return unflatten_gradients([gradients.get(name) for name in SOURCE_NAMES])


def _route(call: Call) -> Route:
    route = kernel_route(call)
    route.path = Path.OPERATOR
    return route


def _loss(*arguments: object) -> tuple[Tensor, ...]:
    call, sources = unflatten(dict(zip(ARGUMENT_NAMES, arguments, strict=True)))
    _check_again(call, sources)
    result, done = passes.forward(call, sources, _route(call))
    return _padded(RESULT_NAMES, {"result": result, **_results_of(done)}, result)


def _loss_shapes(*arguments: object) -> tuple[Tensor, ...]:
    flat = dict(zip(ARGUMENT_NAMES, arguments, strict=True))
    call, sources = unflatten(flat)
    count, lines = call.target.shape[0], objective_class(call).shapes(call)
    plan = choose_plan(call, sides_of(call, sources), count, may_keep=False) if sources.is_fused() else None

    floats: dict[str, Sequence[int]] = {"rows": (RowTable.height, count), "result": ()}
    integers: dict[str, Sequence[int]] = {"checked_target": (count,)}
    if call.chosen is not None:
        floats["result"] = (lines.per_entry + call.entropy, count)
    elif call.options.reduction == "none":
        floats["result"] = (count,)
    elif call.options.reduction == "mean":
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
    if plan is Plan.SAMPLE:
        integers["sample_classes"] = floats["sample_values"] = (sample.entries_a_row(call), count)
    if plan is Plan.ACCUMULATE:
        floats |= {f"sum_of_{name}": tensor.shape for name, tensor in _wanted_tensors(flat).items()}
        if torch.float16 in (call.dtype, call.second_dtype):
            floats["weight_unit"] = ()

    results = {name: call.target.new_empty(shape, dtype=arithmetic_dtype(call.dtype)) for name, shape in floats.items()}
    results |= {name: call.target.new_empty(shape, dtype=torch.int64) for name, shape in integers.items()}
    return _padded(RESULT_NAMES, results, call.target)


def _wanted_tensors(flat: Flat) -> Results:
    return {name: flat[name] for name, wanted in zip(SOURCE_NAMES, flat["wanted_flags"], strict=True) if wanted}


def _gradients(*arguments: object) -> tuple[Tensor, ...]:
    flat: Flat = dict(zip(_BACKWARD_NAMES, arguments, strict=True))
    call, sources = unflatten(flat)
    known = {name: flat[f"known_{name}"].contiguous() for name in KNOWN_NAMES if flat[f"known_{name}"] is not None}
    route, statistics = _route(call), Statistics.from_buffers(known)
    objective, carried = objective_class(call)(call, route.backend), None
    if sources.is_fused():
        carried = projection.prepare(objective, sources, route, statistics.rows.checked_target == call.classes)
        if carried.plan is Plan.ACCUMULATE:  # The forward pass, which no tracer saw, kept its logits instead.
            carried.plan = Plan.RECOMPUTE
    done = passes.Forward(
        objective=objective, statistics=statistics, reciprocal=known.get("reciprocal"), carried=carried
    )
    with torch.no_grad():
        made = flatten_gradients(passes.backward(done, sources, route, flat["upstream"]))
        promised = _gradients_shapes(*arguments)
        # Plain torch chooses its own layout.
        return tuple(_laid_out_as(out, gradient) for out, gradient in zip(promised, made, strict=True))


def _laid_out_as(promised: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return promised
    return gradient if gradient.stride() == promised.stride() else promised.copy_(gradient)


def _gradients_shapes(*arguments: object) -> tuple[Tensor, ...]:
    flat = dict(zip(_BACKWARD_NAMES, arguments, strict=True))
    call, sources = unflatten(flat)
    wanted = _wanted_tensors(flat)
    if sources.is_fused():
        return _padded(SOURCE_NAMES, {name: like.new_empty(like.shape) for name, like in wanted.items()}, call.target)
    block, results = passes.whole_block(call, sources), {}
    for name, scores in (("first", block.first), ("second", block.second)):
        if name in wanted and scores is not None:
            dense = scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, is_planar(scores)))
            results[name] = dense.reshape(wanted[name].shape)
    return _padded(SOURCE_NAMES, results, call.target)


def _check_again(call: Call, sources: Sources) -> None:
    """A recorded graph may be given other tensors than it was traced with, and kernels read raw memory."""
    dtype, device = arithmetic_dtype(call.dtype), call.target.device
    call.target = call.target.long().contiguous()
    if call.position_weight is not None:
        call.position_weight = call.position_weight.to(device, dtype).contiguous()
    if call.denominator is not None:
        call.denominator = call.denominator.to(device, dtype)
    positions = torch.Size([rows_of(sources.first).shape[:-1].numel()])
    shape = torch.Size([*positions, call.classes])
    extent = shapes.Extent(shape=shape, axis=1, classes=call.classes, positions=positions, dtype=call.dtype)
    shapes.check_target(call.target, extent)
    shapes.check_weights(call.options, call.position_weight, extent)
    if sources.second is not None and rows_of(sources.second).shape[:-1].numel() != positions.numel():
        raise ValueError("both sides must have one shape and class axis")


def _remember(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    flat = dict(zip(ARGUMENT_NAMES, inputs, strict=True))
    _, *others = output
    ctx.save_for_backward(*[flat.pop(name) for name in _TENSOR_NAMES], *others)
    ctx.plain_values = flat
    ctx.mark_non_differentiable(*others)


def _differentiate(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = iter(ctx.saved_tensors)
    flat = {name: next(saved) for name in _TENSOR_NAMES} | ctx.plain_values
    results = present([name for name in RESULT_NAMES if name != "result"], list(saved))
    # A recorded graph may be run on tensors that want other gradients than those that it was traced with.
    needed = dict(zip(ARGUMENT_NAMES, ctx.needs_input_grad, strict=True))
    wanted = [needed[name] for name in SOURCE_NAMES]
    if wanted != flat["wanted_flags"] and not flat["shares_head"]:
        flat["wanted_flags"] = wanted
        results = {name: tensor for name, tensor in results.items() if name not in _SUM_NAMES}
    call, sources = unflatten(flat)
    if torch.is_grad_enabled():
        gradients = reference.gradients(call, flatten_sources(sources), None, upstream, wanted)
    else:
        gradients = flatten_gradients(_backward(call, sources, results, upstream))
    by_name = dict(zip(SOURCE_NAMES, gradients, strict=True))
    return tuple(by_name.get(name) for name in ARGUMENT_NAMES)


def _schema(arguments: Mapping[str, str], results: int) -> str:
    listed = ", ".join(f"{kind} {name}" for name, kind in arguments.items())
    return f"({listed}) -> ({', '.join('Tensor' for _ in range(results))})"


torch.library.define("xentw::loss", _schema(_ARGUMENTS, len(RESULT_NAMES)))
torch.library.impl("xentw::loss", "default", _loss)
torch.library.register_fake("xentw::loss", _loss_shapes)
torch.library.register_autograd("xentw::loss", _differentiate, setup_context=_remember)

torch.library.define(
    "xentw::gradients", _schema(dict.fromkeys(_BACKWARD_NAMES, "Tensor?") | _ARGUMENTS, len(SOURCE_NAMES))
)
torch.library.impl("xentw::gradients", "default", _gradients)
torch.library.register_fake("xentw::gradients", _gradients_shapes)
