"""Which backend serves a call. Numba and Triton are imported when a kernel first needs them."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Literal, Protocol, cast, get_args

import torch

from xentw.kernels import trial
from xentw.kernels.interface import Backend

BackendName = Literal["auto", "reference", "cpu", "triton", "lean"]
BACKENDS: tuple[str, ...] = get_args(BackendName)
# With a Projection, "reference" runs the lean kernels on each block.
_MODULES = {"reference": "lean", "lean": "lean", "cpu": "cpu", "triton": "cuda"}
_CPU = torch.device("cpu")
_USUAL_CLASSES = 32768
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _CompiledBackend(Backend, Protocol):
    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None: ...


@functools.cache
def load_backend(name: str) -> Backend:
    """The kernels of a backend that `choose_backend` returned."""
    return cast(Backend, importlib.import_module(f"xentw.kernels.{_MODULES[name]}"))


@functools.cache
def load_shortcuts() -> ModuleType:
    """The kernels that only Triton has. With the other backends, the engine takes those steps in plain torch."""
    return importlib.import_module("xentw.kernels.cuda.shortcuts")


def choose_backend(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    classes: int = _USUAL_CLASSES,
    families: Sequence[trial.Family] = (),
) -> str:
    """Resolve "auto" to the fastest backend for such scores. A named backend that cannot serve raises ValueError.

    Args:
        name: One of `BACKENDS`.
        device: The scores' device.
        dtype: The scores' dtype.
        classes: How many the scores have. On a GPU, the kernels for such rows are checked before their first use.
        families: The kernels that the call uses beside those for rows, and that are therefore checked too.

    >>> choose_backend("auto", torch.device("cpu"), torch.float64)
    'reference'
    """
    if name == "auto":
        return _on_cpu(dtype) if device == _CPU else _elsewhere(device, dtype, classes, families)
    if name in ("cpu", "triton") and (reason := _obstacle(name, device, dtype)):
        if device.type == "meta":  # there is nothing to compute
            return "lean"
        raise ValueError(f"backend {name!r} cannot serve this call: {reason}")
    return name


def describe_backends() -> dict[str, str]:
    """Each backend's state on this machine, in words.

    >>> describe_backends()["reference"]
    'available'
    """
    return {
        "reference": "available",
        "lean": "available; it runs on XLA and MPS",
        "cpu": _describe_cpu(),
        "triton": _describe_triton(),
    }


@functools.cache
def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a compiled backend cannot take such scores, or None."""
    if dtype not in _KERNEL_DTYPES:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    try:
        backend = cast(_CompiledBackend, load_backend(name))
    except Exception as error:  # an old Triton or a broken LLVM may raise anything
        return f"it cannot be imported ({error})"
    return backend.obstacle(device, dtype)


@functools.cache
def _on_cpu(dtype: torch.dtype) -> str:
    reason = _obstacle("cpu", _CPU, dtype)
    if reason and dtype in _KERNEL_DTYPES:  # Numba is a dependency, so this is an easily missed slowdown
        warnings.warn(f"xentw cannot load its CPU kernels: {reason}", RuntimeWarning, stacklevel=1)
    return "reference" if reason else "cpu"


def _elsewhere(device: torch.device, dtype: torch.dtype, classes: int, families: Sequence[trial.Family]) -> str:
    if dtype not in _KERNEL_DTYPES:
        return "reference"
    if device.type != "cuda" or _obstacle("triton", device, dtype):
        return "lean"
    for family in ("rows", *families):
        if trial.failure(device, dtype, classes, family):
            return "lean"
    return "triton"


def _describe_cpu() -> str:
    if reason := _obstacle("cpu", _CPU, torch.float32):
        return f"unavailable: {reason}. The reference will run on the CPU"
    from xentw.kernels.cpu.compiling import cache_state

    return f"available; {cache_state()}"


def _describe_triton() -> str:
    if not torch.cuda.is_available():
        return "unavailable: there is no CUDA device"
    gpu = torch.device("cuda", torch.cuda.current_device())
    reason = _obstacle("triton", gpu, torch.float16)
    reason = reason or trial.failure(gpu, torch.float16, _USUAL_CLASSES, "rows")
    if reason:
        return f"unavailable: {reason}. The lean form will run on the GPU"
    return "available; it will run on the GPU"
