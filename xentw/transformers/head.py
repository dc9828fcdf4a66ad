"""Calling a model while its head returns `DeferredLogits`, and saying once how that went."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel

from xentw.transformers.logits import PLAIN_TENSORS, DeferredLogits, HeadCall

Result = TypeVar("Result")
logger = logging.getLogger("xentw.transformers")
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_unsound_heads: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_logged: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def run_deferred(model: nn.Module, run: Callable[[], Result]) -> Result:
    """Return `run()`, which calls the model. If the stand-in may have changed the result, run it again without."""
    owner = _unwrap(model)
    head = _head_of(owner)
    if head is None:
        _log_once(owner, logging.INFO, "the loss takes its logits, since it has no vocabulary head")
        return run()
    obstacle = _unsound_heads.get(head) or _obstacle(owner, head)
    if obstacle is None:
        calls: list[HeadCall] = []
        try:
            with _deferring(head, calls):
                result = run()
            unsound = next((call.unsound for call in calls if call.unsound), None)
        except (TypeError, AttributeError) as error:
            if not calls:
                raise
            unsound = f"the model needs them as a tensor ({type(error).__name__})"
        if unsound:
            result = run()  # An error that the stand-in did not cause is raised here.
            _unsound_heads[head] = unsound
        needed_by = next((f"they are needed by {call.needed_by}" for call in calls if call.values), None)
        obstacle = unsound or needed_by or (None if calls else "no plain Linear head is called")
    else:
        result = run()
    if obstacle is None:
        _log_once(owner, logging.INFO, "its head is fused with the loss")
    else:
        _log_once(owner, logging.WARNING, f"the loss takes its logits, which costs memory, since {obstacle}")
    return result


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either version, frees the module's parameters after its forward."""
    return hasattr(type(module), "reshard") or "_fsdp_wrapped_module" in module._modules


def _unwrap(model: Any) -> nn.Module:
    """The module in whose forward the loss is computed."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _head_of(owner: nn.Module) -> nn.Module | None:
    pretrained = next((module for module in owner.modules() if isinstance(module, PreTrainedModel)), None)
    head = None if pretrained is None else pretrained.get_output_embeddings()
    return head if isinstance(head, nn.Module) else None


def _obstacle(owner: nn.Module, head: nn.Module) -> str | None:
    """Hooks and wrappers between the head and the loss may treat the stand-in differently, or free the weight."""
    if any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS):
        return "every module has a hook"
    path = next((name for name, module in owner.named_modules() if module is head), "").split(".")
    above = [owner.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
    for module in [*above, *head.modules()]:
        expected = [1, 1, 0, 0] if module is head and _is_linear(head) and is_sharded(head) else [0, 0, 0, 0]
        if [len(getattr(module, f"_{kind}")) for kind in _HOOKS] != expected or "forward" in vars(module):
            return f"{type(module).__name__} has a hook or a replaced forward"
        if is_sharded(module) and not any(expected):
            return f"{type(module).__name__} is sharded apart from the model"
    return None


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and type(module).__call__ is nn.Module.__call__


@contextmanager
def _deferring(head: nn.Module, calls: list[HeadCall]) -> Iterator[None]:
    # An adapter's wrapper holds the real head, and the stand-in sees whatever the wrapper adds to it.
    linears: list[Any] = [module for module in head.modules() if _is_linear(module)]
    classes = max((linear.out_features for linear in linears), default=0)
    with ExitStack() as undo:
        for linear in linears:
            if linear.out_features == classes:
                deferral = _Deferral(linear, calls)
                linear.forward = deferral.forward
                undo.callback(delattr, linear, "forward")
                if is_sharded(linear):
                    undo.enter_context(linear.register_forward_hook(deferral.after_sharding))
        yield


class _Deferral:
    def __init__(self, linear: nn.Linear, calls: list[HeadCall]) -> None:
        self.linear, self.calls, self.with_gradients = linear, calls, torch.is_grad_enabled()

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Any:
        weight, bias = self.linear.weight, self.linear.bias
        plain = all(type(tensor) in PLAIN_TENSORS for tensor in (input, weight, weight if bias is None else bias))
        if not plain or torch.is_grad_enabled() != self.with_gradients:
            return nn.Linear.forward(self.linear, input)
        if is_sharded(self.linear):
            # FSDP frees the weight next, so take a copy; and it hangs its backward hook on the tensors that it sees.
            return input.view_as(input), weight.clone(), None if bias is None else bias.clone()
        return self._defer(input, weight, bias)

    @torch.compiler.disable
    def after_sharding(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        return self._defer(*output) if isinstance(output, tuple) else output

    def _defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
        self.calls.append(HeadCall(hidden, weight, bias))
        return DeferredLogits(self.calls[-1])


def _log_once(owner: nn.Module, level: int, message: str) -> None:
    said = _logged.setdefault(owner, set())
    if message not in said:
        said.add(message)
        logger.log(level, "%s: %s", type(owner).__name__, message)
