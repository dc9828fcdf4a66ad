"""`cross_entropy` against float64 and against torch's own."""

import random

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.oracle import assert_near, expected_loss, random_problem
from xentw.kernels import lean

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = ["as is", "sliced", "stepped", "classes last", "reversed axes"]


def laid_out(x, dim, kind):
    """The same values with other strides."""
    if kind == "sliced":
        return F.pad(x, (3, 2), value=torch.nan)[..., 3:-2]
    if kind == "stepped":
        return x.repeat_interleave(2, dim).movedim(dim, 0)[::2].movedim(0, dim)
    if kind == "classes last":
        return x.movedim(dim, -1).contiguous().movedim(-1, dim)
    axes = list(reversed(range(x.dim())))
    return x if kind == "as is" else x.permute(axes).contiguous().permute(axes)


@pytest.mark.parametrize("seed", range(45))
def test_random_problems_match_float64(backend, seed):
    chance = random.Random(-seed - 1)
    shape = chance.choice([(1,), (7,), (3, 5), (2, 3, 7), (37,)])
    classes = chance.choice([2, 3, 15, 16, 17, 100, 257, 1024, 1031, 4500] if len(shape) == 1 else [3, 19, 70])
    dim, dtype = chance.randrange(len(shape) + 1), DTYPES[seed % 3]
    layout = LAYOUTS[seed // 3 % 5]
    if backend == ("triton", "cpu") and (dim < len(shape) or layout == "reversed axes"):
        classes = min(classes, 100)  # planes take four classes at a time, which the interpreter would need minutes for
    target, options = random_problem(seed, shape, classes)
    x = torch.randn(*shape, classes) * chance.choice([0.1, 3])
    if chance.random() < 0.4:  # confident, and mostly right
        x += 12 * F.one_hot(target.clamp(0, classes - 1), classes) * (torch.rand(*shape, 1) < 0.8)
    kind = chance.choice(["logits", "logits", "log_probs", "probs"])
    if kind != "logits":
        options |= {"z_loss": 0, "softcap": None}
        x = x.log_softmax(-1) if kind == "log_probs" else (x.softmax(-1) + 0.01) / (1 + 0.01 * classes)
    x = laid_out(x.movedim(-1, dim).contiguous().to(dtype), dim, layout).requires_grad_()
    exact = x.detach().double().requires_grad_()

    found = backend.cross_entropy(x, target, dim=dim, input_kind=kind, **options)
    expected = expected_loss(exact, target, dim=dim, input_kind=kind, **options)
    assert found.dtype == torch.float32
    assert_near(found, expected, floor=1)
    upstream = torch.randn(found.shape) / (100 if kind == "probs" else 1)
    gradient = gradient_of(found, x, upstream=upstream)
    assert gradient.dtype == dtype
    assert_near(gradient, gradient_of(expected, exact, upstream=upstream), floor=float(upstream.abs().max()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, "channels last"])
@pytest.mark.parametrize("shape", [(6, 5), (3, 5, 21), (2, 5, 3, 7), (2, 5, 3, 2, 4)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_torch_convention_is_torchs(backend, shape, reduction, layout):
    torch.manual_seed(0)
    x, target = torch.randn(shape), torch.randint(5, shape[:1] + shape[2:])
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels last" else x).requires_grad_()
    options = {"weight": torch.rand(5), "ignore_index": 2, "label_smoothing": 0.2, "reduction": reduction}
    found = backend.cross_entropy(x, target, dim=1, convention="torch", **options)
    expected = F.cross_entropy(x, target, **options)
    assert_near(found, expected)
    gradient = gradient_of(found.sum(), x)
    assert_near(gradient, gradient_of(expected.sum(), x))
    assert backend.name in ("reference", "lean") or gradient.stride() == x.stride()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_float64_passes_gradcheck_twice(seed, soft):
    target, options = random_problem(seed, (2, 3), 5)
    options["focal_gamma"] = [0, 0.5, 2][seed % 3]
    kind = ["logits", "logits", "log_probs", "probs"][seed % 4]
    options |= {"dim": 1, "input_kind": kind, "z_loss": 0.1} | (
        {} if kind == "logits" else {"z_loss": 0, "softcap": None}
    )
    x = torch.randn(2, 5, 3).double()
    x = {"logits": x, "log_probs": x.log_softmax(1), "probs": x.softmax(1)}[kind].requires_grad_()
    target = torch.randn(2, 5, 3).double().softmax(1).requires_grad_() if soft else target
    options["position_weight"] = torch.rand(2, 1).double().requires_grad_()

    def loss(x, target, position_weight):
        return xentw.cross_entropy(x, target, **options | {"position_weight": position_weight})

    arguments = (x, target, options["position_weight"])
    assert_near(loss(*arguments), expected_loss(x, target, **options))
    assert torch.autograd.gradcheck(loss, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, arguments, fast_mode=True)


@pytest.mark.parametrize("seed", range(10))
def test_one_hot_targets_equal_indices(seed):
    target, options = random_problem(seed, (9,), 6)
    target = target.clamp(0, 4)
    options["ignore_index"] = 1
    x = torch.randn(9, 6)
    x[target == 1] = torch.nan
    x[:, 5] = -torch.inf if options["label_smoothing"] == 0 else 0
    x.requires_grad_()
    soft, hard = (xentw.cross_entropy(x, y, **options) for y in (F.one_hot(target, 6).float(), target))
    assert_near(soft, hard)
    assert_near(gradient_of(soft.sum(), x), gradient_of(hard.sum(), x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32])
def test_any_integer_target(backend, dtype):
    x, target = torch.randn(3, 200), torch.tensor([0, 127, 5])
    assert backend.cross_entropy(x, target.to(dtype)) == backend.cross_entropy(x, target)


def test_one_row_needs_no_batch_axis(backend):
    x = torch.randn(5)
    assert_near(backend.cross_entropy(x, torch.tensor(2), reduction="none"), -x.log_softmax(0)[2])


def test_broadcast_input(backend):
    x, target = torch.randn(1, 5, requires_grad=True), torch.tensor([0, 1, 4])
    found, expected = backend.cross_entropy(x.expand(3, 5), target), F.cross_entropy(x.expand(3, 5), target)
    assert_near(gradient_of(found, x), gradient_of(expected, x))


def test_a_zero_probability_is_floored(backend):
    result = backend.cross_entropy(torch.tensor([[0.0, 1]]).half(), torch.tensor([0]), input_kind="probs")
    assert result.item() == pytest.approx(46.0517)


def test_float16_gradients_are_rounded_after_the_loss_scale(backend):
    x = torch.zeros(1, 1000).half().requires_grad_()
    result = backend.cross_entropy(x, torch.tensor([0]), denominator=2**20)  # unscaled, 1e-9 would round to 0
    assert gradient_of(result * 2**16, x)[0, 1].item() == pytest.approx(1 / 16000, rel=1e-3)


def test_position_weights_get_a_gradient(backend):
    x, target = torch.randn(4, 5), torch.tensor([0, 1, 2, 3])
    weight = torch.tensor([1.0, 2, 0, 0.5], requires_grad=True)
    options = {"position_weight": weight, "ignore_index": 1}
    expected = gradient_of(expected_loss(x, target, **options), weight)
    assert_near(gradient_of(backend.cross_entropy(x, target, **options), weight), expected, floor=1)
    assert_near(
        gradient_of(backend.linear_cross_entropy(x, torch.eye(5), target, **options), weight), expected, floor=1
    )


def test_double_backward_works_on_kernels_too(compiled_backend):
    target, options = random_problem(3, (3,), 4)
    x = torch.randn(3, 4, requires_grad=True)
    found, expected = (
        gradient_of(torch.autograd.grad(loss(x, target, **options).sum(), x, create_graph=True)[0].square().sum(), x)
        for loss in (compiled_backend.cross_entropy, expected_loss)
    )
    assert_near(found, expected, floor=1)


def test_double_backward_notices_a_changed_target():
    x, target = torch.randn(3, 4, requires_grad=True), torch.tensor([0, 1, 2])
    result = xentw.cross_entropy(x, target)
    target += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.autograd.grad(result, x, create_graph=True)


def test_an_upstream_zero_without_memory_is_zero(backend):
    x = torch.randn(3, 4, requires_grad=True)
    result = backend.cross_entropy(x, torch.tensor([0, 1, 2]), reduction="none")
    assert not gradient_of(result.sgn().sum(), x).any()


@pytest.mark.parametrize("seed", range(12))
def test_the_lean_form_as_xla_runs_it(seed, monkeypatch):
    monkeypatch.setattr(lean, "is_on_xla", lambda scores: True)
    target, options = random_problem(seed, (2, 3), 9)
    x = torch.randn(2, 3, 9, requires_grad=True)
    found, expected = (
        xentw.cross_entropy(x, target, dim=-1, backend="lean", **options),
        expected_loss(x, target, **options),
    )
    assert_near(found, expected, floor=1)
    assert_near(gradient_of(found.sum(), x), gradient_of(expected.sum(), x), floor=1)


def test_changing_the_logits_before_backward_raises():
    x = torch.randn(3, 4, requires_grad=True) * 1
    result = xentw.cross_entropy(x, torch.tensor([0, 1, 2]))
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_autocast_and_inference_mode_change_nothing(backend):
    x, target = torch.randn(5, 40), torch.arange(5)
    plain = backend.cross_entropy(x, target, label_smoothing=0.1)
    with torch.autocast(backend.device, torch.bfloat16), torch.inference_mode():
        assert backend.cross_entropy(x, target, label_smoothing=0.1) == plain
