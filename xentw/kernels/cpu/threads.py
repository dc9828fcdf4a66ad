"""Running one serial, GIL-free kernel on several threads.

Numba's own `parallel=True` changes torch's thread count and kills forked children, and is no faster.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from xentw.kernels.cpu.arguments import Layout

_ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread costs more than it saves

Worker = tuple[np.ndarray, int]  # how many tasks of each thread's stretch are taken, and which thread this is


@intrinsic
def _fetch_and_increment(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, arguments[1:])
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return numba.int64(array, numba.int64), generate


@register_jitable(_nrt=False, error_model="numpy")
def claim_task(worker: Worker, layout: Layout) -> tuple[int, int, int]:
    """The group and the range of positions that this thread does next. The range is empty when all are taken.

    A thread works through its own stretch of the tasks, so that two seldom fault in the same huge page, and then helps
    the others, so that all finish together however the padding falls. A result does not depend on who computes it.
    """
    claimed, me = worker
    groups, positions, _, span = layout
    threads, tasks_in_group = len(claimed), (positions + span - 1) // span
    for turn in range(threads):
        owner = (me + turn) % threads
        task = groups * tasks_in_group * owner // threads + _fetch_and_increment(claimed, owner)
        if task < groups * tasks_in_group * (owner + 1) // threads:
            first = task % tasks_in_group * span
            return task // tasks_in_group, first, min(positions, first + span)
    return 0, 0, 0


@functools.lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="xentw")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool without its threads


def run_shared(kernel: Callable[..., None], layout: tuple[int, ...], *others: Any) -> None:
    """Call `kernel(worker, layout, *others)` on up to `torch.get_num_threads()` threads, this one among them."""
    groups, positions, classes, _ = layout
    useful = groups * positions * classes // _ELEMENTS_PER_THREAD
    if useful < 2:
        return kernel((np.zeros(1, np.int64), 0), layout, *others)
    threads = torch.get_num_threads()
    claimed = np.zeros(min(threads, useful), np.int64)
    futures = [_pool(threads - 1).submit(kernel, (claimed, me), layout, *others) for me in range(1, len(claimed))]
    try:
        kernel((claimed, 0), layout, *others)
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
