"""Fused calls in float16, whose gradient is made when the loss scale is known."""

import random

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.oracle import (
    TOLERANCE,
    assert_near,
    expected_loss,
    expected_pair_loss,
    expected_scores,
    random_problem,
)
from tests.support.plans import PLANS, forced
from xentw.engine.projection import products
from xentw.engine.terms import DIVERGENCES

SHAPE, CLASSES = (3, 5), 37
TERMS = ["row terms", *DIVERGENCES, "saved", "rdrop", "scores"]


def exact_head(dtype):
    """Eighths, whose logits float16 holds exactly: what is left is the loss's own rounding."""
    shapes = {(*SHAPE, 8): 2, (CLASSES, 8): 4, (CLASSES,): 8}
    return [(torch.randint(-4, 5, shape) / scale).to(dtype).requires_grad_() for shape, scale in shapes.items()]


def both_losses(backend, term, student, logits, target, options, plan):
    """That of the `student`, and the oracle's of its `logits`."""
    other = F.linear(*exact_head(torch.float32)).detach()
    if term == "row terms":
        options |= {"z_loss": 0.3, "focal_gamma": 2.0}
        return backend.cross_entropy(student, target, **options, **plan), expected_loss(logits, target, **options)
    if term == "scores":
        options = {name: options[name] for name in ("ignore_index", "temperature", "softcap")}
        found = backend.token_scores(student, target, entropy=True, **options, **plan)
        log_probs, entropy, logsumexp = expected_scores(logits, target[..., None], **options)
        return found.log_probs + found.entropy + found.logsumexp, log_probs[..., 0] + entropy + logsumexp
    if term == "rdrop":
        found = backend.rdrop_loss(student, other.half(), target, dim=-1, **options, **plan)
        return found, expected_pair_loss(logits, other, target, kind=term, alpha=1, **options)
    kind, teacher = ("forward_kl", xentw.top_k(other, 4, temperature=2)) if term == "saved" else (term, other)
    options |= {"alpha": 0.7, "distillation_temperature": 2.0}
    found = backend.distillation_loss(student, teacher, target, dim=-1, divergence=kind, **options, **plan)
    return found, expected_pair_loss(logits, teacher, target, kind=kind, **options)


@pytest.mark.parametrize("variant", range(3))
@pytest.mark.parametrize("term", TERMS)
def test_random_problems_under_a_loss_scale_match_float64(backend, term, variant):
    seed = 3 * TERMS.index(term) + variant
    chance = random.Random(seed)
    target, options = random_problem(seed + 200, SHAPE, CLASSES)
    autocast = chance.random() < 0.5
    leaves = exact_head(torch.float32 if autocast else torch.float16)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    # Without the loss scale, these weights would leave the gradient among float16's subnormal numbers.
    options |= {"position_weight": torch.rand(SHAPE) * 2.0**-16, "denominator": None, "reduction": "sum"}
    loss_scale = 32.0 if term == "scores" else 2.0**21
    with forced(PLANS[variant]) as plan, torch.autocast(backend.device, torch.float16, enabled=autocast):
        found, expected = both_losses(backend, term, xentw.Projection(*leaves), F.linear(*exact), target, options, plan)
        gradients = gradient_of(found.sum() * loss_scale, *leaves)
    assert_near(found, expected)
    for gradient, wanted in zip(gradients, gradient_of(expected.sum() * loss_scale, *exact), strict=True):
        assert_near(gradient, wanted, 2 * TOLERANCE[torch.float16])  # the logits' gradient is rounded, then its product


def test_a_large_hidden_feature_leaves_the_gradient_finite(backend, plan):
    torch.manual_seed(0)
    hidden, weight = torch.randn(24, 4), torch.randn(20, 4)
    hidden[:, 0], weight[:, 0] = 10_000, 0
    teacher, exact = torch.randn(24, 20) * 8, weight.double().requires_grad_()
    options = {"alpha": 1.0, "reduction": "sum"}
    with torch.autocast(backend.device, torch.float16):
        student = xentw.Projection(hidden, weight.requires_grad_())
        found = backend.distillation_loss(student, teacher, divergence="reverse_kl", **options, **plan)
    expected = expected_pair_loss(
        hidden.double() @ exact.T, teacher, torch.zeros(24).long(), kind="reverse_kl", **options
    )
    assert_near(gradient_of(found, weight), gradient_of(expected, exact), 1e-2)  # The logits are rounded too.


def test_a_gpu_without_wide_products_still_multiplies_in_float16(plan, monkeypatch):
    dtypes, multiply = set(), torch.Tensor.__matmul__
    monkeypatch.setattr(products, "can_widen", lambda device, dtype: False)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: dtypes.add(left.dtype) or multiply(left, right))
    leaves = [torch.empty(rows, 8, dtype=torch.float16, device="meta", requires_grad=True) for rows in (20, 64)]
    target = torch.empty(20, dtype=torch.int64, device="meta")
    gradient_of(xentw.rdrop_loss(xentw.Projection(*leaves), xentw.Projection(*leaves), target, **plan), *leaves)
    assert dtypes == {torch.float16}
