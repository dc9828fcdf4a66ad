"""Calling a model while its head returns `DeferredLogits`, and saying once how that went."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from xentw._compat.transformers_torch import HookCounts, hooks_of, hooks_of_every_module
from xentw.transformers.logits import PLAIN_TENSORS, DeferredLogits, HeadCall
from xentw.transformers.models import head_of, is_sharded, unwrapped

Result = TypeVar("Result")
HeadTensors = tuple[Tensor, Tensor, Tensor | None]  # hidden, weight and bias, in a container that FSDP looks into
logger = logging.getLogger("xentw.transformers")
_HOOKS_OF_FSDP = HookCounts(before_forward=1, after_forward=1)
_unsound_heads: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_logged: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class NotFusedError(Exception):
    """The loss was handed real logits, from which it cannot sample a gradient. The caller knows why."""


def run_deferred(model: nn.Module, run: Callable[[], Result]) -> Result:
    """Return `run()`, which calls the model. If the stand-in may have changed the result, run it again without."""
    owner = unwrapped(model)
    head = head_of(owner)
    if head is None:
        result = run_with_logits(run, "it has no vocabulary head")
        _log_once(owner, logging.INFO, "the loss takes its logits, since it has no vocabulary head")
        return result

    obstacle = _unsound_heads.get(head) or _obstacle(owner, head)
    if obstacle is None:
        result, obstacle = _try_deferring(head, run)
    else:
        result = run_with_logits(run, obstacle)
    if obstacle is None:
        _log_once(owner, logging.INFO, "its head is fused with the loss")
    else:
        _log_once(owner, logging.WARNING, f"the loss takes its logits, which costs memory, since {obstacle}")
    return result


def run_with_logits(run: Callable[[], Result], reason: str) -> Result:
    """Return `run()`, which calls a model whose head is not fused, for that reason."""
    try:
        return run()
    except NotFusedError:
        raise _cannot_sample(reason) from None


def _cannot_sample(reason: str | None) -> ValueError:
    return ValueError(
        f"gradient_samples needs the model's head to be fused with the loss, but the loss takes its logits, since "
        f"{reason}: leave gradient_samples out"
    )


def _try_deferring(head: nn.Module, run: Callable[[], Result]) -> tuple[Result, str | None]:
    """The result, and why the logits were computed after all, if they were."""
    calls: list[HeadCall] = []
    try:
        with _deferring(head, calls):
            result = run()
        unsound = next((call.unsound for call in calls if call.unsound), None)
    except NotFusedError:
        raise _cannot_sample(_why_computed(calls) or "they do not come from its head") from None
    except (TypeError, AttributeError) as error:
        if not calls:
            raise
        unsound = f"the model needs them as a tensor ({type(error).__name__})"
    if unsound is None:
        return result, _why_computed(calls)
    result = run_with_logits(run, unsound)  # An error that the stand-in did not cause is raised here.
    _unsound_heads[head] = unsound
    return result, unsound


def _why_computed(calls: list[HeadCall]) -> str | None:
    if not calls:
        return "no plain Linear head is called"
    return next((f"they are needed by {call.needed_by}" for call in calls if call.values), None)


def _obstacle(owner: nn.Module, head: nn.Module) -> str | None:
    """Hooks and wrappers between the head and the loss may treat the stand-in differently, or free the weight."""
    if hooks_of_every_module() != HookCounts():
        return "every module has a hook"
    path = next((name for name, module in owner.named_modules() if module is head), "").split(".")
    above = [owner.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
    for module in [*above, *head.modules()]:
        is_sharded_head = module is head and _is_linear(head) and is_sharded(head)
        expected = _HOOKS_OF_FSDP if is_sharded_head else HookCounts()
        if hooks_of(module) != expected or "forward" in vars(module):
            return f"{type(module).__name__} has a hook or a replaced forward"
        if is_sharded(module) and not is_sharded_head:
            return f"{type(module).__name__} is sharded apart from the model"
    return None


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and type(module).__call__ is nn.Module.__call__


@contextmanager
def _deferring(head: nn.Module, calls: list[HeadCall]) -> Iterator[None]:
    # An adapter's wrapper holds the real head, and the stand-in sees whatever the wrapper adds to it.
    linears = [module for module in head.modules() if isinstance(module, nn.Linear) and _is_linear(module)]
    classes = max((linear.out_features for linear in linears), default=0)
    with ExitStack() as undo:
        for linear in linears:
            if linear.out_features == classes:
                deferral = _Deferral(linear, calls)
                vars(linear)["forward"] = deferral.forward
                undo.callback(delattr, linear, "forward")
                if is_sharded(linear):
                    undo.enter_context(linear.register_forward_hook(deferral.after_sharding))
        yield


class _Deferral:
    def __init__(self, linear: nn.Linear, calls: list[HeadCall]) -> None:
        self.linear = linear
        self.calls = calls
        self.with_gradients = torch.is_grad_enabled()

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor | DeferredLogits | HeadTensors:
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
    ) -> Tensor | DeferredLogits:
        return self._defer(*output) if isinstance(output, tuple) else output

    def _defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
        call = HeadCall(hidden, weight, bias)
        self.calls.append(call)
        return DeferredLogits(call)


def _log_once(owner: nn.Module, level: int, message: str) -> None:
    said = _logged.setdefault(owner, set())
    if message not in said:
        said.add(message)
        logger.log(level, "%s: %s", type(owner).__name__, message)
