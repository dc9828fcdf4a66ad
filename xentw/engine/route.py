"""Which way a call takes through the engine. Nothing else asks what is watching, or whether values may be read."""

import enum
from dataclasses import dataclass

import torch

from xentw._compat.torch import is_recorded, is_traced, needs_plain_torch
from xentw.engine.call import Call, Sources
from xentw.engine.flattening import flatten_sources
from xentw.engine.sources import Projection
from xentw.kernels import choose_backend


class Path(enum.Enum):
    KERNELS = "a backend's kernels, under an autograd function"
    OPERATOR = "the same, as one operator that a tracer records"
    REFERENCE = "plain torch, differentiated by autograd"


@dataclass(kw_only=True)
class Route:
    path: Path
    backend: str  # under a tracer it stays as the caller named it, until the operator runs
    may_read_values: bool  # at no cost: to raise for a bad one, and to skip ignored rows
    may_wait: bool = False  # a large call may stall the device once, to find the ignored rows


def choose_route(call: Call, sources: Sources) -> Route:
    """Raises ValueError if the options ask for what the route cannot serve."""
    route = _route(call, sources)
    if call.options.gradient_samples is not None and call.wants_gradients():
        obstacle = _obstacle_to_sampling(call, sources, route)
        if obstacle is not None:
            raise ValueError(f"gradient_samples cannot serve this call: {obstacle}")
    return route


def kernel_route(call: Call) -> Route:
    """The route of real tensors, with nothing watching."""
    named, device, pairs = call.options.backend, call.target.device, call.second_dtype is not None
    is_plain = call.comparison is None and call.chosen is None and call.options.gradient_samples is None
    softmaxes = call.entropy or not is_plain  # These two say which kernels a GPU's trial must cover.
    backend = choose_backend(named, device, call.dtype, pairs, softmaxes)
    if call.second_dtype is not None:
        of_second = choose_backend(named, device, call.second_dtype, pairs, softmaxes)
        backend = backend if of_second == backend else "lean"
    # A rank that raised alone would leave the others waiting, so `sharded.dtensors` checks values for them all.
    may_read_values = call.shard is None and has_values_at_hand(backend, device)
    return Route(path=Path.KERNELS, backend=backend, may_read_values=may_read_values)


def has_values_at_hand(backend: str, device: torch.device) -> bool:
    """Reading a value would stall any device but a CPU. `lean` and `triton` act on a CPU as they do elsewhere."""
    return backend == "cpu" or (backend in ("auto", "reference") and device.type == "cpu")


def can_wait_for(device: torch.device) -> bool:
    """Under XLA each new number of rows would be compiled anew, and a graph that is being captured cannot wait."""
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type not in ("xla", "meta")


def _route(call: Call, sources: Sources) -> Route:
    options, device = call.options, call.target.device
    has_soft_targets = call.target.dim() > 1
    if has_soft_targets and options.backend not in ("auto", "reference"):
        raise ValueError(f"backend {options.backend!r} cannot serve this call: soft targets need the reference")
    if needs_plain_torch():
        return Route(path=Path.REFERENCE, backend="reference", may_read_values=False)

    is_watched = _is_watched(call, sources)
    if has_soft_targets:
        may_read_values = not is_watched and call.shard is None and has_values_at_hand("reference", device)
        return Route(path=Path.REFERENCE, backend="reference", may_read_values=may_read_values)
    if is_watched:
        has_kernels = call.dtype != torch.float64 and device.type in ("cpu", "cuda")
        if sources.is_fused() or (has_kernels and options.backend not in ("reference", "lean")):
            return Route(path=Path.OPERATOR, backend=options.backend, may_read_values=False)
        return Route(path=Path.REFERENCE, backend="reference", may_read_values=False)  # A compiler fuses it by itself.

    route = kernel_route(call)
    route.may_wait = can_wait_for(device)
    if route.backend == "reference" and not sources.is_fused() and call.spread_classes() is None:
        route.path = Path.REFERENCE
    return route


def _is_watched(call: Call, sources: Sources) -> bool:
    if call.shard is not None:  # A mode that only watches may see the collectives, which an operator would hide.
        return is_recorded()
    options = call.options
    others = (call.target, call.position_weight, call.denominator, options.weight, options.smoothing_prior)
    return is_traced(*flatten_sources(sources), *others)


def _obstacle_to_sampling(call: Call, sources: Sources, route: Route) -> str | None:
    if not isinstance(sources.first, Projection):
        return "it saves the matmuls of a Projection's gradients, but the input is logits"
    if sources.second is not None:
        return "the divergence from live scores has a dense gradient. A teacher that is saved as a TopK works"
    if call.spread_classes() is not None:
        return "a draw runs over a whole row, but the classes are sharded"
    if call.target.device.type == "xla":
        return "XLA has no fast sparse products"
    if call.target.dim() > 1:
        return "soft targets have a dense gradient"
    if route.path is Path.REFERENCE:
        return "torch.func, forward mode and exporters differentiate the exact loss"
    return None
