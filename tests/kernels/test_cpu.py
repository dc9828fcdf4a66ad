"""The CPU backend's threads and memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.commands import run
from tests.support.oracle import assert_near


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_problem(shape):
    torch.manual_seed(0)
    return torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1] + shape[2:])


def losses_and_gradient(x, target):
    losses = xentw.cross_entropy(x, target, dim=1, label_smoothing=0.1, reduction="none", backend="cpu")
    return losses, gradient_of(losses.sum(), x)


@pytest.mark.parametrize("shape", [(301, 5003), (3, 300_001), (3, 19, 151, 131), (2, 20_000, 37)])
def test_the_bits_do_not_depend_on_the_threads(threads, shape):
    x, target = large_problem(shape)
    threads(1)
    alone = losses_and_gradient(x, target)
    threads(3)
    shared = losses_and_gradient(x, target)
    assert torch.get_num_threads() == 3
    assert any(thread.name.startswith("xentw") for thread in threading.enumerate())
    assert all(map(torch.equal, alone, shared))
    expected = F.cross_entropy(x.double(), target, label_smoothing=0.1, reduction="none")
    assert_near(shared[0], expected)
    assert_near(shared[1], gradient_of(expected.sum(), x))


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
torch.set_num_threads(3)
pooled = lambda: any(thread.name.startswith("xentw") for thread in threading.enumerate())
x, y = torch.empty(300, 5000).normal_(), torch.arange(300)
xentw.cross_entropy(x[:3], y[:3])
assert not pooled()
expected = xentw.cross_entropy(x, y)
assert pooled() and torch.get_num_threads() == 3
if os.fork() == 0:
    os._exit(0 if xentw.cross_entropy(x, y) == expected and pooled() else 1)
print("child", os.wait()[1])
"""


def test_a_fresh_process_imports_little_and_may_fork():
    assert "child 0" in run("python", "-c", FORKS, timeout=200).output
