"""The hooks of a module, which torch keeps in private dictionaries."""

from collections.abc import Callable

from torch import nn
from torch.nn.modules import module as module_globals

HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def hooks_of(module: nn.Module, kind: str) -> list[Callable[..., object]]:
    """The hooks of one of `HOOK_KINDS` that a call of `module` runs: its own, and those of every module."""
    own = getattr(module, f"_{kind}")
    shared = getattr(module_globals, f"_global_{kind}")
    return [*own.values(), *shared.values()]
