"""The passes under autograd: as a function for plain calls, and as one operator for a tracer to record.

The dispatcher would double the time of a small input, so a call that nothing is watching goes around it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xentw.kernels.interface import LINES, Measures, Upstream, arithmetic_dtype, gradient_strides, is_planar
from xentw.kernels.tracing import is_traced, needs_plain_torch
from xentw.losses import passes, reference
from xentw.losses.inputs import Inputs
from xentw.losses.options import DECLARED, Options
from xentw.losses.passes import Gradients
from xentw.losses.plan import Plan, make_plan


def run(plan: Plan, inputs: Inputs, predict: bool) -> tuple[Tensor, Measures]:
    found: list[Measures] = []
    return _apply((plan, inputs, predict, torch.is_grad_enabled(), found), *inputs.sides), found[0]


def run_traced(options: Options, inputs: Inputs, dtypes: list[torch.dtype], predict: bool) -> tuple[Tensor, Measures]:
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs.sides]
    results = torch.ops.xentw.loss.default(*_flat(options, inputs, dtypes), wanted, predict)
    return results[0], Measures(*_present(results[2:7]))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *sides: Tensor | None) -> Tensor:
        plan, inputs, predict, recording, found = call
        wanted = ctx.needs_input_grad[1:] if recording else [False] * len(sides)
        loss, ctx.reciprocal, ctx.measures, ctx.early = passes.forward(plan, inputs, predict, wanted)
        found.append(ctx.measures)
        ctx.save_for_backward(*sides)
        # Not saved, because only a double backward reads them: a caller may reuse its targets' memory.
        ctx.plan, ctx.rest, ctx.versions = plan, inputs[1:], _versions(plan.options, inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, *of_loss: Tensor) -> tuple[Tensor | None, ...]:
        plan, inputs, wanted = ctx.plan, Inputs(ctx.saved_tensors, *ctx.rest), ctx.needs_input_grad[1:]
        if _wants_a_graph(of_loss[0]):
            if plan.shard is not None:
                raise RuntimeError("a loss over shards of the classes has no double backward: gather the logits first")
            if ctx.versions != _versions(plan.options, inputs):
                raise RuntimeError("a target or a weight that a double backward needs was changed in place")
            return None, *_by_autograd(plan.options, inputs, plan.dtypes, of_loss[0], wanted)
        # Handing the early gradients over saves a copy the size of the weight. A second backward makes them anew.
        early, ctx.early, upstream = ctx.early, None, Upstream(_dense(of_loss[0]), ctx.reciprocal)
        if is_traced(of_loss[0]) and plan.shard is None:
            return None, *_backward_traced(plan.options, inputs, plan.dtypes, ctx.measures, upstream, wanted, early)
        if early is not None:
            return None, *passes.scaled(early, inputs, upstream, plan.backend != "lean")
        return None, *passes.backward(plan, inputs, ctx.measures, upstream, wanted)


# `Function.apply` only serves `torch.func` before it calls this, and costs a small input a tenth of its time.
_apply = super(torch.autograd.Function, _Loss).apply


def _versions(options: Options, inputs: Inputs) -> list[int]:
    tensors = (*options[:2], *inputs[1:])
    return [tensor._version for tensor in tensors if tensor is not None and not tensor.is_inference()]


def _dense(upstream: Tensor) -> Tensor:
    return upstream.clone() if upstream._is_zerotensor() or upstream.is_neg() else upstream.contiguous()


def _wants_a_graph(upstream: Tensor) -> bool:
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(upstream) or needs_plain_torch()


def _by_autograd(options: Options, inputs: Inputs, dtypes: Any, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or a tensor that is given twice, or that another is made from, would count twice.
        sides = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in inputs.sides)
        loss = reference.evaluate(options, inputs._replace(sides=sides), dtypes, False).loss
    leaves: Any = [tensor for tensor, want in zip(sides, wanted, strict=True) if want]
    gradients = iter(torch.autograd.grad(loss, leaves, upstream, create_graph=graph))
    return [next(gradients) if want else None for want in wanted]


def _backward_traced(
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
    plan = make_plan(options, inputs.classes, dtypes, inputs.target.device)
    loss, reciprocal, measures, early = passes.forward(plan, _contiguous(inputs), predict, wanted)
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
    return _padded(results + (early if summed and inputs.fused else []), 13, inputs.target)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs, dtypes, (wanted, *known, each, factor) = _regroup(arguments)
    plan = make_plan(options, inputs.classes, dtypes, inputs.target.device)
    measures = Measures._make(None if part is None else part.contiguous() for part in known)
    with torch.no_grad():
        gradients = passes.backward(plan, inputs, measures, Upstream(_dense(each), factor), wanted)
    if plan.backend not in ("cpu", "triton"):  # plain torch chooses its own layout
        promised = _gradients_shapes(*arguments)
        gradients = [None if made is None else out.copy_(made) for made, out in zip(gradients, promised, strict=False)]
    return _padded(gradients, 6, inputs.target)


def _gradients_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    _, inputs, _, (wanted, *_) = _regroup(arguments)
    results = [side.new_empty(side.shape) if want else None for side, want in zip(inputs.sides, wanted, strict=True)]
    for side, scores in enumerate([] if inputs.fused else passes.as_groups(inputs)):
        dense = scores.new_empty_strided(scores.shape, gradient_strides(scores.shape, is_planar(scores)))
        results[3 * side] = dense.reshape(inputs.sides[3 * side].shape) if wanted[3 * side] else None
    return _padded(results, 6, inputs.target)


def _contiguous(inputs: Inputs) -> Inputs:
    """A recorded graph may be given other strides than it was traced with."""
    return Inputs(inputs.sides, *(None if tensor is None else tensor.contiguous() for tensor in inputs[1:]))  # type: ignore[arg-type]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:11], *output[1:])  # the sides, the rest of `Inputs`, and the two class vectors
    ctx.others = inputs[11:]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, of_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    options, inputs, dtypes = _regroup((*saved[:11], *ctx.others))[:3]
    wanted, (reciprocal, *results) = ctx.needs_input_grad[: len(inputs.sides)], _present(saved[11:])
    if torch.is_grad_enabled():
        gradients = _by_autograd(options, inputs, dtypes, of_loss, wanted)
    else:
        upstream, early = Upstream(of_loss, reciprocal), results[5:][: len(wanted)]
        gradients = _backward_traced(options, inputs, dtypes, Measures(*results[:5]), upstream, wanted, early)
    return (*gradients, *[None] * (11 + len(ctx.others) - len(gradients)))


for _name, _real, _fake in (("loss", _loss, _loss_shapes), ("gradients", _gradients, _gradients_shapes)):
    torch.library.impl(f"xentw::{_name}", "default", _real)
    torch.library.register_fake(f"xentw::{_name}", _fake)
torch.library.register_autograd("xentw::loss", _differentiate, setup_context=_remember)
