"""`linear_cross_entropy`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.counting import watch_work
from tests.support.oracle import TOLERANCE, assert_near, expected_loss, random_problem
from tests.support.plans import PLANS, always_waiting, forced
from xentw.engine.projection import products


def projection(shape, classes, width=8, dtype=torch.float32):
    tensors = torch.randn(*shape, width), torch.randn(classes, width) / 2, torch.randn(classes)
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_float64(backend, plan, seed):
    shape, classes = [(1,), (17,), (3, 5)][seed % 3], [3, 50, 301, 64][seed % 4]
    target, options = random_problem(seed, shape, classes)
    leaves = projection(shape, classes)[: 2 + seed % 2]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    found = backend.linear_cross_entropy(
        *leaves[:2], target, linear_bias=leaves[2] if seed % 2 else None, **options, **plan
    )
    expected = expected_loss(F.linear(*exact), target, **options)
    assert_near(found, expected, floor=1)
    upstream = torch.randn(found.shape)
    pairs = zip(
        gradient_of(found, *leaves, upstream=upstream), gradient_of(expected, *exact, upstream=upstream), strict=True
    )
    for gradient, wanted in pairs:
        assert_near(gradient, wanted, floor=float(upstream.abs().max()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_random_problems_in_16_bits_match_float64(backend, plan, dtype, seed):
    target, options = random_problem(seed + 30, (3, 5), 37)
    # Eighths, whose logits 16 bits hold exactly: what is left is the loss's own rounding.
    leaves = [torch.randint(-4, 5, shape) / scale for shape, scale in (((3, 5, 8), 2), ((37, 8), 4), ((37,), 8))]
    leaves = [leaf.to(dtype).requires_grad_() for leaf in leaves]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    with always_waiting() if seed % 2 else contextlib.nullcontext():
        found = backend.cross_entropy(xentw.Projection(*leaves), target, **options, **plan)
    expected = expected_loss(F.linear(*exact), target, **options)
    assert_near(found, expected, floor=1)
    for gradient, wanted in zip(gradient_of(found.sum(), *leaves), gradient_of(expected.sum(), *exact), strict=True):
        assert_near(gradient, wanted, 2 * TOLERANCE[dtype])  # the logits' gradient is rounded, and then its product


def test_an_odd_vocabulary_is_split_into_aligned_matmuls(backend, plan, monkeypatch):
    monkeypatch.setattr(products, "wants_alignment", lambda device: True)
    monkeypatch.setattr(products, "_FEWEST_TO_SPLIT", 9)
    leaves, target = projection((12,), 29), torch.arange(17, 29)
    found = backend.cross_entropy(xentw.Projection(*leaves), target, **plan)
    expected = F.cross_entropy(F.linear(*leaves), target)
    assert_near(found, expected)
    for gradient, wanted in zip(gradient_of(found, *leaves), gradient_of(expected, *leaves), strict=True):
        assert_near(gradient, wanted, floor=1)
    assert products._aligned_body(torch.empty(50257, 0)) == 50256


@pytest.mark.parametrize("seed", range(3))
def test_gradcheck(plan, seed):
    target, options = random_problem(seed, (2, 5), 4)

    def loss(hidden, weight, bias):
        return xentw.linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options, **plan)

    assert torch.autograd.gradcheck(loss, projection((2, 5), 4, 3, torch.float64), fast_mode=True)


def test_soft_targets():
    hidden, weight, _ = projection((4,), 5)
    target = torch.randn(4, 5).softmax(1)
    assert_near(xentw.linear_cross_entropy(hidden, weight, target), F.cross_entropy(hidden @ weight.T, target))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_good_as_unfused(backend, plan, dtype, autocast):
    torch.manual_seed(0)
    leaves = [leaf.to(backend.device) for leaf in projection((48,), 40, dtype=torch.float32 if autocast else dtype)]
    target = torch.randint(40, (48,), device=backend.device)
    with torch.autocast(backend.device, dtype, enabled=autocast):
        found = backend.linear_cross_entropy(*leaves[:2], target, linear_bias=leaves[2], reduction="sum", **plan)
        unfused = F.cross_entropy(F.linear(*leaves).float(), target, reduction="sum")
    assert_near(found, unfused.cpu(), tolerance=1e-4)
    for gradient, wanted, leaf in zip(gradient_of(found, *leaves), gradient_of(unfused, *leaves), leaves, strict=True):
        assert gradient.dtype == leaf.dtype
        assert_near(gradient, wanted.cpu(), tolerance=2 * TOLERANCE[dtype])  # each side rounds once


@pytest.mark.parametrize("position_weight", [1e-7, 1.0, 1e6])
def test_float16_gradients_wait_for_the_loss_scale(backend, plan, position_weight):
    hidden = torch.ones(2, 1).half().requires_grad_()
    weight = torch.tensor([[20.0], [0], [0]]).half().requires_grad_()  # the other classes' probability is 2e-9
    options = {"position_weight": torch.tensor(position_weight), "reduction": "sum", **plan}
    result = backend.linear_cross_entropy(hidden, weight, torch.tensor([0, 0]), **options)
    gradient = gradient_of(result * (2**20 / position_weight), weight)
    assert gradient[1].item() == pytest.approx(2 * 2**20 * 2.0612e-9, rel=5e-3)


@pytest.mark.parametrize("scores", [False, True])
def test_float16_under_autocast_keeps_a_tiny_gradient_under_a_loss_scale(backend, plan, scores):
    hidden, weight = torch.ones(8, 1, device=backend.device), torch.tensor([[20.0], [0], [0]], requires_grad=True)
    source, target = xentw.Projection(hidden, weight), torch.zeros(8, dtype=torch.int64)
    with torch.autocast(backend.device, torch.float16):
        if scores:
            loss = -backend.token_scores(source, target, **plan).log_probs.mean()
        else:
            loss = backend.cross_entropy(source, target, **plan)
    assert gradient_of(loss * 2**22, weight)[1].item() / 2**22 == pytest.approx(2.0612e-9, rel=5e-3)


def test_a_float16_loss_scale_that_is_too_large_shows(backend, plan):
    leaves = projection((9,), 20, dtype=torch.float16)
    loss = backend.cross_entropy(xentw.Projection(*leaves), torch.arange(9), **plan)
    assert not any(gradient.isfinite().all() for gradient in gradient_of(loss * 2.0**30, *leaves))


def test_the_weight_gradient_accumulates_in_float32(backend, plan):
    rows = 6 * (600 if backend.name == "cpu" else 40)  # a bfloat16 sum would drift, then stall
    weight = torch.zeros(2, 1).bfloat16().requires_grad_()
    hidden = torch.full((rows, 1), 1.171875).bfloat16()
    result = backend.linear_cross_entropy(hidden, weight, torch.zeros(rows, dtype=torch.int64), reduction="sum", **plan)
    assert gradient_of(result, weight)[1].item() == pytest.approx(rows * 1.171875 / 2, rel=2**-8)


def test_an_ignored_rows_nan_reaches_no_gradient(backend, plan):
    hidden, weight, bias = projection((3,), 5)
    hidden.data[1] = torch.nan
    result = backend.linear_cross_entropy(hidden, weight, torch.tensor([0, -100, 2]), linear_bias=bias, **plan)
    gradients = gradient_of(result, hidden, weight, bias)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not gradients[0][1].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_kept_rows_nan_reaches_the_gradient(backend, plan, dtype):
    hidden, weight, _ = projection((3,), 5, dtype=dtype)
    hidden.data[1, 0] = torch.nan
    result = backend.linear_cross_entropy(hidden, weight, torch.tensor([0, 1, 2]), **plan)
    assert result.isnan()
    assert gradient_of(result, weight).isnan().all()


def test_a_second_backward_gives_the_same_bits_in_new_memory(backend, plan):
    hidden, weight, _ = projection((9,), 20)
    result = backend.linear_cross_entropy(hidden, weight, torch.arange(9), **plan) * 3
    (first,) = torch.autograd.grad(result, weight, retain_graph=True)
    kept = first.clone()
    first.zero_()
    assert torch.equal(gradient_of(result, weight), kept)


def test_double_backward_counts_a_tied_weight_once(backend):
    _, weight, _ = projection((3,), 5)
    target = torch.arange(3)
    losses = (
        backend.linear_cross_entropy(weight[2:] * 2, weight, target),
        F.cross_entropy(weight[2:] * 2 @ weight.T, target),
    )
    found, expected = (torch.autograd.grad(loss, weight, create_graph=True)[0] for loss in losses)
    assert_near(found, expected, floor=1)
    assert_near(gradient_of(found.square().sum(), weight), gradient_of(expected.square().sum(), weight), floor=1)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_call_with_no_kept_row_gives_zeros(backend, plan, rows):
    leaves = projection((rows,), 20, dtype=torch.float16)
    with always_waiting():
        loss = backend.cross_entropy(xentw.Projection(*leaves), torch.full((rows,), -100), **plan)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradient_of(loss, *leaves))


@pytest.mark.parametrize(
    ("name", "reduction", "trained", "matmuls"),
    [
        ("keep", "mean", 2, 3),
        ("keep", "none", 2, 3),
        ("accumulate", "sum", 2, 3),
        ("accumulate", "none", 2, 4),
        ("accumulate", "mean", 1, 2),
        ("accumulate", "mean", 0, 1),
        ("recompute", "mean", 2, 4),
        ("recompute", "mean", 1, 3),
    ],
)
def test_matmuls_and_memory(name, reduction, trained, matmuls):
    hidden, weight, _ = projection((60,), 100)
    target = torch.arange(60).masked_fill(torch.arange(60) % 3 == 0, -100)
    weight.requires_grad_(trained != 1)
    with forced(name) as plan, watch_work() as watch, torch.set_grad_enabled(trained > 0):
        result = xentw.linear_cross_entropy(hidden, weight, target, reduction=reduction, **plan)
        if trained:
            result.sum().backward()
    assert watch.multiplications == matmuls * 40 * 100 * 8  # on the 40 kept rows
    assert watch.largest <= (40 * 112 if name == "keep" else weight.numel())


@pytest.mark.parametrize("name", PLANS)
def test_a_large_call_projects_no_ignored_row(backend, name):
    hidden, weight, _ = projection((20,), 32)
    target = torch.arange(20).masked_fill(torch.arange(20) % 10 > 2, -100)
    with forced(name) as plan, always_waiting(), watch_work() as watch:
        backend.linear_cross_entropy(hidden, weight, target, **plan).backward()
    assert watch.multiplications == (4 if name == "recompute" else 3) * 6 * 32 * 8


def test_kept_logits_are_saved_through_autograd():
    """So that checkpointing drops them."""
    hidden, weight, _ = projection((9,), 20)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.shape) or saved.clone(), lambda x: x
    ):
        loss = xentw.linear_cross_entropy(hidden, weight, torch.arange(9))
    assert (9, 48) in sizes
    assert_near(gradient_of(loss, weight), gradient_of(F.cross_entropy(hidden @ weight.T, torch.arange(9)), weight))


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [((7, 5), torch.bfloat16, False), ((7, 0), torch.float16, True), ((8, 0), torch.bfloat16, True)],
)
def test_wide_products_are_asked_only_of_gpus_that_have_them(monkeypatch, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(products.trial, "can_widen", lambda device, dtype: True)
    assert products.can_widen(torch.device("cuda"), dtype) == (expected and torch.__version__ >= "2.8")
