"""Whether code is running on real values, or one of torch's tools is watching it."""

from collections.abc import Callable

import torch
from torch import Tensor

from xentw._compat.lookup import private

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A call that seems to be watched takes the operator, which is right whether it is or not.
_count_dispatch_modes: Callable[[], int] = private("torch", "_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode: Callable[[object], object] = private("torch", "_C._get_dispatch_mode", lambda key: None)
_RECORDING_KEYS = [private("torch", f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY")]
# Without these two, torch itself refuses our autograd function under such a tool.
_is_transforming: Callable[[], bool] = private("torch", "_C._are_functorch_transforms_active", lambda: False)
_is_batched: Callable[[Tensor], bool] = private("torch", "_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_is_wrapper: Callable[[Tensor], bool] = private(
    "torch.utils._python_dispatch", "is_traceable_wrapper_subclass", lambda tensor: False
)
_has_kernel: Callable[[str, str], bool] = private(
    "torch", "_C._dispatch_has_kernel_for_dispatch_key", lambda operator, key: True
)
# A torch whose `vmap` cannot view a tensor as integers is older than those whose `make_fx` drops `detach`.
_CAN_VIEW_AS_INTEGERS = _has_kernel("aten::view.dtype", "FuncTorchBatched")


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether torch.compile, a dispatch mode or a tensor subclass is watching. Each sees an operator as one step."""
    if torch.compiler.is_compiling() or _count_dispatch_modes() > 0:
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors))


def is_recorded() -> bool:
    """Whether a dispatch mode is making a graph, or running without values, rather than only watching."""
    return any(key is not None and _dispatch_mode(key) is not None for key in _RECORDING_KEYS)


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many, as the upstream gradient does under `is_grads_batched`."""
    return _is_batched(tensor)


def detached(tensor: Tensor) -> Tensor:
    """`tensor.detach()`. From torch 2.14 on `make_fx` records that as an alias, but no gradient passes an integer."""
    if torch.compiler.is_compiling() or not _CAN_VIEW_AS_INTEGERS or not is_recorded() or _is_wrapper(tensor):
        return tensor.detach()
    return tensor.view(_INTEGERS[tensor.dtype.itemsize]).view(tensor.dtype)


def needs_plain_torch() -> bool:
    """Whether a tool is at work that knows torch's own operators only: an exporter, `torch.func` or forward mode."""
    return (
        getattr(torch.compiler, "_is_exporting_flag", False)
        or _is_transforming()
        or getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0
        or torch.jit.is_tracing()
    )


# What `torch.compiler.assume_constant_result` sets; calling that would import the compiler, which takes seconds.
needs_plain_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]
# torch 2.4 stores the result in a global named after the code, which would replace the function.
needs_plain_torch.__code__ = needs_plain_torch.__code__.replace(co_name="needs_plain_torch_result")
