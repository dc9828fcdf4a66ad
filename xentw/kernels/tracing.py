"""Whether code is running on real values, or a tool is watching it."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A torch whose `vmap` cannot view a tensor as integers is older than those whose `make_fx` drops `detach`.
_CAN_VIEW = torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched")


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether torch.compile, a dispatch mode or a tensor subclass is watching. Each sees an operator as one step."""
    watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0
    return watched or not _PLAIN.issuperset(map(type, tensors))


def is_recorded() -> bool:
    """Whether a dispatch mode is making a graph, or running without values, rather than only watching."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def detached(tensor: Tensor) -> Tensor:
    """`tensor.detach()`. From torch 2.14 on `make_fx` records that as an alias, but no gradient passes an integer."""
    if torch.compiler.is_compiling() or not (_CAN_VIEW and is_recorded()) or is_traceable_wrapper_subclass(tensor):
        return tensor.detach()
    return tensor.view(_INTEGERS[tensor.dtype.itemsize]).view(tensor.dtype)


def needs_plain_torch() -> bool:
    """Whether a tool is at work that knows torch's own operators only: an exporter, `torch.func` or forward mode."""
    return (
        getattr(torch.compiler, "_is_exporting_flag", False)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


# What `torch.compiler.assume_constant_result` sets; calling that would import the compiler, which takes seconds.
needs_plain_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]
# torch 2.4 stores the result in a global named after the code, which would replace the function.
needs_plain_torch.__code__ = needs_plain_torch.__code__.replace(co_name="needs_plain_torch_result")


def can_look_at(tensor: Tensor) -> bool:
    """Whether its values may steer Python. On any device but a CPU, reading one would stall it."""
    return tensor.is_cpu and not is_traced(tensor) and not needs_plain_torch()
