"""`token_scores`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import as_projection, gradient_of
from tests.support.counting import watch_work
from tests.support.oracle import assert_near, expected_scores
from tests.support.plans import PLANS, forced

P = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()


@pytest.fixture(params=["held", "fused"])
def source(request):
    return as_projection if request.param == "fused" else lambda logits: logits


def test_known_values(backend, source):
    logits = P.clone().requires_grad_()
    log_probs, entropy = backend.token_scores(source(logits), torch.tensor([[3, 0]]), entropy=True)
    assert [*log_probs[0].tolist(), entropy.item()] == pytest.approx([-0.916291, -2.302585, 1.279854], abs=2e-6)
    expected = [0.102273, 0.065917, -0.022764, -0.145425]
    assert gradient_of(entropy.sum(), logits)[0].tolist() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("seed", range(20))
def test_random_problems_match_float64(backend, seed):
    chance, fused = random.Random(seed), seed % 4 > 0
    torch.manual_seed(seed)
    shape, count = chance.choice([((), 5), ((13,), 37), ((2, 4), 20)])
    options = {
        "ignore_index": chance.choice([-100, 1, None]),
        "temperature": chance.choice([1.0, 0.7]),
        "softcap": chance.choice([None, None, 2.0]),
    }
    entries, entropy = chance.choice([None, 1, 6]), chance.random() < 0.6
    classes = torch.randint(count, (*shape, entries or 1))  # six of few classes repeat some
    if options["ignore_index"] is not None:
        classes[torch.rand(classes.shape) < 0.3] = options["ignore_index"]
    sizes = [(*shape, 4), (count, 4), (count,)] if fused else [(*shape, count)]
    leaves = [torch.randn(size, requires_grad=True) for size in sizes]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = list(expected_scores(F.linear(*exact) if fused else exact[0], classes, **options))
    if entries is None:
        classes, expected[0] = classes[..., 0], expected[0][..., 0]

    dim = -1 if fused else chance.choice([0, -1])
    given = xentw.Projection(*leaves) if fused else leaves[0].movedim(-1, dim).contiguous()
    with forced(PLANS[seed % 4 - 1]) as plan:
        found = backend.token_scores(given, classes, entropy=entropy, dim=dim, **options, **plan)
        assert (found.entropy is not None) == entropy
        found, expected = [*found[: 1 + entropy], found.logsumexp], [*expected[: 1 + entropy], expected[2]]
        upstreams = [torch.randn(part.shape) for part in found]
        gradients = torch.autograd.grad(found, leaves, upstreams)
    for part, right in zip(found, expected, strict=True):
        assert_near(part, right, floor=1)
    wanted = torch.autograd.grad(expected, exact, [upstream.double() for upstream in upstreams])
    for gradient, right in zip(gradients, wanted, strict=True):
        assert_near(gradient, right, floor=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_confident_rows_gradient_is_rounded_once(backend, dtype):
    logits = torch.tensor([[7.0, 0, 1]], dtype=dtype, requires_grad=True)
    exact, classes = logits.detach().double().requires_grad_(), torch.tensor([[0, 0]])
    found = gradient_of(backend.token_scores(logits, classes).log_probs.sum(), logits)
    assert_near(found, gradient_of(expected_scores(exact, classes)[0].sum(), exact))


def test_masked_classes_add_no_entropy(backend, source):
    logits = F.pad(P, (0, 2), value=-math.inf).requires_grad_()
    found = backend.token_scores(source(logits), torch.tensor([3]), entropy=True)
    assert found.entropy.item() == pytest.approx(1.279854)
    assert gradient_of(found.entropy.sum() + found.log_probs.sum(), logits)[0, 4:].tolist() == [0, 0]


def test_a_nan_shows_unless_its_row_is_ignored(backend):
    logits = torch.zeros(3, 4)
    logits[:2, 1] = math.nan
    found = backend.token_scores(logits.requires_grad_(), torch.tensor([0, -100, 2]), entropy=True)
    gradient = gradient_of(found.log_probs.sum() + found.entropy.sum(), logits)
    assert found.log_probs.isnan().tolist() == found.entropy.isnan().tolist() == [True, False, False]
    assert gradient.isnan().all(1).tolist() == [True, False, False]
    assert (found.log_probs[1], found.entropy[1], gradient[1].abs().sum()) == (0, 0, 0)


def test_a_class_out_of_range_raises_or_gives_nan(backend, source):
    classes = torch.tensor([[0, 4]])
    if backend.reads_values:
        with pytest.raises(ValueError, match="class 4 at position 0"):
            backend.token_scores(source(P), classes)
    else:
        assert backend.token_scores(source(P), classes).log_probs.isnan().all()


def test_the_classes_may_be_reused_before_the_backward_pass(compiled_backend):
    logits, classes = P.clone().requires_grad_(), torch.tensor([3])
    found = compiled_backend.token_scores(logits, classes).log_probs.sum()
    classes.zero_()
    assert gradient_of(found, logits)[0].tolist() == pytest.approx([-0.1, -0.2, -0.3, 0.6])


def test_the_scores_may_be_changed_in_place():
    logits = P.clone().requires_grad_()
    log_probs, _ = xentw.token_scores(logits, torch.tensor([3]))
    assert gradient_of(log_probs.mul_(2).sum(), logits)[0].tolist() == pytest.approx([-0.2, -0.4, -0.6, 1.2])


def test_double_backward(backend):
    logits = P.clone().requires_grad_()
    results = []
    for scores in (
        backend.token_scores(logits, torch.tensor([[3]]), entropy=True),
        expected_scores(logits, torch.tensor([[3]]))[:2],
    ):
        (first,) = torch.autograd.grad(sum(part.sum() for part in scores), logits, create_graph=True)
        results.append(gradient_of(first.square().sum(), logits))
    assert_near(*results, floor=1)


@pytest.mark.usefixtures("small_chunks")
def test_many_rows_are_recomputed_and_ignored_ones_skipped():
    hidden, weight = torch.randn(60, 8, requires_grad=True), torch.randn(100, 8, requires_grad=True)
    classes = torch.arange(60).masked_fill(torch.arange(60) >= 18, -100)
    with watch_work() as watch:
        sum(xentw.token_scores(xentw.Projection(hidden, weight), classes, entropy=True)).sum().backward()
    assert watch.multiplications == 4 * 18 * 100 * 8
    assert watch.largest <= weight.numel()


def test_classes_of_the_wrong_shape_or_dtype():
    with pytest.raises(ValueError, match=r"positions' shape \(1,\), or one more axis of K classes, not shape \(2,\)"):
        xentw.token_scores(P, torch.tensor([0, 1]))
    with pytest.raises(TypeError, match="classes must be integers"):
        xentw.token_scores(P, torch.zeros(1))
