"""What the plans would cost on a GPU at real sizes, as counted, and that the count is true."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "scripts/benchmarks"), *sys.path]):
    from device_memory import LOSSES, MIB, PROBLEMS, Problem, count, in_parts, real_peak_mib

DENSE = [problem for problem in PROBLEMS if not problem.ignored_share]


def sizes(problem):
    """The numbers in the weight and in the hidden states, and the operations of one matmul."""
    return (
        problem.classes * problem.width,
        problem.rows * problem.width,
        2 * problem.rows * problem.classes * problem.width,
    )


@pytest.mark.parametrize("problem", DENSE, ids=str)
def test_fusing_is_never_worse(problem):
    vh, nh, matmul = sizes(problem)
    fused, unfused = count(LOSSES["fused"], problem), count(LOSSES["unfused"], problem)
    assert fused.peak <= min(1.02 * unfused.peak, 6 * vh + 6 * nh + 256 * MIB)
    assert fused.moved <= 1.3 * unfused.moved
    assert fused.operations == (4 if problem.dtype == torch.float16 else 3) * matmul
    assert fused.waits == (3 * matmul > 1e13)


@pytest.mark.parametrize("problem", DENSE, ids=str)
def test_recomputing_takes_the_gradients_and_a_block(problem):
    vh, nh, matmul = sizes(problem)
    found = count(LOSSES["recompute"], problem)
    assert found.peak <= 2 * vh + 2 * nh + 4 * nh + 256 * MIB
    assert found.operations == 4 * matmul


@pytest.mark.parametrize("name", ["fused", "recompute", "sampled"])
def test_ignored_rows_are_not_projected(name):
    whole, masked = Problem(8192, 128256, 4096), Problem(8192, 128256, 4096, ignored_share=0.7)
    found = count(LOSSES[name], masked)
    assert found.operations <= 0.35 * count(LOSSES[name], whole).operations
    assert found.waits == 1


def test_a_small_call_does_not_wait():
    assert count(LOSSES["fused"], Problem(256, 32768, 512)).waits == 0


def test_fifty_losses_on_one_head():
    problem = Problem(50 * 16, 32768, 256)
    assert (
        count(in_parts(LOSSES["fused"], 50), problem).peak <= 2 * count(in_parts(LOSSES["unfused"], 50), problem).peak
    )


def test_the_sampled_gradient_does_a_third_of_the_arithmetic():
    problem = Problem(8192, 128256, 4096)
    vh, nh, matmul = sizes(problem)
    found = count(LOSSES["sampled"], problem)
    assert found.operations <= 0.36 * 3 * matmul
    assert found.peak <= 2 * vh + 2 * nh + 400 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "recompute", "unfused"])
def test_the_count_agrees_with_a_real_peak(name):
    problem = Problem(2048, 65536, 32, torch.float32)
    assert count(LOSSES[name], problem).peak / MIB == pytest.approx(real_peak_mib(LOSSES[name], problem), rel=0.1)
