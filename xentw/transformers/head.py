"""Calling a model while its head returns `LogitsStandIn`, and saying once how that went."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from xentw._compat.torch import hooks_of
from xentw.transformers.logits import HeadCall, LogitsStandIn
from xentw.transformers.models import PLAIN_TENSORS, head_of, is_sharded, unwrapped

Result = TypeVar("Result")
HeadTensors = tuple[Tensor, Tensor, Tensor | None]  # hidden, weight and bias, in a container that FSDP looks into
logger = logging.getLogger("xentw.transformers")
# Why a head's stand-in failed, by the number of forward hooks that saw it: removing a hook earns another try.
_failures: WeakKeyDictionary[nn.Module, dict[int, str]] = WeakKeyDictionary()
_logged: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class NotFusedError(Exception):
    """The loss was handed real logits, from which it cannot sample a gradient. The caller knows why."""


def run_fused(model: nn.Module, run: Callable[[], Result]) -> Result:
    """Return `run()`, which calls the model, and log once whether its head was fused."""
    owner = unwrapped(model)
    result, obstacle = try_fusing(owner, run)
    message = "its head is fused with the loss" if obstacle is None else f"the loss takes its logits, since {obstacle}"
    said = _logged.setdefault(owner, set())
    if message not in said:
        said.add(message)
        costs_memory = obstacle is not None and head_of(owner) is not None
        logger.log(logging.WARNING if costs_memory else logging.INFO, "%s: %s", type(owner).__name__, message)
    return result


def try_fusing(owner: nn.Module, run: Callable[[], Result]) -> tuple[Result, str | None]:
    """`run()`, and why the logits were computed, if they were. It is run again if the stand-in may have misled it."""
    head = head_of(owner)
    if head is None:
        return run_with_logits(run, "it has no vocabulary head")
    modules = _modules_around(owner, head)
    hook_count = sum(len(hooks_of(module, "forward_hooks")) for module in modules)
    obstacle = _failures.get(head, {}).get(hook_count) or _obstacle(head, modules)
    if obstacle is not None:
        return run_with_logits(run, obstacle)

    calls: list[HeadCall] = []
    try:
        with _deferring(head, modules, calls):
            result = run()
        failure = _why_unsound(calls)
    except Exception as error:
        failure = _why_unsound(calls)
        if failure is None and isinstance(error, NotFusedError):
            raise _cannot_sample(_why_computed(calls) or "they do not come from its head") from None
        if failure is None and not (calls and isinstance(error, (TypeError, AttributeError))):
            raise
        failure = failure or f"the model needs them as a tensor ({type(error).__name__})"
    if failure is None:
        return result, _why_computed(calls)
    rerun = run_with_logits(run, failure)  # An error that the stand-in did not cause is raised here.
    _failures.setdefault(head, {})[hook_count] = failure
    return rerun


def run_with_logits(run: Callable[[], Result], reason: str) -> tuple[Result, str]:
    """`run()`, which calls a model whose head is not fused, and the reason for that."""
    try:
        return run(), reason
    except NotFusedError:
        raise _cannot_sample(reason) from None


def _cannot_sample(reason: str) -> ValueError:
    return ValueError(
        f"gradient_samples needs the model's head to be fused with the loss, but the loss takes its logits, since "
        f"{reason}: leave gradient_samples out"
    )


def _why_unsound(calls: list[HeadCall]) -> str | None:
    return next((call.unsound for call in calls if call.unsound), None)


def _why_computed(calls: list[HeadCall]) -> str | None:
    if not calls:
        return "no plain Linear head is called"
    return next((f"they are needed by {call.needed_by}" for call in calls if call.values), None)


def _modules_around(owner: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The modules that may return the stand-in: those between the model and the head, the head, and those inside it."""
    path = next((name for name, module in owner.named_modules() if module is head), "").split(".")
    above = [owner.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
    return [*above, *head.modules()]


def _obstacle(head: nn.Module, modules: list[nn.Module]) -> str | None:
    """What would free the head's weight before the loss, or cannot be given a stand-in."""
    if any(hasattr(parameter, "ds_id") for parameter in head.parameters()):
        return "DeepSpeed frees the head's weight"
    for module in modules:
        name = type(module).__name__
        if "forward" in vars(module):
            return f"{name} has a replaced forward"
        if hooks_of(module, "backward_hooks") or hooks_of(module, "backward_pre_hooks"):
            return f"{name} has a backward hook"
        if is_sharded(module) and not (module is head and _is_linear(head)):
            return f"{name} is sharded apart from the model"
        if is_sharded(module) and len(hooks_of(module, "forward_hooks")) > 1:
            return f"{name} has a hook beside FSDP's"
    return None


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and type(module).__call__ is nn.Module.__call__


@contextmanager
def _deferring(head: nn.Module, modules: list[nn.Module], calls: list[HeadCall]) -> Iterator[None]:
    @torch.compiler.disable
    def after_hooks(*_arguments: object) -> None:
        for call in calls:
            if call.type_was_tested:  # The hook may have skipped what it does to a tensor.
                call.unsound = "a hook on the head needs them as a tensor"

    with ExitStack() as undo:
        for module in modules:
            if hooks_of(module, "forward_hooks") and not is_sharded(module):
                undo.enter_context(module.register_forward_hook(after_hooks))
        # An adapter's wrapper holds the real head, and the stand-in sees whatever the wrapper adds to it.
        for linear in head.modules():
            if isinstance(linear, nn.Linear) and _is_linear(linear):
                deferral = _Deferral(linear, calls)
                vars(linear)["forward"] = deferral.forward
                undo.callback(delattr, linear, "forward")
                if is_sharded(linear):
                    undo.enter_context(linear.register_forward_hook(deferral.after_sharding))
        yield


class _Deferral:
    """The forward of a linear layer that returns a stand-in."""

    def __init__(self, linear: nn.Linear, calls: list[HeadCall]) -> None:
        self.linear = linear
        self.calls = calls
        self.with_gradients = torch.is_grad_enabled()

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor | LogitsStandIn | HeadTensors:
        weight, bias = self.linear.weight, self.linear.bias
        are_plain = all(tensor is None or type(tensor) in PLAIN_TENSORS for tensor in (input, weight, bias))
        if not are_plain or torch.is_grad_enabled() != self.with_gradients:
            return nn.Linear.forward(self.linear, input)
        if is_sharded(self.linear):
            # FSDP frees the weight next, so take a copy; and it hangs its backward hook on the tensors that it sees.
            return input.view_as(input), weight.clone(), None if bias is None else bias.clone()
        return self._defer(input, weight, bias)

    @torch.compiler.disable
    def after_sharding(
        self, module: nn.Module, arguments: object, output: Tensor | HeadTensors
    ) -> Tensor | LogitsStandIn:
        return self._defer(*output) if isinstance(output, tuple) else output

    def _defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LogitsStandIn:
        call = HeadCall(hidden, weight, bias)
        self.calls.append(call)
        return LogitsStandIn(call)
