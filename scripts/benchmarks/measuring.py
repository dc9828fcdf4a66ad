"""Timing and peak memory for the benchmarks, on a CPU or a CUDA device."""

import ctypes
import gc
import statistics
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import torch
from results import Row

Step = Callable[[], object]
OUT_OF_MEMORY = "out of memory"
_STATUS = Path("/proc/self/status")
_SHORTEST_SAMPLE = 0.05  # seconds; a quicker step is repeated
_WARM_UP = 0.2  # seconds; until then a quick step waits for caches, the allocator and sleeping threads
_SLOW = 0.5  # seconds; from here on, clearing the heap to measure memory does not show in the time


@dataclass(frozen=True)
class Observation:
    seconds: float
    mib: float | None  # how far the memory in use rose. On a CPU that is the resident set, which only Linux reports


@dataclass
class _Samples:
    seconds: list[float] = field(default_factory=list)
    mib: list[float] = field(default_factory=list)
    repeats: int | None = None  # of a quick step, in each sample

    def take(self, step: Step, device: torch.device) -> None:
        if self.mib and device.type == "cpu":
            touch_memory(1.5 * max(self.mib))
        if self.repeats is None:
            observation = observe(step, device)
            if observation.mib is not None:
                self.mib.append(observation.mib)
            if observation.seconds >= _SLOW:
                self.seconds.append(observation.seconds)
                return
            self.repeats = 1
            if observation.seconds < _SHORTEST_SAMPLE:
                self.repeats = max(1, int(_SHORTEST_SAMPLE / warm_up(step, device, _WARM_UP)))
        self.seconds.append(_seconds(step, device, self.repeats))

    def row(self, name: str) -> Row:
        row = {"name": name, "seconds": float(f"{min(self.seconds):.4g}"), "rounds": len(self.seconds)}
        if self.mib:
            row["mib"] = round(statistics.median(self.mib))
        return row


def measure(
    steps: dict[str, Step],
    device: torch.device,
    rounds: int,
    ready: Collection[str] = (),
    once: Collection[str] = (),
    announce: Callable[[str], None] | None = None,
) -> list[Row]:
    """A row for each step, with its least time and its median memory.

    The steps take turns, so that a drift in the machine's speed hits them all. A first call may compile, and does not
    count unless the step is named in `ready`. A slow step named in `once` is timed in the first round only.
    With `announce`, which is told each step's name before its turn, a step that raises gets a row with its failure.
    """
    samples = {name: _Samples() for name in steps}
    failures: dict[str, str] = {}

    def attempt(name: str, action: Callable[..., object], *arguments: object) -> None:
        if announce is None:
            action(*arguments)
        elif name not in failures:
            announce(name)
            if failure := _failure_of(action, arguments, device):
                failures[name] = failure

    for name, step in steps.items():
        if name not in ready:
            attempt(name, _seconds, step, device, 1)
    for turn in range(rounds):
        for name, step in steps.items():
            is_done = turn > 0 and name in once and samples[name].repeats is None
            if not is_done:
                attempt(name, samples[name].take, step, device)
    return [
        {"name": name, "failure": failures[name]} if name in failures else samples[name].row(name) for name in steps
    ]


def touch_memory(mib: float) -> None:
    """A virtual machine's host takes idle pages back. Getting them again would slow whichever step needs the most."""
    torch.ones(int(mib) << 20, dtype=torch.uint8)


def warm_up(step: Step, device: torch.device, seconds: float) -> float:
    """Repeat a step for that long, and at least once. Returns the time of its quickest call."""
    times = [_seconds(step, device, 1)]
    end = time.perf_counter() + seconds - sum(times)
    while time.perf_counter() < end:
        times.append(_seconds(step, device, 1))
    return min(times)


def host_seconds(step: Step, device: torch.device, calls: int) -> float:
    """The median time until a call returns, from an idle device. That includes any wait for the device inside it."""
    times = []
    for _ in range(calls):
        _wait_for(device)
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    _wait_for(device)
    return float(f"{statistics.median(times):.4g}")


def observe(step: Step, device: torch.device) -> Observation:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds = _seconds(step, device, 1)
        return Observation(seconds, mib=(torch.cuda.max_memory_allocated() - before) / 2**20)
    if sys.platform != "linux":
        return Observation(_seconds(step, device, 1), mib=None)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before_kib = _status_kib("VmRSS")
    seconds = _seconds(step, device, 1)
    return Observation(seconds, mib=(_status_kib("VmHWM") - before_kib) / 1024)


def extra_peak_mib(step: Step, device: torch.device) -> float | None:
    return observe(step, device).mib


def failure_words(error: Exception) -> str:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {str(error).strip()[:200]}"


def _failure_of(action: Callable[..., object], arguments: tuple[object, ...], device: torch.device) -> str | None:
    try:
        action(*arguments)
        return None
    except Exception as error:  # a peer or a compiler may raise anything
        failure = failure_words(error)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()  # raises if the failure has spoilt the device for the other steps
        torch.cuda.empty_cache()
    return failure


def _seconds(step: Step, device: torch.device, repeats: int) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    _wait_for(device)
    return (time.perf_counter() - start) / repeats


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _status_kib(key: str) -> int:
    _, _, after_key = _STATUS.read_text().partition(f"{key}:")
    amount, _, _ = after_key.partition("kB")
    return int(amount)
