"""A run that diverges."""

import pytest

from tests.support.training import STOCK, train


@pytest.mark.parametrize(
    "flags", [["--fuse-projection", "on"], pytest.param(["--criterion", STOCK], marks=pytest.mark.slow)]
)
def test_a_diverged_run_ends_in_its_own_error(data, tmp_path, flags):
    result = train(data, tmp_path, *flags, "--optimizer", "sgd", "--lr", 1e30, "--max-update", 5, check=False)
    assert result.output.rstrip().endswith("FloatingPointError: gradients are Nan/Inf")
    assert "detected in output of" in result.output or (STOCK not in flags and "NaN failed" in result.output)
    assert "StopIteration" not in result.output
