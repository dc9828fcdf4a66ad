"""Small inputs that other libraries got wrong, on every backend."""

import math

import pytest
import torch

import xentw
from tests.support.backends import as_projection, gradient_of

P = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
W = torch.tensor([1.0, 2, 3, 4])
INF, NAN = math.inf, math.nan


def rows(*values):
    return torch.stack([torch.as_tensor(row, dtype=torch.float32) for row in values]).requires_grad_()


def near(value):
    return pytest.approx(value, abs=2e-6)


@pytest.fixture(params=["rows", "planes", "fused"])
def loss(request, backend):
    """The loss of 2-D logits by each of the routes that have their own kernel or autograd code."""

    def call(logits, target, **options):
        target = torch.tensor(target, dtype=torch.int64)
        if request.param == "planes":
            return backend.cross_entropy(logits.T.contiguous().T, target, **options)
        return backend.cross_entropy(as_projection(logits) if request.param == "fused" else logits, target, **options)

    return call


def test_the_mean_divides_by_the_weights(loss):
    assert loss(rows(P, P), [0, 3], weight=W, reduction="sum").item() == near(5.967748)
    assert loss(rows(P, P), [0, 3], weight=W).item() == near(1.193550)


@pytest.mark.parametrize(
    ("convention", "plain", "weighted"),
    [
        ("nonpad", 1.027889, 4.111557),
        ("weighted", 1.027889, 3.171622),
        ("fairseq", 1.074099, 4.296396),
        ("torch", 1.034647, 3.572057),
    ],
)
def test_conventions(loss, convention, plain, weighted):
    options = {"label_smoothing": 0.2, "ignore_index": 1, "reduction": "sum", "convention": convention}
    assert loss(rows(P), [3], **options).item() == near(plain)
    assert loss(rows(P), [3], weight=W, **options).item() == near(weighted)


@pytest.mark.parametrize(("convention", "optimum"), [("nonpad", 0.9), ("weighted", 0.81), ("torch", 0.321)])
def test_where_weights_with_smoothing_put_the_optimum(loss, convention, optimum):
    p = optimum + torch.tensor([-0.002, 0, 0.002])
    logits = torch.stack([p, 1 - p], 1).log()
    options = {"weight": torch.tensor([1.0, 19]), "label_smoothing": 0.2, "convention": convention}
    assert loss(logits, [0, 0, 0], reduction="none", **options).argmin() == 1


def test_an_ignored_row_does_not_leak(loss):
    logits = rows(P, [NAN] * 4)
    result = loss(logits, [3, -100], label_smoothing=0.2)
    assert result.item() == near(1.034647)
    assert gradient_of(result, logits)[1].tolist() == [0] * 4


def test_shards_add_up_to_the_batch(loss):
    logits = rows(P, P, P, P)
    shards = loss(logits[:1], [0], denominator=4) + loss(logits[1:], [3, 3, 3], denominator=torch.tensor(4))
    assert shards.item() == near(1.262864)
    torch.testing.assert_close(gradient_of(shards, logits), gradient_of(loss(logits, [0, 3, 3, 3]), logits))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("count", [0, 3])
def test_nothing_to_average(loss, count, reduction):
    logits = torch.randn(count, 4, requires_grad=True)
    result = loss(logits, [1] * count, ignore_index=1, label_smoothing=0.1, reduction=reduction)
    assert result.item() == 0
    assert torch.equal(gradient_of(result, logits), torch.zeros(count, 4))


@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 1, 1, 0])}, {"denominator": 0}])
def test_a_mean_over_no_weight_is_zero(loss, options):
    logits = rows(P)
    result = loss(logits, [3], label_smoothing=0.2, convention="torch", **options)
    assert result.item() == 0
    assert not gradient_of(result, logits).any()


def test_a_class_without_mass_may_be_minus_infinity(loss):
    logits = rows([0, 0, -INF], [0, 0, -INF])
    result = loss(logits, [0, 0])
    assert result.item() == near(0.693147)
    assert (2 * gradient_of(result, logits)[0]).tolist() == near([-0.5, 0.5, 0])
    assert loss(logits, [0, 0], label_smoothing=0.2).item() == INF
    assert loss(logits, [0, 0], label_smoothing=0.2, ignore_index=2).item() == near(0.693147)


@pytest.mark.parametrize("focal_gamma", [0, 2])
@pytest.mark.parametrize("zero", [{"weight": torch.tensor([1.0, 1, 0])}, {"position_weight": torch.tensor([1.0, 0])}])
def test_a_weight_of_zero_cancels_an_infinite_loss(loss, zero, focal_gamma):
    logits = rows([0, 0, -INF], [0, 0, -INF])
    result = loss(logits, [0, 2], focal_gamma=focal_gamma, **zero)
    assert result.item() == near(0.693147 * 0.5**focal_gamma)
    assert gradient_of(result, logits)[1].tolist() == [0, 0, 0]


def test_float16_sums_do_not_overflow(backend):
    result = backend.cross_entropy(torch.zeros(1, 32768).half(), torch.tensor([5]), label_smoothing=0.1)
    assert result.dtype == torch.float32
    assert result.item() == pytest.approx(10.39721, abs=1e-5)


@pytest.mark.parametrize("kind", [xentw.CrossEntropyLoss, xentw.LinearCrossEntropyLoss])
def test_mixed_precision_leaves_a_modules_weights_alone(kind):
    weight = torch.tensor([1e-8, 1.0003, 70000])
    module = kind(weight.clone(), smoothing_prior=weight.clone())
    torch.nn.Sequential(module).half().to(torch.bfloat16)
    assert torch.equal(module.weight, weight)
    assert torch.equal(module.smoothing_prior, weight)
    assert module.to("meta", torch.float16).weight.is_meta


@pytest.mark.parametrize("bad", [-3, 4, 5, 2**40])
def test_a_bad_target_gives_no_plausible_loss(loss, backend, bad):
    logits = rows(P, P)
    if backend.reads_values:
        with pytest.raises(ValueError, match=f"target {bad} at position 1 "):
            loss(logits, [0, bad])
    else:
        result = loss(logits, [0, bad])
        assert result.isnan()
        assert gradient_of(result, logits)[1].isnan().all()


def test_each_position_has_its_own_upstream_gradient(loss):
    logits = rows(P, P)
    gradient = gradient_of(loss(logits, [3, 3], reduction="none"), logits, upstream=torch.tensor([0.0, 3]))
    assert gradient.flatten().tolist() == near([0, 0, 0, 0, 0.3, 0.6, 0.9, -1.8])


def test_backward_twice_leaves_the_logits_alone(loss):
    logits = rows(P)
    result = loss(logits, [3])
    result.backward(retain_graph=True)
    result.backward()
    assert torch.equal(logits[0], P)
    assert logits.grad[0].tolist() == near([0.2, 0.4, 0.6, -1.2])


def test_temperature_comes_before_the_softmax(loss):
    logits = rows([0, math.log(9)])
    assert [loss(logits, [1], temperature=2).item() for _ in range(2)] == near([0.287682] * 2)


@pytest.mark.parametrize("weight", [None, torch.zeros(4)])
def test_nan_is_not_swallowed(loss, weight):
    logits = rows([0, 0, NAN, 0], [0, 0, NAN, 0])
    result = loss(logits, [0, 0], weight=weight)
    assert result.isnan()
    assert gradient_of(result, logits).isnan().all()


@pytest.mark.parametrize("planar", [False, True])
def test_nor_is_a_nan_among_log_probabilities(backend, planar):
    scores = rows([0, 0, NAN, 0], [0, 0, NAN, 0])
    given = scores.T.contiguous().T if planar else scores
    result = backend.cross_entropy(given, torch.tensor([0, 0]), input_kind="log_probs", weight=torch.zeros(4))
    assert result.isnan()
    assert gradient_of(result, scores).isnan().all()


@pytest.mark.parametrize("softcap", [None, 5])
def test_an_overflowed_logit_shows(loss, softcap):
    logits = rows([0, INF, 0], [0, INF, 0])
    result = loss(logits, [0, 0], softcap=softcap)
    assert result.isnan()
    assert gradient_of(result, logits).isnan().any()


@pytest.mark.parametrize("gamma", [0.5, 1, 2])
def test_the_focal_gradient_is_zero_at_certainty(loss, gamma):
    logits = rows([200, 0, 0], [200, 0, 0])
    result = loss(logits, [0, 0], focal_gamma=gamma, label_smoothing=0.1)
    assert result.item() == 0
    assert not gradient_of(result, logits).any()


def test_large_logits_lose_nothing(loss):
    logits = rows([1e6, 1e6 + 1], [-3e38, -3e38])
    expected = [math.log1p(math.e) - 0.1, math.log(2)]
    assert loss(logits, [0, 0], label_smoothing=0.2, reduction="none").tolist() == near(expected)


def test_the_cap_comes_before_the_temperature(loss):
    assert loss(rows([4, 1, -2], [4, 1, -2]), [1, 1], softcap=3, temperature=2).item() == near(1.262570)


def test_the_cap_does_not_revive_a_masked_class(loss):
    logits = rows([-2, -3, -4, -INF], [-2, -3, -4, -INF])
    result = loss(logits, [0, 0], softcap=1)
    assert result.item() == near(1.076627)
    gradient = gradient_of(result, logits)
    assert gradient[:, 3].tolist() == [0, 0]
    assert gradient.isfinite().all()


def test_a_negative_position_weight_is_an_error_where_it_counts(loss, backend):
    weight = torch.tensor([1.0, -100])
    assert loss(rows(P, P), [3, -100], position_weight=weight).item() == near(0.916291)
    if backend.reads_values:
        with pytest.raises(ValueError, match=r"position_weight must be at least 0, not -100\.0 at position 1"):
            loss(rows(P, P), [3, 3], position_weight=weight)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_targets_and_weights_may_be_reused_before_backward(backend, reduction):
    for source in (lambda logits: logits, as_projection):
        logits, target, weight = rows(P, P), torch.tensor([0, 3]), W.clone()
        options = {"weight": weight, "label_smoothing": 0.2, "convention": "torch", "reduction": reduction}
        first, second = (backend.cross_entropy(source(logits), target, **options) for _ in range(2))
        expected = gradient_of(first.sum(), logits)
        target.fill_(-100), weight.fill_(7)
        second *= 1  # as fairseq does to the loss of a dummy batch
        assert torch.equal(gradient_of(second.sum(), logits), expected)
