"""The whole family under torch.compile, other tracers and XLA, against its own eager CPU results."""

from pathlib import Path

import pytest
import torch

import xentw
from tests.support.commands import run
from tests.support.family import FAMILY, inputs, results
from tests.support.oracle import assert_near

SLOW = pytest.mark.slow
QUICK = ("every option", "module", "saved teacher, fused", "token scores, fused")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check(function, compiler, rows=6, device="cpu"):
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    for found, expected in zip(results(compiled, inputs(rows, device)), results(function, inputs(rows)), strict=True):
        assert_near(found, expected, floor=1)


@pytest.mark.host
@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=SLOW) for name in FAMILY])
def test_fullgraph(name):
    check(FAMILY[name], "aot_eager")


@pytest.mark.host
def test_fullgraph_on_the_reference():
    check(lambda t: xentw.cross_entropy(t.logits, t.target, dim=-1, focal_gamma=2, backend="reference"), "aot_eager")


@pytest.mark.host
@pytest.mark.parametrize("name", [pytest.param("every option", marks=SLOW), "fused"])
def test_changing_shapes_stop_recompiling(name):
    # Importing torch-xla, as fairseq does where it is installed, turns dynamic shapes off.
    limit = "recompile_limit" if hasattr(torch._dynamo.config, "recompile_limit") else "cache_size_limit"
    with torch._dynamo.config.patch({limit: 2, "automatic_dynamic_shapes": True}):
        for rows in (3, 4, 5, 9):
            check(FAMILY[name], "aot_eager", rows)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor(device):
    check(lambda t: sum(FAMILY[name](t).sum() for name in ("every option", "spatial", "fused")), "inductor", 6, device)


@pytest.mark.host
def test_two_equal_calls_in_one_graph_draw_apart():
    def difference(t):
        first, second = (xentw.linear_cross_entropy(t.logits, t.matrix, t.target, gradient_samples=1) for _ in range(2))
        return first - second

    _, _, of_weight = results(torch.compile(difference, fullgraph=True, backend="aot_eager"), inputs(6))
    assert of_weight.abs().max() > 1e-3


def test_a_compiled_loss_still_checks_its_targets():
    loss = torch.compile(xentw.cross_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="target 7 "):
        loss(torch.zeros(2, 4), torch.tensor([0, 7]))


@SLOW
def test_the_first_call_may_be_a_compiled_one():
    code = "import torch, xentw; print(torch.compile(xentw.cross_entropy, fullgraph=True, backend='eager')"
    assert "tensor(1.3863)" in run("python", "-c", code + "(torch.zeros(2, 4), torch.tensor([0, 1])))").output


@pytest.mark.xla
def test_xla_needs_no_fallback_or_transfer():
    output = run("python", "-m", "tests.support.family_on_xla", cwd=Path(__file__).parents[2]).output
    assert output.count(" matches") == len(FAMILY)


@pytest.mark.xla
def test_xla_passes_over_the_logits_four_times_and_indexes_nothing():
    output = run("python", "-m", "tests.support.xla_graph", cwd=Path(__file__).parents[2]).output
    assert output.splitlines()[-1] == "reduce reduce reduce reduce"
