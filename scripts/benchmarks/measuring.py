"""Timing and peak memory for the benchmarks, on a CPU or a CUDA device."""

import ctypes
import gc
import statistics
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from results import Row

Step = Callable[[], object]
_STATUS = Path("/proc/self/status")
_SHORTEST_SAMPLE = 0.05  # seconds; a quicker step is repeated
_SLOW = 1.0  # seconds; from here on, clearing the heap to measure memory does not show in the time


def measure(
    steps: dict[str, Step], device: torch.device, rounds: int, ready: Collection[str] = (), once: Collection[str] = ()
) -> list[Row]:
    """A row for each step, with its median time and memory.

    The steps take turns, so that a drift in the machine's speed hits them all. A first call may compile, and does not
    count unless the step is named in `ready`. A slow step named in `once` is timed in the first round only.
    """
    for name, step in steps.items():
        if name not in ready:
            step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    memory: dict[str, list[float]] = {name: [] for name in steps}
    repeats: dict[str, int] = {}  # of the quick steps
    for turn in range(rounds):
        for name, step in steps.items():
            if name not in repeats:
                if turn and name in once:
                    continue
                seconds, mib = observe(step, device)
                memory[name] += [] if mib is None else [mib]
                if seconds < _SLOW:
                    repeats[name] = max(1, int(_SHORTEST_SAMPLE / _seconds(step, device, 1)))
            times[name].append(_seconds(step, device, repeats[name]) if name in repeats else seconds)
    return [
        {"name": name, "seconds": float(f"{statistics.median(times[name]):.4g}"), "rounds": len(times[name])}
        | ({"mib": round(statistics.median(memory[name]))} if memory[name] else {})
        for name in steps
    ]


def extra_peak_mib(step: Step, device: torch.device) -> float | None:
    """How far one step raises the memory in use. On a CPU that is the resident set, which only Linux reports."""
    return observe(step, device)[1]


def observe(step: Step, device: torch.device) -> tuple[float, float | None]:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return _seconds(step, device, 1), (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        return _seconds(step, device, 1), None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before_kib = _status_kib("VmRSS")
    return _seconds(step, device, 1), (_status_kib("VmHWM") - before_kib) / 1024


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
