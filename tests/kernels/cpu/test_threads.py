"""The CPU backend's threads and memory."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.commands import run
from tests.support.kernel_inputs import formula_with
from tests.support.oracle import assert_near
from xentw.kernels import cpu
from xentw.kernels.cpu import launching
from xentw.kernels.sample import SoftmaxGradient
from xentw.kernels.tables import ExtraGradientTable


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def own_pool(monkeypatch):
    monkeypatch.setattr(launching, "_run_on_openmp", None)


def large_problem(shape):
    torch.manual_seed(0)
    return torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1] + shape[2:])


def losses_and_gradient(x, target):
    losses = xentw.cross_entropy(x, target, dim=1, label_smoothing=0.1, reduction="none", backend="cpu")
    return losses, gradient_of(losses.sum(), x)


@pytest.mark.parametrize("shape", [(301, 5003), (4, 300_001), (3, 19, 151, 131), (2, 20_000, 37)])
def test_the_bits_do_not_depend_on_the_threads(threads, shape):
    x, target = large_problem(shape)
    threads(1)
    alone = losses_and_gradient(x, target)
    threads(2)  # OpenMP's
    assert all(map(torch.equal, alone, losses_and_gradient(x, target)))
    threads(3)  # more than are useful, so our own
    shared = losses_and_gradient(x, target)
    assert torch.get_num_threads() == 3
    threads(1)
    assert any(thread.name.startswith("xentw") for thread in threading.enumerate())
    assert all(map(torch.equal, alone, shared))
    expected = F.cross_entropy(x.double(), target, label_smoothing=0.1, reduction="none")
    assert_near(shared[0], expected)
    assert_near(shared[1], gradient_of(expected.sum(), x))


def test_nor_do_those_of_the_softmax_and_the_draw(threads):
    x, target = large_problem((400, 5003))
    scores, uniform, formula = x.detach(), torch.rand(400), formula_with()

    def results(count):
        threads(count)
        rows = cpu.row_statistics(scores, target, None, formula, predict=False)
        softmax = cpu.softmax_statistics(scores, target, softcap=0.0, scale=2.0)
        extra = ExtraGradientTable.of(maximum=softmax.maximum, log_sum=softmax.log_sum, k=uniform, tilt=uniform)
        gradient = cpu.extended_gradient(scores, rows, formula, extra, extra_scale=2.0, overwrite=False)
        lines = {"maximum": softmax.maximum, "log_sum": softmax.log_sum, "k": uniform, "a": uniform}
        entries = torch.empty(400, 65, dtype=torch.int32), torch.empty(400, 65)
        cpu.draw_entries(scores, SoftmaxGradient(**lines, softcap=0.0, scale=2.0, gain=1.0), target, uniform, *entries)
        return softmax.buffer, gradient, *entries

    assert all(map(torch.equal, results(1), results(3)))


LARGE_SHAPE = (1 << 12, 1 << 12)


def test_a_large_kernel_runs_on_the_threads_of_torch(threads):
    threads(3)
    torch.zeros(1 << 20).add_(1)  # which starts them
    existing, workers = {int(task.name) for task in Path("/proc/self/task").iterdir()}, {}

    def kernel(worker, layout):
        _, number = worker
        workers.setdefault(number, threading.get_native_id())

    launching.launch(kernel, LARGE_SHAPE, owners=[])
    ours = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("xentw")}
    assert sorted(workers) == [0, 1, 2]
    assert len({*workers.values()} & existing - ours) == 3


def test_an_interruption_on_the_threads_of_torch_reaches_the_caller(threads):
    threads(2)
    pending = [KeyboardInterrupt]

    def kernel(worker, layout):
        if threading.get_ident() == threading.main_thread().ident and pending:
            raise pending.pop()

    with pytest.raises(KeyboardInterrupt):
        launching.launch(kernel, LARGE_SHAPE, owners=[])


@pytest.mark.usefixtures("own_pool")
def test_an_interruption_just_after_work_is_handed_out_waits_for_that_work(threads, monkeypatch):
    threads(2)
    started, events = threading.Event(), []

    def kernel(worker, layout):
        started.set()
        time.sleep(0.05)
        events.append("the helper has finished")

    def submit_and_be_interrupted(pool, job, submit=launching._Pool.submit):
        submit(pool, job)
        started.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(launching._Pool, "submit", submit_and_be_interrupted)
    with pytest.raises(KeyboardInterrupt):
        launching.launch(kernel, LARGE_SHAPE, owners=[])
    assert events == ["the helper has finished"]


@pytest.mark.usefixtures("own_pool")
def test_work_that_has_not_begun_when_the_call_ends_never_runs_and_holds_no_memory(threads, monkeypatch):
    threads(2)
    jobs, workers, owners = [], [], [torch.zeros(1)]
    memory = weakref.ref(*owners)
    monkeypatch.setattr(launching._Pool, "submit", lambda pool, job: jobs.append(job))
    launching.launch(lambda worker, layout: workers.append(worker), LARGE_SHAPE, owners=owners)
    (late,) = jobs
    late()
    assert len(workers) == 1
    assert memory() is None


@pytest.mark.usefixtures("own_pool")
def test_a_process_that_can_start_no_thread_works_alone(threads, monkeypatch):
    x, target = large_problem((300, 5000))
    expected = losses_and_gradient(x, target)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    threads(3)
    monkeypatch.setattr(launching, "_pool", launching._Pool)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert all(map(torch.equal, losses_and_gradient(x, target), expected))


def test_callers_on_several_threads(threads):
    threads(2)
    x, target = large_problem((300, 4000))
    expected = losses_and_gradient(x, target)[1]
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda _: losses_and_gradient(x, target)[1], range(8)))
    assert all(torch.equal(gradient, expected) for gradient in found)


def test_a_gradients_memory_is_never_reused():
    x, target = large_problem((300, 5000))
    first = losses_and_gradient(x, target)[1]
    kept = first.clone()
    losses_and_gradient(x, target.flip(0))
    assert torch.equal(first, kept)


FORKS = """
import os, sys, threading, torch, xentw
assert not {"numba", "triton", "fairseq", "torch_xla"} & set(sys.modules)
torch.set_num_threads(2)
pooled = lambda: any(thread.name.startswith("xentw") for thread in threading.enumerate())
x, y = torch.empty(300, 5000).normal_(), torch.arange(300)
expected = xentw.cross_entropy(x, y)
assert not pooled() and torch.get_num_threads() == 2
if os.fork() == 0:
    os._exit(0 if xentw.cross_entropy(x, y) == expected and pooled() else 1)
print("child", os.wait()[1])
"""


def test_a_fresh_process_imports_little_and_may_fork():
    assert "child 0" in run("python", "-c", FORKS, timeout=200).output


INTERRUPTED_AND_OUTLIVED = """
import signal, threading, time, torch, xentw
from xentw.kernels.cpu import launching
torch.set_num_threads(2)
run_on_openmp, launching._run_on_openmp = launching._run_on_openmp, None
y = torch.arange(400)

def submit_and_press_control_c(pool, job, submit=launching._Pool.submit):
    launching._Pool.submit = submit
    submit(pool, job)
    time.sleep(0.002)
    signal.raise_signal(signal.SIGINT)

def after_the_main_thread():
    threading.main_thread().join()
    torch.set_num_threads(3)
    on_our_own = xentw.cross_entropy(torch.zeros(400, 5000), y)
    launching._run_on_openmp = run_on_openmp
    print("late", on_our_own, xentw.cross_entropy(torch.zeros(400, 5000), y))

signal.signal(signal.SIGINT, signal.default_int_handler)
xentw.cross_entropy(torch.zeros(400, 5000), y)
launching._Pool.submit = submit_and_press_control_c
try:
    xentw.cross_entropy(torch.zeros(400, 100_000), y)  # whose memory goes back to the system at once
except KeyboardInterrupt:
    print("interrupted")
threading.Thread(target=after_the_main_thread).start()
"""


@pytest.mark.slow
def test_control_c_interrupts_a_loss_and_a_thread_may_outlive_the_main_one():
    output = run("python", "-c", INTERRUPTED_AND_OUTLIVED, fresh=True, timeout=200).output
    assert output.splitlines()[-2:] == ["interrupted", "late tensor(8.5172) tensor(8.5172)"]
