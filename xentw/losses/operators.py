"""The passes as `torch.library` operators, which a tracer records as one step, with a gradient.

The dispatcher would double the time of a small input, so a call that nothing is watching goes around them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xentw.engine.options import DECLARED, Options
from xentw.kernels.interface import LINES, Measures, Upstream, arithmetic_dtype, gradient_strides, is_planar
from xentw.losses import passes, reference
from xentw.losses.inputs import Inputs, check_targets
from xentw.losses.passes import Gradients
from xentw.losses.plan import Plan, contiguous, make_plan


def run(options: Options, inputs: Inputs, dtypes: list[torch.dtype], predict: bool) -> tuple[Tensor, Measures]:
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs.sides]
    results = torch.ops.xentw.loss.default(*_flat(options, inputs, dtypes), wanted, predict)
    return results[0], Measures(*_present(results[2:7]))


def backward(
    options: Options, inputs: Inputs, dtypes: Any, measures: Measures, upstream: Upstream, wanted: Any, early: Any
) -> Gradients:
    if early is not None and all(made is not None for made, want in zip(early, wanted, strict=True) if want):
        return passes.scaled(early, inputs, upstream, False)
    each, factor = (measures.table.new_full((), part) if isinstance(part, float) else part for part in upstream)
    arguments = (*_flat(options, inputs, dtypes), list(wanted), *measures, each, factor)
    return _present(torch.ops.xentw.gradients.default(*arguments))[: len(wanted)]


# The operators' arguments follow from `Options`. A result that is absent is an empty tensor of booleans.
_TYPES = {Tensor | None: "Tensor?", int | None: "int?", float | None: "float?", float: "float", str: "str"}
_SIDES = [f"{side}{part}" for side in ("first", "second") for part in ("", "_weight", "_bias")]
_CALL = [f"Tensor? {name}" for name in (*_SIDES, *Inputs._fields[1:])]
_CALL += [f"{_TYPES[kind]} {name}" for name, (kind, _) in DECLARED.items()]
_CALL += ["ScalarType first_dtype", "ScalarType? second_dtype", "bool[] wanted"]
_KNOWN = [f"Tensor? {name}" for name in (*Measures._fields, *Upstream._fields)]
torch.library.define("xentw::loss", f"({', '.join(_CALL)}, bool predict) -> ({', '.join(['Tensor'] * 13)})")
torch.library.define("xentw::gradients", f"({', '.join(_CALL + _KNOWN)}) -> ({', '.join(['Tensor'] * 6)})")


def _flat(options: Options, inputs: Inputs, dtypes: list[torch.dtype]) -> list[Any]:
    sides = [*inputs.sides, None, None, None][:6]
    return [*sides, inputs.target, inputs.position_weight, inputs.denominator, *options, *[*dtypes, None][:2]]


def _regroup(arguments: Sequence[Any]) -> tuple[Options, Inputs, list[torch.dtype], Sequence[Any]]:
    end = 9 + len(Options._fields)
    dtypes = [dtype for dtype in arguments[end : end + 2] if dtype is not None]
    inputs = Inputs(tuple(arguments[: 3 * len(dtypes)]), *arguments[6:9])
    return Options(*arguments[9:end]), inputs, dtypes, arguments[end + 2 :]


def _present(results: Sequence[Tensor]) -> list[Any]:
    return [None if result.dtype == torch.bool else result for result in results]


def _padded(results: Sequence[Tensor | None], count: int, like: Tensor) -> tuple[Tensor, ...]:
    padded = [*results, *[None] * count][:count]
    return tuple(like.new_empty(0, dtype=torch.bool) if result is None else result for result in padded)


def _loss(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs, dtypes, (wanted, predict) = _regroup(arguments)
    plan = make_plan(options, inputs.classes(), dtypes, inputs.target.device)
    loss, reciprocal, measures, early = passes.forward(plan, _checked(plan, inputs), predict, wanted)
    reciprocal = loss.new_full((), reciprocal) if isinstance(reciprocal, float) else reciprocal
    return _padded([loss, reciprocal, *measures, *(early or ())], 13, loss)


def _loss_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs, dtypes, (wanted, predict) = _regroup(arguments)
    count, summed, paired = inputs.target.shape[0], options.reduction != "none", len(dtypes) > 1

    def new(shape: Sequence[int], present: bool = True, dtype: Any = arithmetic_dtype(dtypes[0])) -> Tensor | None:  # noqa: B008
        return inputs.target.new_empty(shape, dtype=dtype) if present else None

    results = [new(() if summed else (count,)), new((), options.reduction == "mean"), new((LINES, count))]
    results += [new((count,), True, torch.int64), new((count,), predict, torch.int64)]
    results += [new((LINES, count), paired and options.divergence == "rdrop"), new((LINES, count), paired)]
    early = [new(side.shape) if want else None for side, want in zip(inputs.sides, wanted, strict=True)]
    return _padded(results + (early if summed and inputs.fused() else []), 13, inputs.target)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs, dtypes, (wanted, *known, each, factor) = _regroup(arguments)
    plan = make_plan(options, inputs.classes(), dtypes, inputs.target.device)
    measures = Measures._make(None if part is None else part.contiguous() for part in known)
    with torch.no_grad():
        gradients = passes.backward(plan, inputs, measures, Upstream(passes.dense(each), factor), wanted)
    if plan.backend not in ("cpu", "triton"):  # plain torch chooses its own layout
        promised = _gradients_shapes(*arguments)
        gradients = [None if made is None else out.copy_(made) for made, out in zip(gradients, promised, strict=False)]
    return _padded(gradients, 6, inputs.target)


def _gradients_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    _, inputs, _, (wanted, *_) = _regroup(arguments)
    results = [side.new_empty(side.shape) if want else None for side, want in zip(inputs.sides, wanted, strict=True)]
    for side, scores in enumerate([] if inputs.fused() else passes.as_groups(inputs)):
        dense = scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, is_planar(scores)))
        results[3 * side] = dense.reshape(inputs.sides[3 * side].shape) if wanted[3 * side] else None
    return _padded(results, 6, inputs.target)


def _checked(plan: Plan, inputs: Inputs) -> Inputs:
    """A recorded graph may be given other tensors than it was traced with, and kernels read raw memory."""
    target = inputs.target.long().contiguous()
    dtype = arithmetic_dtype(plan.dtypes[0])
    weight, denominator = (
        None if tensor is None else contiguous(tensor, dtype, target.device) for tensor in inputs[2:]
    )
    shape = torch.Size((inputs.sides[0].shape[:-1].numel(), inputs.classes()))
    check_targets(plan.options, target, weight, shape, 1)
    return Inputs(inputs.sides, target, weight, denominator)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:11], *output[1:])  # the sides, the rest of `Inputs`, and the two class vectors
    ctx.others = inputs[11:]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, of_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    options, inputs, dtypes = _regroup((*saved[:11], *ctx.others))[:3]
    wanted, (reciprocal, *results) = ctx.needs_input_grad[: len(inputs.sides)], _present(saved[11:])
    if torch.is_grad_enabled():
        gradients = reference.gradients(options, inputs, dtypes, of_loss, wanted)
    else:
        upstream, early = Upstream(of_loss, reciprocal), results[5:][: len(wanted)]
        gradients = backward(options, inputs, dtypes, Measures(*results[:5]), upstream, wanted, early)
    return (*gradients, *[None] * (11 + len(ctx.others) - len(gradients)))


for _name, _real, _fake in (("loss", _loss, _loss_shapes), ("gradients", _gradients, _gradients_shapes)):
    torch.library.impl(f"xentw::{_name}", "default", _real)
    torch.library.register_fake(f"xentw::{_name}", _fake)
torch.library.register_autograd("xentw::loss", _differentiate, setup_context=_remember)
