import math

import numpy as np
import pytest
import torch
from fairseq import utils as fairseq_utils

from xentw import utils
from xentw.utils import median_perplexity, perplexity


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("onnx_trace", [False, True])
def test_matches_fairseq(name, dtype, onnx_trace):
    x = (10 * torch.randn(3, 5, 7, generator=torch.Generator().manual_seed(0))).to(dtype)
    for dim in (0, 1, -1):
        result = getattr(utils, name)(x, dim, onnx_trace)
        assert result.dtype == torch.float32
        assert torch.equal(result, getattr(fairseq_utils, name)(x, dim, onnx_trace))


def test_temperature_comes_before_the_softmax_and_leaves_the_input_alone():
    logits = torch.tensor([0, math.log(9)])
    for _ in range(2):
        assert -utils.log_softmax(logits, 0, temperature=2)[1] == pytest.approx(0.287682, abs=1e-6)


def test_a_small_temperature_does_not_overflow_fp16():
    assert utils.softmax(torch.tensor([900.0, 1000.0]).half(), 0, temperature=0.01).tolist() == [0, 1]


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match=f"temperature .* got {temperature}"):
        utils.softmax(torch.zeros(2), 0, temperature=temperature)


@pytest.mark.parametrize("bits", [0.0, 1.321928, 17.5, 5000.0])
def test_perplexity_matches_fairseq(bits):
    assert round(perplexity(bits, base=2), 2) == fairseq_utils.get_perplexity(bits)


def test_perplexity_takes_nats_and_never_overflows():
    assert perplexity(torch.tensor(2.5, requires_grad=True).log()) == pytest.approx(2.5)
    assert perplexity(5000, base=2) == perplexity(torch.tensor(5000.0)) == math.inf


@pytest.mark.parametrize("seed", range(30))
def test_median_against_numpy(seed):
    generator = torch.Generator().manual_seed(seed)
    nll = torch.rand(seed + 2, 6, generator=generator) * (1 + seed)
    mask = torch.rand(nll.shape, generator=generator) < 0.4
    mask[0], mask[1] = True, False
    nll[~mask] = math.nan
    rows = zip(nll.double().numpy(), mask.numpy(), strict=True)
    expected = np.median([np.exp(row[kept].mean()) for row, kept in rows if kept.any()])
    assert median_perplexity(nll, mask) == pytest.approx(expected, rel=1e-5)


def test_extremes_of_the_median():
    median = median_perplexity
    kept = torch.ones(3, 1, dtype=torch.bool)
    assert median(torch.tensor([[0.0], [0.0], [math.inf]]), kept) == pytest.approx(1, rel=0.01)
    assert median(torch.tensor([[0.0], [5000.0], [math.inf]]), kept) == math.inf
    assert math.isnan(median(torch.tensor([[0.0], [1.0], [math.nan]]), kept))
    assert math.isnan(median(torch.ones(3, 1), ~kept))
    assert math.isnan(median(torch.ones(0, 1), kept[:0]))
    long = torch.full((1, 10_000), 10.0, dtype=torch.float16)
    assert median(long, long > 0) == pytest.approx(math.exp(10), rel=0.01)
    with pytest.raises(ValueError, match=r"\[3, 2\].*\[3, 1\]"):
        median(torch.ones(3, 2), kept)
