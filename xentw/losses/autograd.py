"""The passes as an autograd function, for a call that no tracer is watching."""

import operator
from typing import Any

import torch
from torch import Tensor

from xentw.engine.options import Options
from xentw.kernels.interface import Measures, Upstream
from xentw.kernels.tracing import is_traced, needs_plain_torch
from xentw.losses import operators, passes, reference
from xentw.losses.inputs import Inputs
from xentw.losses.plan import Plan


def run(plan: Plan, inputs: Inputs, predict: bool) -> tuple[Tensor, Measures]:
    found: list[Measures] = []
    if plan.pair and inputs.sides[1] is not None and all(map(operator.is_, inputs.sides[1:3], inputs.sides[4:])):
        plan = plan._replace(one_head=True)
    return _apply((plan, inputs, predict, torch.is_grad_enabled(), found), *inputs.sides), found[0]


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
            return None, *reference.gradients(plan.options, inputs, plan.dtypes, of_loss[0], wanted)
        # Handing the early gradients over saves a copy the size of the weight. A second backward makes them anew.
        early, ctx.early, upstream = ctx.early, None, Upstream(passes.dense(of_loss[0]), ctx.reciprocal)
        if is_traced(of_loss[0]) and plan.shard is None:
            return None, *operators.backward(plan.options, inputs, plan.dtypes, ctx.measures, upstream, wanted, early)
        if early is not None:
            if plan.looks and ctx.reciprocal is None and of_loss[0] == 1:  # saves a pass over the weight's gradient
                upstream = Upstream(None, None)
            return None, *passes.scaled(early, inputs, upstream, True)
        return None, *passes.backward(plan, inputs, ctx.measures, upstream, wanted)


# `Function.apply` only serves `torch.func` before it calls this, and costs a small input a tenth of its time.
_apply = super(torch.autograd.Function, _Loss).apply


def _versions(options: Options, inputs: Inputs) -> list[int]:
    tensors = (*options[:2], *inputs[1:])
    return [tensor._version for tensor in tensors if tensor is not None and not tensor.is_inference()]


def _wants_a_graph(upstream: Tensor) -> bool:
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(upstream) or needs_plain_torch()
