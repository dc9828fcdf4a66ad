"""Running one serial, GIL-free kernel on several threads.

Numba's own `parallel=True` changes torch's thread count and kills forked children, and is no faster. The standard
library's pool refuses work once the main thread has ended.
"""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from xentw.kernels.cpu.arguments import Fields, Layout, element_count
from xentw.kernels.cpu.compiling import called

_ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread costs more than it saves
_ALL_CLAIMED = 1 << 60

Worker = tuple[np.ndarray, int]  # how many tasks of each thread's stretch are taken, and which thread this is


@intrinsic
def _fetch_and_increment(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counters, which = arguments
        address = builder.gep(context.make_array(array)(context, builder, counters).data, [which])
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return numba.int64(array, numba.int64), generate


@called
def claim_task(worker: Worker, layout: Layout) -> tuple[int, int, int]:
    """The group and the range of positions that this thread does next. The range is empty when all are taken.

    A thread works through its own stretch of the tasks, so that two seldom fault in the same huge page, and then helps
    the others, so that all finish together however the padding falls. A result does not depend on who computes it.
    """
    claimed, me = worker
    threads = len(claimed)
    tasks_in_group = (layout.positions + layout.span - 1) // layout.span
    tasks = layout.groups * tasks_in_group
    for turn in range(threads):
        owner = (me + turn) % threads
        task = tasks * owner // threads + _fetch_and_increment(claimed, owner)
        if task < tasks * (owner + 1) // threads:
            first = task % tasks_in_group * layout.span
            return task // tasks_in_group, first, min(layout.positions, first + layout.span)
    return 0, 0, 0


class _Pool:
    """Daemon threads, which only work while a caller waits for them."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._size = 0

    def grow_to(self, size: int) -> int:
        """Returns how many of those threads there are. A process at its limit, or at its end, may start no more."""
        with contextlib.suppress(RuntimeError):
            while self._size < size:
                threading.Thread(target=self._serve, name=f"xentw_{self._size}", daemon=True).start()
                self._size += 1
        return min(size, self._size)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


@functools.cache
def _pool() -> _Pool:
    return _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool without its threads


def run_shared(kernel: Callable[..., None], layout: Fields, *others: Fields | float, owners: list[object]) -> None:
    """Call `kernel(worker, layout, *others)` on up to `torch.get_num_threads()` threads, this one among them.

    `owners` hold the memory whose addresses the kernel is given. They stay alive while any thread is at work, even if
    one interruption after another makes this function leave early.
    """
    useful = element_count(layout) // _ELEMENTS_PER_THREAD
    if useful < 2:
        kernel((np.zeros(1, np.int64), 0), layout, *others)
        return

    helpers = _pool().grow_to(min(torch.get_num_threads(), useful) - 1)
    claimed = np.zeros(1 + helpers, np.int64)
    # A helper works while it holds its lock. Once this thread holds that, the helper has finished, or never starts.
    locks = [threading.Lock() for _ in range(helpers)]

    def help_out(me: int, lock: threading.Lock, kept_alive: list[object]) -> None:
        if lock.acquire(blocking=False):
            # A kernel can only fail to compile, which the caller's own call reports.
            with contextlib.suppress(Exception):
                kernel((claimed, me), layout, *others)
            lock.release()

    try:
        for me, lock in enumerate(locks, start=1):
            _pool().submit(functools.partial(help_out, me, lock, owners))
        kernel((claimed, 0), layout, *others)
    finally:
        claimed[:] = _ALL_CLAIMED  # after an interruption, the helpers stop at the end of their tasks
        for lock in locks:
            lock.acquire()
        owners.clear()
