"""Which backend serves a call. Numba and Triton are imported when a kernel first needs them."""

import functools
import importlib
import warnings
from typing import Any, cast

import torch

from xentw.kernels.interface import Backend

BACKENDS = ("auto", "reference", "cpu", "triton")
_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "cuda"}
_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"xentw.kernels.{_MODULES[name]}"))


@functools.cache
def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a compiled backend cannot take such scores, or None."""
    if dtype not in _KERNEL_DTYPES:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    try:
        module: Any = load_backend(name)
    except ImportError as error:
        if name == "cpu":  # Numba is a dependency, so this is a broken install, and an easily missed slowdown
            warnings.warn(f"xentw cannot load its CPU kernels: {error}", RuntimeWarning, stacklevel=2)
        return f"it cannot be imported ({error})"
    return module.obstacle(device, dtype)


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto" to the fastest backend for such scores. A named backend that cannot serve raises ValueError."""
    if name == "auto":
        name = _FASTEST.get(device.type, "reference")
        if name == "reference" or _obstacle(name, device, dtype):
            return "reference"
        if name == "triton":
            from xentw.kernels.trial import passes_trial

            return name if passes_trial(name, device, dtype) else "reference"
    elif name != "reference" and (reason := _obstacle(name, device, dtype)):
        raise ValueError(f"backend {name!r} cannot serve this call: {reason}")
    return name


# What `torch.compiler.assume_constant_result` sets; calling that would import the compiler, which takes seconds.
choose_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def describe_backends() -> dict[str, str]:
    """Each backend's state on this machine, in words."""
    states = {"reference": "available"}
    for device_type, name in _FASTEST.items():
        no_gpu = device_type == "cuda" and not torch.cuda.is_available()
        reason = "there is no CUDA device" if no_gpu else _obstacle(name, torch.device(device_type), torch.float32)
        states[name] = f"unavailable: {reason}" if reason else "available"
    return states
