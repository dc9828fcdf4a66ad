"""Triton's own kernels against the plain-torch steps that define them, on values that are infinite, NaN or wrong."""

import math
import random

import pytest
import torch

import xentw
from tests.support.backends import Backend, gradient_of
from tests.support.kernel_inputs import IGNORED

ROWS, CLASSES, ENTRIES = 48, 11, 3


def spoiled(tensor, chance, values):
    """A third of the rows get one of the values, in one place, in several or everywhere."""
    for row in chance.sample(range(ROWS), ROWS // 3):
        width = tensor[row].numel()
        tensor[row].view(-1)[chance.sample(range(width), chance.choice([1, 1, (width + 1) // 2, width]))] = (
            chance.choice(values)
        )
    return tensor


def new_problem(objective, seed):
    """Logits, and a function from a backend and those to values."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    bad_scores = [-math.inf] * 4 + [-1e30, 60, math.nan, math.inf]
    logits, other = (spoiled(3 * torch.randn(ROWS, CLASSES), chance, bad_scores) for _ in range(2))
    target = spoiled(torch.randint(CLASSES, (ROWS,)), chance, [IGNORED, IGNORED, CLASSES])
    shared = {"softcap": chance.choice([None, 4.0]), "temperature": chance.choice([1, 0.7])}
    if objective == "token_scores":
        chosen = spoiled(torch.randint(CLASSES, (ROWS, ENTRIES)), chance, [IGNORED, IGNORED, 0, -1])

        def scores(backend, logits):
            found = xentw.token_scores(
                *map(backend.move, (logits, chosen)), entropy=True, backend=backend.name, **shared
            )
            return torch.column_stack([*found, found.logsumexp]).cpu()

        return logits, scores

    options = shared | {"reduction": "none", "label_smoothing": chance.choice([0, 0.1])}
    options["position_weight"] = spoiled(torch.rand(ROWS), chance, [0])
    if objective == "row terms":
        options |= {"focal_gamma": chance.choice([0.5, 2]), "z_loss": chance.choice([0, 0.1])}
        return logits, lambda backend, logits: backend.cross_entropy(logits, target, **options)

    teacher, _, divergence = objective.partition(" ")
    if teacher == "saved":
        best = (2 * torch.randn(ROWS, CLASSES)).log_softmax(1).topk(ENTRIES)
        rest = spoiled(torch.log1p(-best.values.exp().sum(1)), chance, [-math.inf])
        log_probs = spoiled(best.values, chance, [-math.inf, -9999, math.log(0.34), 0, math.nan])
        other = xentw.TopK(spoiled(best.indices, chance, [0, -1, CLASSES]), log_probs, rest if seed % 2 else None)
    options |= {"divergence": divergence, "alpha": chance.choice([0.5, 1]), "distillation_temperature": 2.0}
    return logits, lambda backend, logits: backend.distillation_loss(logits, other, target, **options)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "objective", ["row terms", "token_scores", "live jsd", "saved forward_kl", "saved reverse_kl", "saved jsd"]
)
def test_they_agree_on_each_value_and_on_which_gradients_are_not_finite(request, objective, seed):
    triton = Backend("triton", "cuda" if request.config.getoption("--gpu") else "cpu")
    logits, values_by = new_problem(objective, seed)
    results = []
    for backend in (triton, Backend("lean", "cpu")):
        leaf = logits.clone().requires_grad_()
        values = values_by(backend, leaf)
        gradient = gradient_of(values.sum(), leaf)
        is_sound = gradient.isfinite().all(1)
        results.append((values, is_sound, gradient[is_sound]))
    found, expected = results
    assert expected[1].sum() > ROWS // 4
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, equal_nan=True)
