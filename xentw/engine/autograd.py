"""The passes as an autograd function, for a call that no tracer is watching."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xentw._compat.torch import is_batched, is_traced, needs_plain_torch, version_of
from xentw.engine import operators, passes, reference
from xentw.engine.call import Call, Sources
from xentw.engine.flattening import SOURCE_NAMES, FlatTensors, flatten_gradients, flatten_sources, unflatten_sources
from xentw.engine.route import Route
from xentw.engine.sources import Ensemble
from xentw.engine.statistics import Statistics


@dataclass(kw_only=True)
class _State:
    """All but the sources' tensors, which autograd saves. The targets are not saved, so a caller may reuse them."""

    call: Call
    route: Route
    ensemble: Ensemble | None
    versions: tuple[int, ...] = ()
    done: passes.Forward | None = None
    has_logits: bool = False  # among the saved tensors, and not yet overwritten


class _Context(Protocol):
    state: _State
    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def run(call: Call, sources: Sources, route: Route) -> tuple[Tensor, Statistics]:
    state = _State(call=call, route=route, ensemble=sources.second if isinstance(sources.second, Ensemble) else None)
    result = _Loss.apply(state, *flatten_sources(sources))
    assert state.done is not None
    return result, state.done.statistics


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, state: _State, *tensors: Tensor | None) -> Tensor:
        result, done = passes.forward(state.call, unflatten_sources(tensors, state.ensemble), state.route)
        # Kept logits go through autograd too, so that checkpointing and offloading see them.
        logits: Sequence[Tensor | None] = ()
        if done.carried is not None and done.carried.logits:
            logits, done.carried.logits = done.carried.logits, []
            state.has_logits = True
        ctx.save_for_backward(*tensors, *logits)
        state.done = done
        state.versions = _versions(state.call)
        ctx.state = state
        return result

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        state, saved = ctx.state, ctx.saved_tensors
        call, done = state.call, state.done
        assert done is not None
        tensors = saved[: len(SOURCE_NAMES)]
        if torch.is_grad_enabled() or is_batched(upstream) or needs_plain_torch():
            return None, *_differentiable_gradients(state, tensors, upstream, ctx.needs_input_grad[1:])

        sources = unflatten_sources(tensors, state.ensemble)
        if is_traced(upstream) and call.shard is None and state.ensemble is None:
            return None, *flatten_gradients(operators.backward_of(done, sources, upstream))
        if state.has_logits and done.carried is not None:
            # Through `.data`, or autograd would take their overwriting for a fault, and refuse a second backward.
            done.carried.logits = [None if logits is None else logits.data for logits in saved[len(SOURCE_NAMES) :]]
            state.has_logits = False
        return None, *flatten_gradients(passes.backward(done, sources, state.route, upstream))


def _differentiable_gradients(
    state: _State, tensors: FlatTensors, upstream: Tensor, wanted: Sequence[bool]
) -> FlatTensors:
    if state.call.spread_classes() is not None:
        raise RuntimeError("a loss over shards of the classes has no double backward: gather the logits first")
    if state.versions != _versions(state.call):
        raise RuntimeError("a target or a weight that a double backward needs was changed in place")
    return reference.gradients(state.call, tensors, state.ensemble, upstream, wanted)


def _versions(call: Call) -> tuple[int, ...]:
    options = call.options
    tensors = (call.target, call.position_weight, call.denominator, options.weight, options.smoothing_prior)
    return tuple([version_of(tensor) for tensor in tensors if tensor is not None])
