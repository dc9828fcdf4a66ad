"""Which backend serves a call. Numba and Triton are imported when a kernel first needs them."""

import functools
import importlib
import warnings
from typing import Any, Literal, cast, get_args

import torch

from xentw.kernels import trial
from xentw.kernels.interface import Backend

BackendName = Literal["auto", "reference", "cpu", "triton", "lean"]
BACKENDS: tuple[str, ...] = get_args(BackendName)
_MODULES = {"reference": "lean", "lean": "lean", "cpu": "cpu", "triton": "cuda"}  # a Projection always needs kernels
_CPU = torch.device("cpu")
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
    except Exception as error:  # an old Triton or a broken LLVM may raise anything
        return f"it cannot be imported ({error})"
    return module.obstacle(device, dtype)


def choose_backend(name: str, device: torch.device, dtype: torch.dtype, pairs: bool = False) -> str:
    """Resolve "auto" to the fastest backend for such scores. A named backend that cannot serve raises ValueError."""
    if name == "auto":
        return _on_cpu(dtype) if device == _CPU else _elsewhere(device, dtype, pairs)
    if name in ("cpu", "triton") and (reason := _obstacle(name, device, dtype)):
        if device.type == "meta":  # there is nothing to compute
            return "lean"
        raise ValueError(f"backend {name!r} cannot serve this call: {reason}")
    return name


@functools.cache
def _on_cpu(dtype: torch.dtype) -> str:
    reason = _obstacle("cpu", _CPU, dtype)
    if reason and dtype in _KERNEL_DTYPES:  # Numba is a dependency, so this is an easily missed slowdown
        warnings.warn(f"xentw cannot load its CPU kernels: {reason}", RuntimeWarning, stacklevel=1)
    return "reference" if reason else "cpu"


def _elsewhere(device: torch.device, dtype: torch.dtype, pairs: bool) -> str:
    if dtype not in _KERNEL_DTYPES:
        return "reference"
    if device.type != "cuda" or _obstacle("triton", device, dtype):
        return "lean"
    return "lean" if trial.failure(load_backend("triton"), device, dtype, pairs) else "triton"


def describe_backends() -> dict[str, str]:
    """Each backend's state on this machine, in words."""
    states = {"reference": "available", "lean": "available; it runs on XLA and MPS"}
    if reason := _obstacle("cpu", _CPU, torch.float32):
        states["cpu"] = f"unavailable: {reason}. The reference will run on the CPU"
    else:
        states["cpu"] = f"available; {cast(Any, load_backend('cpu')).compiling.cache_state()}"
    if not torch.cuda.is_available():
        return states | {"triton": "unavailable: there is no CUDA device"}
    gpu = torch.device("cuda", torch.cuda.current_device())
    reason = _obstacle("triton", gpu, torch.float16) or trial.failure(load_backend("triton"), gpu, torch.float16, False)
    state = (
        f"unavailable: {reason}. The lean form will run on the GPU" if reason else "available; it will run on the GPU"
    )
    return states | {"triton": state}
