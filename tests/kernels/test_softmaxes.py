"""`softmax_statistics` and `extended_gradient` on each backend, with float64 as the oracle."""

import math

import pytest
import torch

from tests.support.kernel_inputs import DTYPES, IGNORED, exact_log_softmax, formula_with, padded
from tests.support.oracle import assert_near
from xentw.kernels import load_backend
from xentw.kernels.tables import ExtraGradientTable, SoftmaxTable

CLASSES = 4501  # several blocks, and a last vector that is not full


def statistics_of(backend, scores, checked_target, softcap=0.0, scale=1.0):
    scores, checked_target = padded(scores, backend.device), checked_target.to(backend.device)
    table = load_backend(backend.name).softmax_statistics(scores, checked_target, softcap=softcap, scale=scale)
    return SoftmaxTable(table.buffer.cpu())


def rising_and_masked(dtype):
    """The maximum rises from block to block, and the third row has whole blocks of -inf."""
    torch.manual_seed(0)
    scores = 2 * torch.randn(4, CLASSES) + torch.linspace(0, 6, CLASSES)
    scores[2, :2100] = scores[2, 3000:-3] = -math.inf
    return scores.to(dtype)


def entropy_of(log_q):
    return -(log_q.exp() * log_q.masked_fill(log_q == -math.inf, 0)).sum(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("softcap", "scale"), [(0.0, 1.0), (5.0, 0.5)])
def test_the_statistics(compiled_backend, dtype, softcap, scale):
    scores = rising_and_masked(dtype)
    scores[1] = math.nan
    table = statistics_of(compiled_backend, scores, torch.tensor([3, CLASSES, 0, CLASSES + 1]), softcap, scale)
    kept = [0, 2, 3]
    log_q = exact_log_softmax(scores[kept], softcap, scale)
    top = scores[kept].double().amax(1)
    assert_near(table.maximum[kept], softcap * (top / softcap).tanh() if softcap else top)
    assert_near(table.log_sum[kept], -log_q.amax(1))
    assert_near(table.entropy[kept], entropy_of(log_q))
    assert table.buffer[:, 1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_rows_without_a_softmax(compiled_backend, softcap):
    scores = torch.zeros(4, CLASSES)
    scores[0], scores[1, 2500], scores[2, -1] = -math.inf, math.nan, math.inf
    scores[3, :-1] = -1e30
    table = statistics_of(compiled_backend, scores, torch.zeros(4, dtype=torch.int64), softcap)
    assert table.maximum[0].isfinite()
    assert (table.log_sum[0], table.entropy[0]) == (-math.inf, 0)
    assert table.log_sum[1:3].isnan().all()
    assert table.entropy[1:3].isnan().all()
    assert_near(table.entropy[3:], entropy_of(exact_log_softmax(scores[3:], softcap, 1.0)), floor=1)


@pytest.mark.parametrize(
    ("dtype", "softcap", "overwrite"),
    [(torch.float32, 0.0, False), (torch.float32, 5.0, True), (torch.bfloat16, 0.0, True), (torch.float16, 5.0, False)],
)
def test_the_extended_gradient_is_that_of_a_loss_an_entropy_and_a_normaliser(
    compiled_backend, dtype, softcap, overwrite
):
    kernels, device = load_backend(compiled_backend.name), compiled_backend.device
    scores, target = rising_and_masked(dtype), torch.tensor([4500, IGNORED, 2500, 0])
    of_entropy, of_normaliser = torch.tensor([1.0, 2, -3, 0]), torch.tensor([0.5, 1, 2, -1])
    scale, extra_scale = 0.7, 1.3

    exact = scores.double().requires_grad_()
    bounded = (softcap * (exact / softcap).tanh()).masked_fill(scores == -math.inf, -math.inf) if softcap else exact
    losses = torch.nn.functional.cross_entropy(bounded * scale, target, reduction="none")
    losses = losses + of_entropy * entropy_of((bounded * extra_scale).log_softmax(1))
    losses = losses + of_normaliser * (bounded * extra_scale).logsumexp(1)
    (expected,) = torch.autograd.grad(losses[target != IGNORED].sum(), exact)

    buffer, formula = padded(scores, device), formula_with(scale=scale, softcap=softcap)
    rows = kernels.row_statistics(buffer, target.to(device), None, formula, predict=False)
    softmax = kernels.softmax_statistics(buffer, rows.checked_target, softcap=softcap, scale=extra_scale)
    tilt = -extra_scale * of_entropy.to(device)
    k = extra_scale * of_normaliser.to(device) + tilt * softmax.entropy
    extra = ExtraGradientTable.of(maximum=softmax.maximum, log_sum=softmax.log_sum, k=k, tilt=tilt)
    found = kernels.extended_gradient(buffer, rows, formula, extra, extra_scale=extra_scale, overwrite=overwrite)
    assert_near(found, expected)
    assert overwrite or torch.equal(buffer.cpu(), scores)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_extra_part_adds_to_the_rows_gradient_whose_target_may_lie_elsewhere(compiled_backend, normalize):
    kernels, device = load_backend(compiled_backend.name), compiled_backend.device
    torch.manual_seed(0)
    scores = torch.randn(2, CLASSES, device=device).log_softmax(1)
    formula = formula_with(share=1e-4, pad=1, normalize=normalize)
    rows = kernels.row_statistics(scores, torch.tensor([7, 7], device=device), None, formula, predict=False)
    rows.checked_target[1] = CLASSES + 1
    zeros = torch.zeros(2, device=device)
    extra = ExtraGradientTable.of(maximum=zeros, log_sum=zeros, k=zeros + 3, tilt=zeros)
    found = kernels.extended_gradient(scores, rows, formula, extra, extra_scale=1.0, overwrite=False)

    mass = torch.full((CLASSES,), 1e-4, dtype=torch.float64)
    mass[1] = 0
    k = 1 + mass.sum() if normalize else 0
    expected = (k + 3) * scores.double().exp().cpu() - mass
    expected[0, 7] -= 1
    assert_near(found, expected)
