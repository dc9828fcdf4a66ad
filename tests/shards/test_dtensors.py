"""DTensors on real gloo ranks, against one device in float64."""

import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import meshes
from tests.support.commands import run
from tests.support.ranks import call_on_ranks, free_port

SLOW = pytest.mark.slow


@pytest.mark.host
@pytest.mark.parametrize(
    ("shape", "seeds"),
    [
        ((2,), range(12)),
        pytest.param((2,), range(12, 40), marks=SLOW),
        pytest.param((3,), range(40, 55), marks=SLOW),
        pytest.param((2, 2), range(90, 105), marks=SLOW),
    ],
)
def test_random_problems_match_one_device(shape, seeds):
    assert set(call_on_ranks(partial(meshes.random_problems, shape, seeds), math.prod(shape))) == {len(seeds)}


@pytest.mark.host
def test_known_values():
    for found in call_on_ranks(meshes.known_values):
        assert found == pytest.approx([1.490190] * 2 + [15.388262] * 2 + [0.651914] * 2, abs=2e-6)


@SLOW
@pytest.mark.host
def test_the_other_entry_points():
    assert call_on_ranks(meshes.other_entry_points) == [6, 6]


@pytest.mark.host
def test_torchs_parallel_styles_get_every_gradient():
    assert call_on_ranks(meshes.under_tensor_parallelism) == [4 if torch.__version__ >= "2.10" else 3] * 2


@pytest.mark.host
def test_collectives_are_few_and_small():
    assert call_on_ranks(meshes.collectives)[0] == {
        "logits": [[8 * 60], []],
        "pair": [[19 * 60], []],
        "projection": [[8 * 20] * 3, [60 * 8]],
        "plain hidden states": [[10] + [8 * 20] * 3, [60 * 8]],
    }


def test_what_needs_whole_rows_raises_by_name():
    names = ["'jsd' cannot run over shards", "TopK teacher", "token_scores", "top_k", "classes are sharded", "copies"]
    for errors in call_on_ranks(meshes.refusals):
        assert [name in error for name, error in zip(names, errors, strict=True)] == [True] * 6


def test_shards_skip_ignored_rows():
    assert call_on_ranks(meshes.work_with_ignored_rows) == [3 * 6 * 15 * 4] * 2


@pytest.mark.host
@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=SLOW)])
def test_a_fault_on_one_rank_shows_on_all(shape):
    causes = {"target": "target 9", "shape": "shape (5,)", "weight": "4 classes, not 3", "negative": "at least 0"}
    for outcomes in call_on_ranks(partial(meshes.faults, shape), math.prod(shape)):
        assert len(outcomes) >= 60
        for (fault, backend, *layout), outcome in outcomes.items():
            if backend == "auto" and fault != "nan":
                assert causes[fault] in outcome, (fault, layout)
            else:
                assert outcome is True, (fault, backend, layout)


@pytest.mark.host
def test_ranks_that_disagree_raise_together():
    first, second = call_on_ranks(meshes.disagreements)
    assert all("the same on every rank" in error for error in first[:3] + second[:2])
    assert "hidden (3, 7)" in second[2]
    assert all("same targets" in errors[3] and "its DTensor says" in errors[4] for errors in (first, second))


@pytest.mark.host
def test_under_fsdp_the_gradient_is_right_or_the_call_raises():
    for outcomes in call_on_ranks(meshes.under_fsdp):
        refused = {key for key, outcome in outcomes.items() if outcome != "right"}
        assert refused == {("root, resharded", "outside"), ("own head", "model"), ("own head", "outside")}
        assert all("no vocabulary shard" in outcomes[key] for key in refused)


@SLOW
def test_the_manuals_script_gives_the_loss_of_one_device(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    (tmp_path / "train.py").write_text(re.search(r"```py\n(# train.py\n.*?)```", page, re.DOTALL)[1])
    ranks = re.search(r"^torchrun --nproc-per-node (\d) train.py$", page, re.MULTILINE)[1]
    output = run("torchrun", "--nproc-per-node", ranks, "--master-port", free_port(), "train.py", cwd=tmp_path).output
    torch.manual_seed(0)
    hidden, weight, target = torch.randn(12, 16), torch.randn(101, 16), torch.randint(101, (12,))
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, target, label_smoothing=0.1).item()
    assert [float(loss) for loss in re.findall(r"loss ?(\d+\.\d{4})", output)][:1] == pytest.approx(
        [expected], abs=2e-4
    )
