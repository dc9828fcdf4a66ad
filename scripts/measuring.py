"""Timing and peak memory for the benchmarks, on a CPU or a CUDA device."""

import ctypes
import gc
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Step = Callable[[], object]
_STATUS = Path("/proc/self/status")


def median_seconds(steps: dict[str, Step], device: torch.device, rounds: int) -> dict[str, float]:
    """Each step's median time. The steps take turns, so that a drift in the machine's speed hits them all."""
    repeats = {}
    for name, step in steps.items():
        step()  # compiles
        repeats[name] = max(1, int(0.05 / _seconds(step, device, 1)))
    samples = [{name: _seconds(step, device, repeats[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in steps}


def extra_peak_mib(step: Step, device: torch.device) -> float:
    """How far one step raises the memory in use. On a CPU that is the resident set, which only Linux reports."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before_kib = _status_kib("VmRSS")
    step()
    return (_status_kib("VmHWM") - before_kib) / 1024


def _seconds(step: Step, device: torch.device, repeats: int) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _status_kib(key: str) -> int:
    return int(_STATUS.read_text().split(f"{key}:")[1].split()[0])
