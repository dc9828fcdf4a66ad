"""The private parts of torch that following a transformers model needs."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

Subclass = TypeVar("Subclass", bound=Tensor)


@dataclass(frozen=True, kw_only=True)
class HookCounts:
    before_forward: int = 0
    after_forward: int = 0
    in_backward: int = 0


def hooks_of(module: nn.Module) -> HookCounts:
    return HookCounts(
        before_forward=len(module._forward_pre_hooks),
        after_forward=len(module._forward_hooks),
        in_backward=len(module._backward_pre_hooks) + len(module._backward_hooks),
    )


def hooks_of_every_module() -> HookCounts:
    registry = nn.modules.module
    return HookCounts(
        before_forward=len(registry._global_forward_pre_hooks),
        after_forward=len(registry._global_forward_hooks),
        in_backward=len(registry._global_backward_pre_hooks) + len(registry._global_backward_hooks),
    )


def as_subclass(tensor: Tensor, cls: type[Subclass]) -> Subclass:
    """The same numbers as a `cls`. Unlike that of `Tensor.as_subclass`, the result is no view."""
    return Tensor._make_subclass(cls, tensor)
