"""Train, resume and generate in one process each, with and without xentw."""

import re
import shutil
from pathlib import Path

import pytest

import xentw.plugin  # noqa: F401
from tests.support.commands import run
from tests.support.comparing import assert_same_parameters, logged
from tests.support.training import STOCK, train
from xentw.repairs.patching import REPAIRS

FLAGS = "--label-smoothing 0.1 --dropout 0.1 --max-update 20 --save-interval-updates 5".split()
WEIGHTS = "--class-weight-scheme inverse_sqrt".split()
# fairseq's own, where the shared flags have others. Validation then ends with a batch of 4.
DEFAULTS = "--required-batch-size-multiple 8 --num-workers 1".split()
CHANGED = "weights or smoothing prior have changed"
WITHOUT_XENTW = {"XENTW_AUTOLOAD": 0}


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("unbroken")
    return train(data, save_dir, *FLAGS, *WEIGHTS, *DEFAULTS, cwd=save_dir), save_dir


def translations(result):
    return dict(re.findall(r"^H-(\d+)\t\S+\t(.*)$", result.output, re.MULTILINE))


def generation(data, save_dir):
    flags = "--cpu --batch-size 8 --beam 2 --max-len-b 9".split()
    return [data, "--path", save_dir / "checkpoint_last.pt", *flags]


@pytest.mark.host
def test_the_literal_command_trains_and_validates_on_every_sentence(unbroken):
    result, _ = unbroken
    losses = result.series("valid_loss", "valid")
    assert losses[-1] < losses[0] - 0.3
    assert set(result.series("valid_bsz", "valid")) == {6}  # Batches of 8 and 4.
    logs_it = REPAIRS["last_batch"].is_active
    assert result.output.count("the last, smaller batch is kept (XENTW_SKIP_REPAIRS=last_batch") == logs_it


@pytest.mark.parametrize(
    ("checkpoint", "updates"), [pytest.param("checkpoint1.pt", 8, marks=pytest.mark.slow), ("checkpoint_2_10.pt", 10)]
)
@pytest.mark.host
def test_resuming_equals_the_unbroken_run(unbroken, data, tmp_path, checkpoint, updates):
    whole, save_dir = unbroken
    shutil.copy(save_dir / checkpoint, tmp_path / "checkpoint_last.pt")
    resumed = train(data, tmp_path, *FLAGS, *WEIGHTS, *DEFAULTS)
    assert logged(resumed) == logged(whole)[updates:]
    assert logged(resumed, "train")[-2:] == logged(whole, "train")[-2:]
    assert CHANGED not in resumed.output
    assert_same_parameters(tmp_path, save_dir)


@pytest.mark.slow
def test_generate_translates_every_sentence_with_and_without_xentw(unbroken, data):
    _, save_dir = unbroken
    with_xentw = translations(run("fairseq-generate", *generation(data, save_dir)))
    assert len(with_xentw) == 20

    # The script of docs/troubleshooting.md, in a process where importing xentw fails.
    script = save_dir / "generate.py"
    script.write_text("import sys; sys.modules['xentw'] = None\n" + manual_script())
    without = run("python", script, *generation(data, save_dir), "--required-batch-size-multiple", 1, env=WITHOUT_XENTW)
    assert translations(without) == with_xentw


def manual_script():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text(encoding="utf-8")
    return re.search(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.host
def test_length_buckets_work(data, tmp_path):
    result = train(data, tmp_path, "--num-batch-buckets", 2, "--max-tokens", 64, "--max-epoch", 1, "--no-save")
    assert sum(result.series("bsz")) == 64


@pytest.mark.slow
def test_skipping_the_repairs_gives_fairseqs_own_numbers(data, tmp_path):
    # Six batches of 10 and one of 4, which the fork drops.
    flags = [*FLAGS, "--max-update", 8, "--batch-size", 10, "--required-batch-size-multiple", 5]
    skipped = train(data, tmp_path / "skipped", *flags, criterion=STOCK, fresh=True, env={"XENTW_SKIP_REPAIRS": "all"})
    absent = train(data, tmp_path / "absent", *flags, criterion=STOCK, fresh=True, env=WITHOUT_XENTW)
    for tag in ("train_inner", "train", "valid"):
        assert logged(skipped, tag) == logged(absent, tag) != []
    assert_same_parameters(tmp_path / "skipped", tmp_path / "absent")
    assert "repairing fairseq" not in skipped.output
