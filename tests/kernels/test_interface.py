"""Each backend's kernels against the rules of the interface, with float64 as the oracle."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.support.oracle import assert_near
from xentw.kernels import arithmetic, load_backend, memory
from xentw.kernels.interface import LOG_SUM, LOSS, MAXIMUM, NLL, Rule, Upstream, gradient_strides

IGNORED = -100


@pytest.fixture(params=["rows", "planes"])
def kernels_on(request, backend, monkeypatch):
    """The statistics and the gradient of `nll + sum(mass * -lp)`, which is written between two guard bands."""
    kernels, guarded = load_backend(backend.name), []

    def between_guards(scores, planar):
        guarded.append(scores.new_full((scores.numel() + 64,), 7))
        return guarded[-1].as_strided(scores.shape, gradient_strides(scores.shape, planar), 32)

    if getattr(kernels, "empty_gradient", None) is memory.empty_gradient:
        monkeypatch.setattr(kernels, "empty_gradient", between_guards)

    def call(scores, target, mass=None, normalize=True, partial=False):
        scores, target = scores[None].to(backend.device), target.to(backend.device)
        scores = scores.mT.contiguous().mT if request.param == "planes" else scores
        mass = None if mass is None else mass.to(backend.device)
        rule = Rule(None, mass, IGNORED, -1, 1.0, float(mass is not None), 1.0, 0.0, normalize, False, True, partial)
        measures = kernels.statistics(scores, target, None, rule, True)
        if partial:
            table = arithmetic.finish(measures.table, measures.slot, None, scores.shape[2], rule)
            measures = measures._replace(table=table)
        gradient = kernels.gradient(scores, measures, rule, Upstream(None, None), False)
        assert all((band[:32] == 7).all() and (band[-32:] == 7).all() for band in guarded)
        table = measures.table.cpu()
        found = {"loss": table[LOSS], "nll": table[NLL], "logsumexp": table[MAXIMUM] + table[LOG_SUM]}
        return SimpleNamespace(**found, best=measures.best.cpu()), gradient[0].cpu()

    call.long_row = 300 if (request.param, backend) == ("planes", ("triton", "cpu")) else 9000  # several blocks
    return call


def assert_matches_float64(kernels_on, scores, target, mass, **options):
    found, gradient = kernels_on(scores, target, mass, **options)
    exact, kept = scores.double().requires_grad_(), target != IGNORED
    nlls = -exact.log_softmax(1)
    nll = nlls[range(len(target)), target.clamp(min=0)].where(kept, 0)
    loss = nll + (nlls.where(mass != 0, 0) * mass).sum(1) * kept
    for name, expected in {"loss": loss, "nll": nll, "logsumexp": exact.logsumexp(1) * kept}.items():
        assert_near(getattr(found, name), expected, floor=1)
    assert torch.equal(found.best, exact.argmax(1) * kept)
    assert_near(gradient, torch.autograd.grad(loss.sum(), exact)[0], floor=1)


def test_a_partial_table_finishes_into_the_whole(kernels_on):
    torch.manual_seed(0)
    assert_matches_float64(kernels_on, torch.randn(3, 40), torch.tensor([39, IGNORED, 0]), torch.rand(40), partial=True)


@pytest.mark.parametrize("masked", [-math.inf, -1e30])
def test_whole_blocks_may_be_masked(kernels_on, masked):
    torch.manual_seed(0)
    classes = kernels_on.long_row
    scores, mass = torch.randn(3, classes) + torch.linspace(0, 9, classes), torch.rand(classes) / classes
    for part in (slice(0, classes // 2), slice(-classes // 4, -3)):
        scores[:, part], mass[part] = masked, 0
    assert_matches_float64(kernels_on, scores, torch.tensor([classes - 1, classes // 2, IGNORED]), mass)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_best_class_is_the_first_of_equals(kernels_on, dtype):
    classes = kernels_on.long_row
    scores = torch.zeros(4, classes, dtype=dtype)
    scores[1, [classes // 2 + 1, classes // 2 + 18, classes - 1]] = 1
    scores[2, -1] = scores[3, 37] = 2
    assert_matches_float64(kernels_on, scores, torch.arange(4), torch.full((classes,), 1 / classes))


@pytest.mark.parametrize("normalize", [True, False])
def test_targets_out_of_range_give_nan_and_touch_nothing_else(kernels_on, normalize):
    target = torch.tensor([2, -1, 5, 2**32 + 1, -(2**62), IGNORED, 4])
    statistics, gradient = kernels_on(-torch.rand(7, 5), target, torch.ones(5), normalize)
    broken = [False, True, True, True, True, False, False]
    assert statistics.nll.isnan().tolist() == statistics.loss.isnan().tolist() == broken
    assert gradient.isnan().all(1).tolist() == gradient.isnan().any(1).tolist() == broken
    assert not gradient[5].any()


@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_a_nan_in_any_block_shows(kernels_on, where):
    scores = torch.randn(2, kernels_on.long_row).bfloat16()
    scores[0, int(where * (kernels_on.long_row - 1))] = math.nan
    statistics, gradient = kernels_on(scores, torch.tensor([1, 1]))
    assert statistics.nll.isnan().tolist() == gradient.isnan().all(1).tolist() == [True, False]


def test_small_probabilities_keep_their_relative_precision(kernels_on):
    scores = torch.linspace(0, -80, 200).expand(2, -1).contiguous()
    _, gradient = kernels_on(scores, torch.tensor([0, 0]))
    # The exponent itself is rounded to float32: up to 80 * 2 ** -24, twice.
    torch.testing.assert_close(gradient[:, 1:].double(), scores.double().softmax(1)[:, 1:], rtol=1e-5, atol=0)
