"""What torch and torch-xla keep private: which tool is watching, a tensor's memory, hooks and replicas."""

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

Subclass = TypeVar("Subclass", bound=Tensor)
Found = TypeVar("Found")

missing: list[str] = []  # a test keeps this empty on the versions that we support


def _private(module: str, path: str, otherwise: Found) -> Found:
    """`module.path`, or `otherwise` if it is gone. A stand-in may cost speed or a feature, but never a result."""
    try:
        found = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{path}")
        return otherwise
    return found  # type: ignore[return-value]


HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A call that seems to be watched takes the operator, which is right whether it is or not.
_count_dispatch_modes: Callable[[], int] = _private("torch", "_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode: Callable[[object], object] = _private("torch", "_C._get_dispatch_mode", lambda key: None)
_RECORDING_KEYS = [_private("torch", f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY")]
# Without these two, torch itself refuses our autograd function under such a tool.
_is_transforming: Callable[[], bool] = _private("torch", "_C._are_functorch_transforms_active", lambda: False)
_is_batched: Callable[[Tensor], bool] = _private("torch", "_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_is_wrapper: Callable[[Tensor], bool] = _private(
    "torch.utils._python_dispatch", "is_traceable_wrapper_subclass", lambda tensor: False
)
_has_kernel: Callable[[str, str], bool] = _private(
    "torch", "_C._dispatch_has_kernel_for_dispatch_key", lambda operator, key: True
)
# A torch whose `vmap` cannot view a tensor as integers is older than those whose `make_fx` drops `detach`.
_CAN_VIEW_AS_INTEGERS = _has_kernel("aten::view.dtype", "FuncTorchBatched")
_is_zero_tensor: Callable[[Tensor], bool] = _private("torch", "Tensor._is_zerotensor", lambda tensor: True)


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether torch.compile, a dispatch mode or a tensor subclass is watching. Each sees an operator as one step."""
    if torch.compiler.is_compiling() or _count_dispatch_modes() > 0:
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors))


def is_recorded() -> bool:
    """Whether a dispatch mode is making a graph, or running without values, rather than only watching."""
    return any(key is not None and _dispatch_mode(key) is not None for key in _RECORDING_KEYS)


def hides_values(gradient: Tensor) -> bool:
    """Whether only torch's own operators can take this gradient: it is batched, a subclass, or being recorded."""
    if type(gradient) is not Tensor or _is_batched(gradient) or needs_plain_torch():
        return True
    return _count_dispatch_modes() > 0 and is_recorded()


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


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, whose values a kernel can read at its address.

    A negated view and a zero tensor have their values in a flag, and FSDP frees a storage by resizing it.
    """
    if not (tensor.is_cpu or tensor.is_cuda):  # No kernel reads it, and a lazy device's storage has no true size.
        return tensor
    if _is_zero_tensor(tensor):
        return tensor.clone()
    held = tensor.untyped_storage().nbytes()
    if tensor.is_contiguous():
        end = int(tensor.storage_offset()) + tensor.numel()
    else:
        end = int(tensor.storage_offset()) + _span(tensor)
    if held < end * tensor.itemsize and tensor.numel():
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has a storage of {held} bytes: it has been freed")
    return tensor.clone() if tensor.is_neg() else tensor


def _span(tensor: Tensor) -> int:
    """The number of elements from its first in memory to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def version_of(tensor: Tensor | None) -> int:
    """A number that rises with each change in place."""
    if tensor is None or tensor.is_inference():
        return 0
    return getattr(tensor, "_version", 0)


def as_subclass(tensor: Tensor, cls: type[Subclass]) -> Subclass:
    """The same numbers as a `cls`. Unlike that of `Tensor.as_subclass`, the result is no view."""
    return Tensor._make_subclass(cls, tensor)


class ExactBuffers(torch.nn.Module):
    """Its own buffers follow it to a device but keep their dtype: in float16, 1.0003 is 1 and 70000 is inf."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ExactBuffers":
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, exact in before.items():
            converted = getattr(self, name)
            if converted.dtype != exact.dtype:
                setattr(self, name, exact.to(converted.device))
        return self


def hooks_of(module: torch.nn.Module, kind: str) -> list[Callable[..., object]]:
    """The hooks of one of `HOOK_KINDS` that a call of `module` runs: its own, and those of every module."""
    own = getattr(module, f"_{kind}")
    shared = getattr(torch.nn.modules.module, f"_global_{kind}")
    return [*own.values(), *shared.values()]


def ignore_in_ddp(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Make DistributedDataParallel leave these parameters of `model` alone, beside those that it already does."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def xla_has_started() -> bool:
    """Whether this process uses XLA. Every public way to ask would start it."""
    torch_xla = sys.modules.get("torch_xla")
    return torch_xla is not None and torch_xla._XLAC._xla_runtime_is_initialized()
