import math

import numpy as np
import pytest
import torch
from fairseq.utils import get_perplexity

from tests.support.commands import run
from xentw.utils import median_perplexity, perplexity
from xentw.utils.perplexity import median_from_histogram, perplexity_histogram


def through_histogram(nll, mask):
    return median_from_histogram(perplexity_histogram(nll, mask))


@pytest.mark.parametrize("bits", [0.0, 1.321928, 17.5, 5000.0])
def test_perplexity_matches_fairseq(bits):
    assert round(perplexity(bits, base=2), 2) == get_perplexity(bits)


def test_perplexity_takes_nats_and_never_overflows():
    assert perplexity(torch.tensor(2.5, requires_grad=True).log()) == pytest.approx(2.5)
    assert perplexity(5000, base=2) == perplexity(torch.tensor(5000.0)) == math.inf


@pytest.mark.parametrize("seed", range(30))
def test_median_against_numpy_and_within_one_percent_when_summed_over_batches(seed):
    generator = torch.Generator().manual_seed(seed)
    nll = torch.rand(seed + 2, 6, generator=generator) * (1 + seed)
    mask = torch.rand(nll.shape, generator=generator) < 0.4
    mask[0], mask[1] = True, False
    nll[~mask] = math.nan
    rows = zip(nll.double().numpy(), mask.numpy(), strict=True)
    expected = np.median([np.exp(row[kept].mean()) for row, kept in rows if kept.any()])
    assert median_perplexity(nll, mask) == pytest.approx(expected, rel=1e-5)

    histogram = sum(map(perplexity_histogram, nll.split(3), mask.split(3)))
    assert histogram.dtype == torch.int64
    assert histogram.sum() == mask.any(dim=1).sum()
    assert median_from_histogram(histogram.double()) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("median", [median_perplexity, through_histogram])
def test_extremes(median):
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


@pytest.mark.xla
def test_histogram_on_xla_compiles_once_and_stays_on_the_device():
    script = """
import torch, torch_xla, torch_xla.debug.metrics as metrics
from xentw.utils.perplexity import perplexity_histogram
batches = [(torch.rand(4, 8) * 9, torch.rand(4, 8) < share) for share in (1, 0.5, 0.1)]
results = []
for batch in batches:
    results.append(perplexity_histogram(*(tensor.to(torch_xla.device()) for tensor in batch)))
    torch_xla.sync()
assert not [name for name in metrics.counter_names() if name.startswith("aten::")]
assert metrics.metric_data("TransferFromDeviceTime") is None
assert all(torch.equal(result.cpu(), perplexity_histogram(*batch)) for result, batch in zip(results, batches))
print("compiles:", metrics.metric_data("CompileTime")[0])
"""
    assert "compiles: 1\n" in run("python", "-c", script).output
