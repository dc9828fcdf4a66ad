"""The objectives that Triton has kernels of their own for, on rows of several blocks, against autograd in float64."""

import math

import pytest
import torch

import xentw
from tests.support.backends import gradient_of
from tests.support.kernel_inputs import IGNORED
from tests.support.oracle import assert_near
from xentw.engine.call import Comparison
from xentw.losses.modules import evaluate_terms

CLASSES = 4501  # two whole blocks, and a last one that ends within a vector
TARGET = torch.tensor([4500, IGNORED, 2500, 0])
KEPT = TARGET != IGNORED
UPSTREAM = torch.tensor([1.0, 2, -3, 0.5])


def new_logits(dtype, classes=CLASSES, seed=0):
    """The maximum rises from block to block, and the third row has a whole block of -inf."""
    logits = 2 * torch.randn(4, classes, generator=torch.Generator().manual_seed(seed)) + torch.linspace(0, 6, classes)
    logits[2, :2100] = -math.inf
    return logits.to(dtype)


def capped(logits, softcap):
    logits = logits.double()
    return (softcap * (logits / softcap).tanh()).masked_fill(logits == -math.inf, -math.inf) if softcap else logits


def kl(log_p, log_q):
    is_possible = log_p > -math.inf
    return (log_p.exp() * (log_p.where(is_possible, 0) - log_q.where(is_possible, 0))).sum(1)


def divergence_of(name, log_s, log_t):
    if name != "jsd":
        return kl(log_t, log_s) if name == "forward_kl" else kl(log_s, log_t)
    log_m = (0.7 * log_s.exp() + 0.3 * log_t.exp() + 1e-300).log()
    return 0.3 * kl(log_t, log_m) + 0.7 * kl(log_s, log_m)


def taught_loss(logits, divergence):
    return 0.5 * torch.nn.functional.cross_entropy(logits, TARGET, reduction="none") + 0.5 * 2**2 * divergence * KEPT


def assert_matches_and_repeats(found_by, expected_by, logits, upstream=UPSTREAM):
    """Both take logits, and give values."""
    exact = logits.double().requires_grad_()
    expected = expected_by(exact)
    runs = []
    for _ in range(2):
        leaf = logits.clone().requires_grad_()
        found = found_by(leaf)
        runs.append((found, gradient_of(found, leaf, upstream=upstream)))
        assert torch.equal(leaf, logits)
    (found, gradient), again = runs
    assert_near(found, expected)
    assert_near(gradient, gradient_of(expected, exact, upstream=upstream))
    torch.testing.assert_close((found, gradient), again, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "name", "teacher_classes", "softcap", "teacher_softcap"),
    [
        (torch.float32, "jsd", CLASSES, None, None),
        (torch.bfloat16, "jsd", 4090, 5.0, 8.0),
        (torch.float32, "reverse_kl", 2500, None, 8.0),
        (torch.float16, "forward_kl", 4500, 5.0, None),
    ],
)
def test_a_live_teacher(compiled_backend, dtype, name, teacher_classes, softcap, teacher_softcap):
    teacher, move = new_logits(dtype, teacher_classes, seed=1), compiled_backend.move
    module = xentw.CrossEntropyLoss(softcap=softcap, reduction="none", backend=compiled_backend.name)
    comparison = Comparison(
        divergence=name, jsd_beta=0.3, temperature=2.0, teacher_softcap=teacher_softcap, shared_classes=True
    )

    def found_by(logits):
        return evaluate_terms(
            module, move(logits), move(TARGET), second=move(teacher), comparison=comparison
        ).loss.cpu()

    def expected_by(logits):
        log_s = (capped(logits, softcap)[:, :teacher_classes] / 2).log_softmax(1)
        log_t = (capped(teacher, teacher_softcap) / 2).log_softmax(1)
        return taught_loss(capped(logits, softcap), divergence_of(name, log_s, log_t))

    assert_matches_and_repeats(found_by, expected_by, new_logits(dtype))


@pytest.mark.parametrize(
    ("dtype", "name", "k", "softcap"),
    [
        (torch.float32, "forward_kl", 5, None),
        (torch.bfloat16, "reverse_kl", 1, 5.0),
        (torch.float32, "jsd", 130, 5.0),  # more than a program has threads
        (torch.float16, "jsd", 1025, None),  # more than Triton's kernels take
    ],
)
def test_a_saved_teacher(compiled_backend, dtype, name, k, softcap):
    saved = xentw.top_k(new_logits(torch.float32, seed=1), k, temperature=2.0)
    options = {"divergence": name, "jsd_beta": 0.3, "distillation_temperature": 2.0, "softcap": softcap}

    def found_by(logits):
        return compiled_backend.distillation_loss(logits, saved, TARGET, reduction="none", **options)

    def expected_by(logits):
        log_s = (capped(logits, softcap) / 2).log_softmax(1)
        others = log_s.scatter(1, saved.classes, -math.inf).logsumexp(1, keepdim=True)
        log_t = torch.cat([saved.log_probs, saved.log_rest[:, None]], 1).double()
        divergence = divergence_of(name, torch.cat([log_s.gather(1, saved.classes), others], 1), log_t)
        return taught_loss(capped(logits, softcap), divergence)

    assert_matches_and_repeats(found_by, expected_by, new_logits(dtype))


@pytest.mark.parametrize(
    ("dtype", "k", "softcap"), [(torch.float32, 1, None), (torch.float32, 130, 5.0), (torch.bfloat16, 3, None)]
)
def test_token_scores(compiled_backend, dtype, k, softcap):
    generator = torch.Generator().manual_seed(2)
    chosen = torch.randint(CLASSES - 50, CLASSES, (4, k), generator=generator)  # Of 130, many are the same.
    chosen[1], chosen[3, 1:2] = IGNORED, IGNORED

    def found_by(logits):
        options = {"entropy": True, "softcap": softcap, "temperature": 0.7, "backend": compiled_backend.name}
        found = xentw.token_scores(compiled_backend.move(logits), compiled_backend.move(chosen), **options)
        return torch.column_stack([found.log_probs, found.logsumexp, found.entropy]).cpu()

    def expected_by(logits):
        scaled = capped(logits, softcap) / 0.7
        log_p = scaled.log_softmax(1)
        log_probs = log_p.gather(1, chosen.clamp(min=0)).where(chosen != IGNORED, 0)
        entropy = -kl(log_p, torch.zeros_like(log_p))
        return torch.column_stack([log_probs, scaled.logsumexp(1), entropy]) * KEPT[:, None]

    assert_matches_and_repeats(found_by, expected_by, new_logits(dtype), torch.randn(4, k + 2, generator=generator))


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_the_focal_term_and_the_z_loss_from_a_likely_target_to_an_unlikely_one(compiled_backend, gamma):
    """Each position is held to its own size, which falls to 1e-6."""
    margins = torch.tensor([-20.0, -1, 0, 1, 1.4, 1.6, 3, 4.5])
    logits, target = torch.stack([margins, torch.zeros(8)], 1), torch.zeros(8, dtype=torch.int64)
    exact = logits.double().requires_grad_()
    nll = -(exact / 0.9).log_softmax(1)[:, 0]
    expected = (-torch.expm1(-nll)) ** gamma * nll + 1e-7 * (exact / 0.9).logsumexp(1) ** 2

    options = {"focal_gamma": gamma, "z_loss": 1e-7, "temperature": 0.9, "reduction": "none"}
    found = compiled_backend.cross_entropy(logits.requires_grad_(), target, **options)
    # The smallest `nll` is the log of a sum that float32 has rounded near 1, and so is off by 1e-5 of itself.
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)
    gradient = gradient_of(found.sum(), logits).double()
    torch.testing.assert_close(gradient, gradient_of(expected.sum(), exact), rtol=1e-4, atol=0)


@pytest.mark.parametrize("softcap", [0.01, 30.0, 1e6])
def test_the_cap_is_as_precise_as_float32_near_0_and_far_from_it(compiled_backend, softcap):
    scores = softcap * torch.cat([torch.logspace(-8, 2, 40), torch.linspace(0.25, 0.35, 10), torch.tensor([1e30])])
    scores = torch.cat([scores, -scores])[:, None]
    given = map(compiled_backend.move, (scores, torch.zeros(len(scores), dtype=torch.int64)))
    found = xentw.token_scores(*given, softcap=softcap, backend=compiled_backend.name)
    torch.testing.assert_close(found.logsumexp.cpu().double(), capped(scores[:, 0], softcap), rtol=1e-6, atol=0)


def test_the_prediction_tells_scores_apart_that_the_cap_makes_equal(compiled_backend):
    logits = torch.full((2, CLASSES), 100.0)
    logits[0, 4499] = logits[1, 2049] = 101
    module = xentw.CrossEntropyLoss(softcap=1.0, backend=compiled_backend.name)
    found = module.evaluate(compiled_backend.move(logits), compiled_backend.move(torch.tensor([0, 0])), predict=True)
    assert found.prediction.tolist() == [4499, 2049]
