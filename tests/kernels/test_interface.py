"""Each backend's two kernels against the rules of the interface, with the float64 reference as the oracle."""

import math

import pytest
import torch

from tests.support.oracle import assert_near
from xentw.kernels import Coefficients, Rows, load_backend, reference
from xentw.kernels.interface import gradient_strides


def run_kernels(kernels, scores, target, mass=None, normalize=True):
    """The statistics, and the gradient of `nll + smooth`. The gradient is written between two guard bands."""
    rows = Rows(scores, target, mass, 1.0, normalize)
    statistics = kernels.statistics(rows, True)
    ones = torch.ones_like(statistics.nll)
    guarded = scores.new_full((scores.numel() + 64,), 7)
    out = guarded.as_strided(scores.shape, gradient_strides(scores), 32)
    coefficients = Coefficients(ones, ones, ones * (1 if mass is None else 1 + mass.sum()))
    kernels.gradient(rows, statistics.maximum, statistics.log_sum, coefficients, out)
    assert (guarded[:32] == 7).all()
    assert (guarded[-32:] == 7).all()
    return statistics, out


@pytest.fixture(params=["rows", "planes"])
def kernels_on(request, backend):
    def call(scores, target, mass=None, normalize=True):
        scores = scores[None].to(backend.device)
        scores = scores.mT.contiguous().mT if request.param == "planes" else scores
        mass = None if mass is None else mass.to(backend.device)
        statistics, out = run_kernels(load_backend(backend.name), scores, target.to(backend.device), mass, normalize)
        return statistics._make(vector.cpu() for vector in statistics), out[0].cpu()

    call.long_row = 300 if (request.param, backend) == ("planes", ("triton", "cpu")) else 9000  # several blocks
    return call


def assert_matches_float64(kernels_on, scores, target, mass):
    found, gradient = kernels_on(scores, target, mass)
    expected, wanted = run_kernels(reference, scores[None].double(), target, mass.double())
    for name in ("maximum", "log_sum", "nll", "smooth"):
        assert_near(getattr(found, name), getattr(expected, name), floor=1)
    assert torch.equal(found.best, expected.best)
    assert_near(gradient, wanted[0], floor=1)


@pytest.mark.parametrize("masked", [-math.inf, -1e30])
def test_whole_blocks_may_be_masked(kernels_on, masked):
    torch.manual_seed(0)
    classes = kernels_on.long_row
    scores, mass = torch.randn(3, classes) + torch.linspace(0, 9, classes), torch.rand(classes) / classes
    for part in (slice(0, classes // 2), slice(-classes // 4, -3)):
        scores[:, part], mass[part] = masked, 0
    assert_matches_float64(kernels_on, scores, torch.tensor([classes - 1, classes // 2, classes]), mass)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_best_class_is_the_first_of_equals(kernels_on, dtype):
    classes = kernels_on.long_row
    scores = torch.zeros(4, classes, dtype=dtype)
    scores[1, [classes // 2 + 1, classes // 2 + 18, classes - 1]] = 1
    scores[2, -1] = scores[3, 37] = 2
    assert_matches_float64(kernels_on, scores, torch.arange(4), torch.full((classes,), 1 / classes))


@pytest.mark.parametrize("normalize", [True, False])
def test_targets_out_of_range_give_nan_and_touch_nothing_else(kernels_on, normalize):
    target = torch.tensor([2, -1, 6, 2**32 + 1, -(2**62), 5, 4])
    statistics, gradient = kernels_on(-torch.rand(7, 5), target, torch.ones(5), normalize)
    broken = [False, True, True, True, True, False, False]
    assert statistics.nll.isnan().tolist() == statistics.smooth.isnan().tolist() == broken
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
