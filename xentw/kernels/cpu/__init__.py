"""The CPU backend: Numba kernels, on a pool of our own threads."""

import platform

import llvmlite.binding
import numba
import numpy as np
import torch
from torch import Tensor

from xentw.kernels.cpu import planes, rows
from xentw.kernels.cpu.lanes import LANES, LARGEST_INDEX
from xentw.kernels.cpu.threads import run_shared
from xentw.kernels.interface import Coefficients, Rows, Statistics, empty_statistics, is_planar

# Numba has no 16-bit floats, so they travel as integers, whose sign tells `lanes.load` which kind they are.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_MASS = np.empty(0, np.float32)
_TASK_ELEMENTS = 1 << 15


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if dtype == torch.float16 and platform.machine().lower() in ("x86_64", "amd64"):
        features = numba.config.CPU_FEATURES
        if "+f16c" not in (llvmlite.binding.get_host_cpu_features().flatten() if features is None else features):
            return "float16 needs a processor with F16C"
    return None


def statistics(call: Rows, find_best: bool) -> Statistics:
    result = empty_statistics(call.target, find_best)
    _launch("statistics", call, *(vector.numpy() for vector in result))
    return result


def gradient(call: Rows, maximum: Tensor, log_sum: Tensor, coefficients: Coefficients, out: Tensor) -> None:
    vectors = (vector.numpy() for vector in (maximum, log_sum, *coefficients))
    _launch("gradient", call, *vectors, _memory(out), out.stride(2 if is_planar(call.scores) else 1))


def _launch(kernel: str, call: Rows, *others: np.ndarray | int) -> None:
    scores = call.scores
    groups, positions, classes = scores.shape
    if classes >= LARGEST_INDEX:
        raise ValueError(
            f"the CPU kernels take under {LARGEST_INDEX} classes, not {classes}: use the reference backend"
        )
    if scores.numel() == 0:
        return
    planar = is_planar(scores)
    if planar:  # a task is small enough for its second pass to find it in the cache
        stride, span = scores.stride(2), max(4, _TASK_ELEMENTS // classes // LANES) * LANES
    else:
        scores = scores if scores.stride(2) == 1 else scores.contiguous()
        stride, span = scores.stride(1), max(1, 4 * _TASK_ELEMENTS // classes)
    layout = (groups, positions, classes, scores.stride(0), stride, span)
    mass = _NO_MASS if call.mass is None else call.mass.numpy()
    arguments = (_memory(scores), layout, call.target.numpy(), mass, float(call.scale), call.normalize, *others)
    run_shared(getattr(planes if planar else rows, kernel), arguments, scores.numel())


def _memory(tensor: Tensor) -> np.ndarray:
    """The stretch of memory from a tensor's first element to its last, as a flat array."""
    tensor = tensor.detach() if tensor.dtype == torch.float32 else tensor.view(_CARRIERS[tensor.dtype])
    if tensor.is_contiguous():
        return tensor.numpy().reshape(-1)
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,)).numpy()
