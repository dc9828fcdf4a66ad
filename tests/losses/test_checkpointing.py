"""What a loss leaves in memory, and how its draws meet checkpoints and other users of the generator."""

import threading

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import xentw
from tests.support.backends import gradient_of
from tests.support.oracle import assert_near
from tests.support.plans import forced

ROWS, CLASSES, WIDTH = 32, 200, 8


def head():
    torch.manual_seed(0)
    return torch.randn(ROWS, WIDTH, requires_grad=True), torch.randn(CLASSES, WIDTH, requires_grad=True)


def sampled(hidden, weight, **options):
    return xentw.linear_cross_entropy(hidden, weight, torch.arange(len(hidden)), gradient_samples=2, **options)


def bytes_left_by(step):
    """Those that are still allocated while the step's result is held."""
    step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        result = step()
    assert result.requires_grad
    return sum(event.self_cpu_memory_usage for event in record.events())


LOSSES = {
    "logits": lambda source, target, **options: xentw.cross_entropy(source.logits(), target, **options),
    "fused": xentw.cross_entropy,
    "sampled": lambda source, target, **options: xentw.cross_entropy(source, target, gradient_samples=8, **options),
    "saved": lambda source, target, **options: xentw.distillation_loss(
        source, xentw.top_k(source, 8), target, **options
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_backward_pass_frees_all_that_the_loss_saved(name, plan):
    hidden, weight = head()

    def step():
        options = {"weight": torch.rand(CLASSES), "position_weight": torch.rand(ROWS), "label_smoothing": 0.1}
        loss = LOSSES[name](xentw.Projection(hidden, weight), torch.arange(ROWS), convention="torch", **options, **plan)
        torch.autograd.grad(loss, (hidden, weight))
        return loss

    assert bytes_left_by(step) < 4 * ROWS


@pytest.mark.parametrize("name", ["keep", "accumulate"])
def test_a_checkpoint_frees_the_logits_and_the_sums(name):
    hidden, weight = head()

    def loss(rows):
        return xentw.linear_cross_entropy(rows, weight, torch.arange(len(rows)))

    def in_chunks():
        return sum(checkpoint(loss, rows, use_reentrant=False, preserve_rng_state=False) for rows in hidden.chunk(4))

    with forced(name):
        assert bytes_left_by(in_chunks) < weight.nbytes / 4
        assert_near(gradient_of(in_chunks(), weight), gradient_of(sum(map(loss, hidden.chunk(4))), weight))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_as_a_plain_call_does(reentrant):
    """So each step has new draws, and the estimate is as unbiased."""
    results = []
    for loss in (sampled, lambda *leaves: checkpoint(sampled, *leaves, use_reentrant=reentrant)):
        hidden, weight = head()
        for _ in range(2):
            weight.grad = None
            loss(hidden, weight).backward()
            results.append(weight.grad)
    first, second, *checkpointed = results
    assert not torch.equal(first, second)
    assert all(map(torch.equal, (first, second), checkpointed))


def test_another_threads_numbers_do_not_repeat():
    hidden, weight = head()
    numbers, is_done = [], threading.Event()

    def draw():
        while not is_done.is_set():
            numbers.append(torch.randint(2**62, ()).item())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(10):
            sampled(hidden, weight)
    finally:
        is_done.set()
        thread.join()
    assert len(set(numbers)) == len(numbers) > 0


def test_a_module_draws_only_in_training():
    hidden, weight = head()
    module, target = xentw.LinearCrossEntropyLoss(gradient_samples=2), torch.arange(ROWS)
    exact, state = gradient_of(xentw.linear_cross_entropy(hidden, weight, target), weight), torch.get_rng_state()
    assert torch.equal(gradient_of(module.eval()(hidden, weight, target), weight), exact)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(gradient_of(module.train()(hidden, weight, target), weight), exact)
