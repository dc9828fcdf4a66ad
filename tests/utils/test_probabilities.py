import math

import pytest
import torch
from fairseq import utils as fairseq_utils

from xentw import utils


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
