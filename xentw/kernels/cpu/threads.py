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
from numba.extending import intrinsic

_ELEMENTS_PER_THREAD = 1 << 18  # with fewer, waking a thread costs more than it saves

Layout = tuple[int, int, int, int, int, int]  # groups, positions, classes, group stride, outer stride, task length


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. No fastmath, which would break the rules on NaN and -inf; no reference counting."""
    options = {"nogil": True, "error_model": "numpy", "_nrt": False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return numba.njit(**options)(function)


@intrinsic
def _fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return numba.int64(counter), generate


@compiled
def claim_task(counter: np.ndarray, layout: Layout) -> tuple[int, int, int]:
    """The group and the range of positions that this thread does next. The range is empty when all are taken.

    Claiming keeps the threads level however the padding falls. A position's result does not depend on who does it.
    """
    groups, positions, _, _, _, span = layout
    group, task = divmod(_fetch_and_increment(counter), (positions + span - 1) // span)
    return (group, task * span, min(positions, (task + 1) * span)) if group < groups else (0, 0, 0)


@functools.lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="xentw")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool without its threads


def run_shared(kernel: Callable[..., None], arguments: tuple[Any, ...], elements: int) -> None:
    """Call `kernel(counter, *arguments)` on up to `torch.get_num_threads()` threads, this one among them."""
    counter = np.zeros(1, np.int64)
    threads = torch.get_num_threads()
    helpers = range(min(threads, elements // _ELEMENTS_PER_THREAD) - 1)
    futures = [_pool(threads - 1).submit(kernel, counter, *arguments) for _ in helpers]
    try:
        kernel(counter, *arguments)
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
