"""An old torch cannot compile a loss as one graph. With breaks allowed, every version must give the eager results."""

import pytest
import torch

from tests.support.family import FAMILY, inputs, results
from tests.support.oracle import assert_near


@pytest.mark.parametrize("name", [pytest.param("every option", marks=pytest.mark.slow), "fused"])
def test_compiling_with_breaks_allowed(name):
    torch.compiler.reset()
    compiled = torch.compile(FAMILY[name], backend="aot_eager")
    for found, expected in zip(results(compiled, inputs(6)), results(FAMILY[name], inputs(6)), strict=True):
        assert_near(found, expected, floor=1)
