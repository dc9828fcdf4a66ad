"""How a CPU kernel gets its arguments, and runs on several threads.

Tensors come as addresses, and 0 stands for None. Numba takes a plain tuple seven times as fast as a named one. So each
record has a function beside it that packs its fields in order, and a kernel names them again: `Scores(*of_scores)`.

A kernel is serial, and runs without the GIL. Numba's own `parallel=True` changes torch's thread count and kills forked
children, and is no faster. The standard library's pool refuses work once the main thread has ended.

After each of torch's operators its OpenMP threads spin for milliseconds, and would take half of every core from threads
of ours. So a kernel that can use all of them runs on them. Our own pool serves smaller kernels, forked children, and
systems without GNU's interface to OpenMP.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from xentw.kernels.cpu.compiling import called
from xentw.kernels.cpu.lanes import LANES, LARGEST_INDEX
from xentw.kernels.interface import GradOutput, PairFormula, RowFormula

Fields = tuple  # of one of the records below
Worker = tuple[np.ndarray, int]  # how many tasks of each thread's stretch are taken, and which thread this is

# Numba has no 16-bit floats, so they travel as integers, whose sign tells `lanes.load` which kind they are.
_CARRIERS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
_ROW_TASK_ELEMENTS = 1 << 17
_PLANE_TASK_ELEMENTS = 1 << 15  # few enough for a task's second pass to find them in the cache
_ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread costs more than it saves
_ALL_CLAIMED = 1 << 60


class Layout(NamedTuple):
    groups: int
    positions: int
    classes: int
    span: int  # the positions in a task


class Scores(NamedTuple):
    kind: np.number  # a number of the type that carries them
    size: int  # its bytes
    address: int
    group_stride: int
    stride: int  # between rows, or between planes
    table: int
    out: int
    out_stride: int


def pack_scores(scores: Tensor, table: Tensor | None, out: Tensor | None = None, *, planar: bool = False) -> Fields:
    dtype = scores.dtype
    strides = scores.stride()
    axis = -1 if planar else -2
    return (
        _CARRIERS[dtype],
        dtype.itemsize,
        scores.data_ptr(),
        strides[0] if len(strides) == 3 else 0,
        strides[axis],
        0 if table is None else table.data_ptr(),
        0 if out is None else out.data_ptr(),
        0 if out is None else out.stride()[axis],
    )


class Positions(NamedTuple):
    target: int
    weight: int
    checked_target: int
    prediction: int


def pack_positions(target: Tensor, weight: Tensor | None, checked_target: Tensor, prediction: Tensor | None) -> Fields:
    return (
        target.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        checked_target.data_ptr(),
        0 if prediction is None else prediction.data_ptr(),
    )


class Factors(NamedTuple):
    checked_target: int
    values: int  # the upstream gradient of each position
    common: float


def pack_factors(checked_target: Tensor, grad_output: GradOutput) -> Fields:
    values = grad_output.values
    common = 1.0 if grad_output.factor is None else float(grad_output.factor)
    if values is not None and values.numel() == 1:
        return checked_target.data_ptr(), 0, common * values.item()
    return checked_target.data_ptr(), 0 if values is None else values.data_ptr(), common


class Formula(NamedTuple):
    """A `RowFormula`."""

    class_weight: int
    prior: int
    ignore_index: int
    pad: int
    confidence: float
    share: float
    scale: float
    softcap: float
    normalize: bool
    divides_by_mass: bool
    weighs_smoothing: bool


def pack_formula(formula: RowFormula) -> Fields:
    return (
        0 if formula.class_weight is None else formula.class_weight.data_ptr(),
        0 if formula.prior is None else formula.prior.data_ptr(),
        formula.ignore_index,
        formula.pad,
        formula.confidence,
        formula.share,
        formula.scale,
        formula.softcap,
        formula.normalize,
        formula.divides_by_mass,
        formula.weighs_smoothing,
    )


class PairShares(NamedTuple):
    """A `PairFormula`."""

    scale: float
    forward: float
    reverse: float
    own_share: float
    alpha: float
    symmetric: bool
    second_softcap: float  # the rows' own cap, if the pair is symmetric


def pack_pair_shares(pair: PairFormula, formula: RowFormula) -> Fields:
    second_softcap = formula.softcap if pair.symmetric else float(pair.second_softcap)
    return pair.scale, pair.forward, pair.reverse, pair.own_share, pair.alpha, pair.symmetric, second_softcap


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


_OpenMPJob = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_on_openmp = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None


def _forget_threads() -> None:
    """A forked child inherits both pools without their threads, and OpenMP would wait for its own for ever."""
    global _run_on_openmp
    _run_on_openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def launch(
    kernel: Callable[..., None],
    shape: Sequence[int],
    *others: Fields | float | None,
    owners: list[object],
    planar: bool = False,
) -> None:
    """Call `kernel(worker, layout, *others)` on up to `torch.get_num_threads()` threads, this one among them.

    `shape` is the scores'. `owners` hold the memory whose addresses the kernel is given. They stay alive while any
    thread is at work, even if one interruption after another makes this function leave early.
    """
    groups, positions, classes = shape if len(shape) == 3 else (1, *shape)
    if classes + 1 >= LARGEST_INDEX:
        raise ValueError(f"the CPU kernels take under {LARGEST_INDEX - 1} classes, not {classes}: use backend='lean'")
    span = max(4, _PLANE_TASK_ELEMENTS // classes // LANES) * LANES if planar else _ROW_TASK_ELEMENTS // classes or 1
    layout = groups, positions, classes, span
    useful = groups * positions * classes // _ELEMENTS_PER_THREAD
    if useful < 2:
        kernel((np.zeros(1, np.int64), 0), layout, *others)
        return

    def work(worker: Worker) -> None:
        kernel(worker, layout, *others)

    threads = torch.get_num_threads()
    if _run_on_openmp is not None and 1 < threads <= useful:
        _share_with_torch(work, threads, _run_on_openmp)
    else:
        _share_with_pool(work, min(threads, useful), owners)


def _share_with_torch(work: Callable[[Worker], None], threads: int, run_on_openmp: Callable[..., int]) -> None:
    claimed, numbers = np.zeros(threads, np.int64), itertools.count()
    errors: list[BaseException] = []

    def take_part(_: int | None) -> None:
        try:
            work((claimed, next(numbers)))
        except BaseException as error:  # also an interruption, which ctypes would only print
            errors.append(error)

    run_on_openmp(_OpenMPJob(take_part), None, threads, 0)
    if errors:
        raise errors[0]
    work((claimed, 0))  # Nothing is left, unless an interruption kept the only thread from starting.


def _share_with_pool(work: Callable[[Worker], None], threads: int, owners: list[object]) -> None:
    helpers = _pool().grow_to(threads - 1)
    claimed = np.zeros(1 + helpers, np.int64)
    # A helper works while it holds its lock. Once this thread holds that, the helper has finished, or never starts.
    locks = [threading.Lock() for _ in range(helpers)]

    def help_out(me: int, lock: threading.Lock, kept_alive: list[object]) -> None:
        if lock.acquire(blocking=False):
            # A kernel can only fail to compile, which the caller's own call reports.
            with contextlib.suppress(Exception):
                work((claimed, me))
            lock.release()

    try:
        for me, lock in enumerate(locks, start=1):
            _pool().submit(functools.partial(help_out, me, lock, owners))
        work((claimed, 0))
    finally:
        claimed[:] = _ALL_CLAIMED  # after an interruption, the helpers stop at the end of their tasks
        for lock in locks:
            lock.acquire()
        owners.clear()
