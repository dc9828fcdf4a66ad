"""Which way a call takes through the engine, on which backend, and whether its values may be read."""

import enum

import torch

from xentw._compat.torch import is_recorded, is_traced, needs_plain_torch
from xentw.engine.call import Call, Side
from xentw.kernels import choose_backend
from xentw.kernels.trial import Family

MOST_CPU_CLASSES = 2**24 - 2  # The CPU's kernels hold a class's number in float32.


class Route(enum.Enum):
    KERNELS = "a backend's kernels, under an autograd function"
    OPERATOR = "the same, as one operator that a tracer records"
    REFERENCE = "plain torch, differentiated by autograd"


def choose_route(call: Call, sides: list[Side]) -> Route:
    """Also sets the call's backend and what it may do. Raises ValueError for options that the route cannot serve."""
    device = call.target.device
    has_soft_targets = call.target.dim() > 1
    if has_soft_targets and call.backend not in ("auto", "reference"):
        raise ValueError(f"backend {call.backend!r} cannot serve this call: soft targets need the reference")
    tensors = [call.target, call.position_weight, call.divisor, call.weight, call.smoothing_prior]
    for side in sides:
        tensors += [side.rows, side.weight, side.bias]

    # With shards, a mode that only watches should see the collectives, which an operator would hide.
    is_watched = is_traced(*tensors) if call.shard is None else is_recorded()
    route = Route.REFERENCE
    if needs_plain_torch():
        call.backend = "reference"
    elif is_watched:
        has_kernels = call.dtype != torch.float64 and device.type in ("cpu", "cuda")
        # A compiler fuses plain torch by itself, but would keep a projection's logits.
        if not has_soft_targets and (call.is_fused or (has_kernels and call.backend not in ("reference", "lean"))):
            route = Route.OPERATOR
    elif has_soft_targets:
        call.backend = "reference"
        call.may_read_values = call.shard is None and device.type == "cpu"
    else:
        choose_kernels(call, sides)
        call.may_keep_logits = True
        call.may_wait = call.is_fused and not call.may_read_values and can_wait_for(device)
        if call.backend != "reference" or call.is_fused or call.is_spread:
            route = Route.KERNELS

    if call.gradient_samples is not None and call.wants_gradients:
        obstacle = _obstacle_to_sampling(call, sides, route)
        if obstacle is not None:
            raise ValueError(f"gradient_samples cannot serve this call: {obstacle}")
    return route


def choose_kernels(call: Call, sides: list[Side]) -> None:
    """Resolve the backend of a call whose tensors are real, and say whether their values may be read."""
    named, device = call.backend, call.target.device
    families: list[Family] = []  # of the kernels that a GPU's trial must cover, beside those for rows
    if len(sides) > 1:
        families.append("pairs")
    if call.entropy or call.comparison is not None:
        families.append("softmaxes")
    if call.chosen is not None or call.top_classes is not None:
        families.append("entries")
    if call.gradient_samples is not None:
        families.append("sample")
    call.backend = choose_backend(named, device, call.dtype, call.classes, families)
    if len(sides) > 1:
        second_dtype = call.loss_dtype if len(sides) > 2 else sides[1].dtype  # An ensemble is mixed in that.
        if choose_backend(named, device, second_dtype, call.classes, families) != call.backend:
            call.backend = "lean"
    if named == "auto" and call.backend == "cpu" and call.all_classes > MOST_CPU_CLASSES:
        call.backend = "lean"
    # A rank that raised alone would leave the others waiting, so `sharded.dtensors` checks values for them all.
    call.may_read_values = call.shard is None and has_values_at_hand(named, device)


def has_values_at_hand(backend: str, device: torch.device) -> bool:
    """Reading a value would stall any device but a CPU. `lean` and `triton` act on a CPU as they do elsewhere."""
    return device.type == "cpu" and backend in ("auto", "cpu", "reference")


def can_wait_for(device: torch.device) -> bool:
    """Under XLA each new number of rows would be compiled anew, and a graph that is being captured cannot wait."""
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type not in ("xla", "meta")


def _obstacle_to_sampling(call: Call, sides: list[Side], route: Route) -> str | None:
    if sides[0].weight is None:
        return "it saves the matmuls of a Projection's gradients, but the input is logits"
    if len(sides) > 1:
        return "the divergence from live scores has a dense gradient. A teacher that is saved as a TopK works"
    if call.is_spread:
        return "a draw runs over a whole row, but the classes are sharded"
    if call.target.device.type == "xla":
        return "XLA has no fast sparse products"
    if call.target.dim() > 1:
        return "soft targets have a dense gradient"
    if route is Route.REFERENCE:
        return "torch.func, forward mode and exporters differentiate the exact loss"
    return None
