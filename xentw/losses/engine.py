"""`evaluate`, where every entry point ends."""

import sys
from typing import Any

import torch
from torch import Tensor

from xentw.engine.options import Options, check_options
from xentw.kernels.interface import DIVERGENCE, LOSS, NLL, WEIGHT, Measures
from xentw.kernels.tracing import can_look_at, is_recorded, is_traced, needs_plain_torch
from xentw.losses import autograd, operators, reference
from xentw.losses.inputs import Inputs, arrange, check_values, tensors_of
from xentw.losses.plan import make_plan
from xentw.losses.reference import Outcome
from xentw.losses.shards import Shard


def evaluate(
    options: Options,
    sources: list[Any],
    target: Tensor | None,
    dim: int | None = None,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    details: bool = False,
    predict: bool = False,
) -> Outcome:
    """The loss of one source, or of a pair; each is a tensor or a `Projection`. Only with `details` is there more."""
    if _has_dtensor(options, sources, target, position_weight, denominator):
        from xentw.losses import dtensors

        sharded = torch.compiler.disable(dtensors.evaluate) if torch.compiler.is_compiling() else dtensors.evaluate
        return sharded(options, sources, target, dim, position_weight, denominator, details, predict)
    check_options(options)
    return run(options, *arrange(options, sources, target, dim, position_weight, denominator), details, predict, None)


def run(
    options: Options, inputs: Inputs, dtypes: list[torch.dtype], shape: torch.Size, details: bool, predict: bool,
    shard: Shard | None,
) -> Outcome:  # fmt: skip
    soft = inputs.target.dim() > 1
    if soft and options.backend not in ("auto", "reference"):
        raise ValueError(f"backend {options.backend!r} cannot serve this call: soft targets need the reference")

    traced = is_recorded() if shard else is_traced(*inputs.sides, *inputs[1:], *options[:2])
    if soft or needs_plain_torch():
        plan, plain = None, True
    elif traced:  # a compiler fuses plain torch by itself
        plan, has_kernels = None, dtypes[0] != torch.float64 and inputs.target.device.type in ("cpu", "cuda")
        plain = not inputs.fused() and (options.backend in ("reference", "lean") or not has_kernels)
    else:
        plan = make_plan(options, inputs.classes(), dtypes, inputs.target.device, shard)
        plain = plan.backend == "reference" and not inputs.fused() and plan.shard is None
    # The kernels give no gradient for a position weight or a denominator, so autograd applies one that needs it.
    learned = any(tensor is not None and tensor.requires_grad for tensor in inputs[2:])

    if plain:
        outcome = reference.evaluate(options, inputs, dtypes, predict)
    else:
        inner, given = (options, inputs)
        if learned:
            inner, given = options._replace(reduction="none"), Inputs(inputs.sides, inputs.target, None, None)
        if plan is None:
            loss, measures = operators.run(inner, given, dtypes, predict)
        else:
            loss, measures = autograd.run(plan._replace(options=inner) if learned else plan, given, predict)
        outcome = _outcome(loss, measures) if details or learned else Outcome(loss)
        if learned:
            outcome = reference.reduced(outcome, inputs, measures.slot == inputs.classes(), options.reduction)
    if (plain or learned) and can_look_at(outcome.loss) and (plan.looks if plan else not shard):
        check_values(options, inputs, inputs.classes(), outcome.loss)
    loss = outcome.loss.view(shape) if options.reduction == "none" else outcome.loss
    if not details:
        return Outcome(loss)
    return Outcome(loss, *[None if vector is None else vector.view(shape) for vector in outcome[1:]])


def _has_dtensor(options: Options, sources: list[Any], *others: Any) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if kind is not None:
        for value in (*tensors_of(sources[0]), *tensors_of(sources[-1]), *others, *options[:2]):
            if isinstance(value, kind):
                return True
    return False


def _outcome(loss: Tensor, measures: Measures) -> Outcome:
    table, _, best, second, pair = measures
    if pair is None:
        return Outcome(loss, table[NLL], table[WEIGHT], best)
    own, second_nll = (table[LOSS], None) if second is None else (table[LOSS] + second[LOSS], second[NLL])
    return Outcome(loss, table[NLL], table[WEIGHT], best, own, pair[DIVERGENCE], second_nll)
