"""Weights of any size or sign, and tensors whose values are not simply at their address."""

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import as_projection, gradient_of
from tests.support.oracle import assert_near

X, Y = torch.tensor([[3.0, 1, 2], [0, 4, 1]]), torch.tensor([0, 2])


@pytest.mark.parametrize("weight", [1, 0.01, 100])
def test_the_scale_of_the_weights_leaves_z_loss_alone(backend, weight):
    found = backend.cross_entropy(X, Y, z_loss=0.01, weight=torch.full((3,), float(weight)))
    assert found.item() == pytest.approx(1.877461)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", ["position_weight", "weight"])
def test_a_negative_weight_raises_or_gives_nan(backend, name, fused, learned):
    logits = X.clone().requires_grad_()
    options = {"position_weight": torch.ones(2), name: torch.tensor([1.0, -3] if name != "weight" else [1.0, 1, -3])}
    options["position_weight"].requires_grad_(learned)
    given = as_projection(logits) if fused else logits
    if backend.reads_values:
        with pytest.raises(ValueError, match="at least 0"):
            backend.cross_entropy(given, Y, **options)
    else:
        loss = backend.cross_entropy(given, Y, **options)
        assert loss.isnan()
        assert gradient_of(loss, logits)[1].isnan().all()


def arguments():
    shapes = {"input": (2, 3), "weight": (3,), "smoothing_prior": (3,), "position_weight": (2,), "denominator": ()}
    return {name: torch.rand(shape) + 0.5 for name, shape in shapes.items()} | {"target": Y.clone()}


def loss_of(given, backend):
    return xentw.cross_entropy(**given, label_smoothing=0.1, backend=backend.name)


def on_the_device(backend):
    return {name: tensor.to(backend.device) for name, tensor in arguments().items()}


@pytest.mark.parametrize("name", arguments())
def test_a_negated_view_has_its_sign(backend, name):
    given = on_the_device(backend)
    assert torch.equal(loss_of(given | {name: torch._neg_view(-given[name])}, backend), loss_of(given, backend))


@pytest.mark.parametrize("name", [name for name in arguments() if name != "smoothing_prior"])
def test_a_zero_tensor_is_zeros(compiled_backend, name):
    given = on_the_device(compiled_backend)
    like = given[name]
    lazy = torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)
    found = loss_of(given | {name: lazy}, compiled_backend)
    assert torch.equal(found, loss_of(given | {name: torch.zeros_like(like)}, compiled_backend))


@pytest.mark.parametrize("name", arguments())
@pytest.mark.parametrize("left", [0, 2])
def test_a_freed_storage_raises(compiled_backend, name, left):
    given = on_the_device(compiled_backend)
    given[name].untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="storage"):
        loss_of(given, compiled_backend)


def test_logits_that_are_freed_before_the_backward_pass_raise(compiled_backend):
    leaf = X.to(compiled_backend.device).clone().requires_grad_()
    logits = leaf * 1
    loss = xentw.cross_entropy(logits, Y.to(leaf.device), backend=compiled_backend.name)
    assert_near(loss, F.cross_entropy(X, Y))
    logits.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        loss.backward()
