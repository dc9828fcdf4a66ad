"""Training is killed, or its disk is full, at each write of a checkpoint."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from fairseq.file_io import PathManager

from tests.support.comparing import assert_same_parameters, load_checkpoint
from tests.support.training import train

FLAGS = "--dropout 0.1 --max-update 6 --save-interval-updates 3".split()
FAILING_DISK = Path(__file__).parents[1] / "support/failing_disk"
WRITES = ["checkpoint_1_6.pt", "checkpoint_best.pt", "checkpoint_last.pt"]  # in their order, at the second save
EXIT_CODES = {"killed": -signal.SIGXFSZ, "killed at the rename": -signal.SIGKILL, "full": 1, "full at the rename": 1}


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("unbroken")
    train(data, save_dir, *FLAGS)
    assert updates_in(save_dir) == {"checkpoint_1_3.pt": 3} | dict.fromkeys(WRITES, 6)
    return save_dir


@pytest.fixture
def halfway(unbroken, tmp_path):
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        shutil.copy(unbroken / "checkpoint_1_3.pt", tmp_path / name)
    return tmp_path


def updates_in(save_dir):
    states = {file.name: load_checkpoint(save_dir, file.name) for file in save_dir.glob("*.pt")}
    return {name: state["optimizer_history"][-1]["num_updates"] for name, state in states.items()}


def train_with(fault, name, data, save_dir):
    env = {"FAULT": fault, "WRITE": WRITES.index(name) + 1}
    return train(data, save_dir, *FLAGS, "--user-dir", FAILING_DISK, env=env, check=False)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        pytest.param(fault, name, marks=() if (fault, name) == ("killed", "checkpoint_last.pt") else pytest.mark.slow)
        for fault in EXIT_CODES
        for name in WRITES
    ],
)
def test_no_checkpoint_is_lost_and_the_run_resumes(data, unbroken, halfway, fault, name):
    result = train_with(fault, name, data, halfway)
    assert result.returncode == EXIT_CODES[fault], result.output[-3000:]
    if fault.startswith("full"):
        assert f"{name} could not be written" in result.output.splitlines()[-1]
    assert len(list(halfway.glob(".xentw-draft-*"))) == (0 if fault.startswith("full") else 1)
    written = dict.fromkeys(WRITES[: WRITES.index(name)], 6)
    assert updates_in(halfway) == {"checkpoint_best.pt": 3, "checkpoint_last.pt": 3} | written
    assert (halfway / "checkpoint_last.pt").read_bytes() == (unbroken / "checkpoint_1_3.pt").read_bytes()
    if fault != "killed":  # The others leave the same files, or fewer.
        return

    assert train(data, halfway, *FLAGS).series("num_updates") == [4, 5, 6]
    assert updates_in(halfway) == dict.fromkeys(WRITES, 6)
    assert_same_parameters(halfway, unbroken)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint_1_6.pt",
        pytest.param("checkpoint_best.pt", marks=pytest.mark.slow),
    ],
)
def test_a_disk_that_is_full_for_a_moment_costs_nothing(data, unbroken, halfway, name):
    result = train_with("full for a moment", name, data, halfway)
    assert result.returncode == 0
    assert updates_in(halfway) == dict.fromkeys(WRITES, 6)
    assert_same_parameters(halfway, unbroken)


@pytest.mark.slow
def test_asking_for_asynchronous_writes_still_gives_best_and_last(data, unbroken, halfway):
    train(data, halfway, *FLAGS, "--write-checkpoints-asynchronously")
    assert updates_in(halfway) == dict.fromkeys(WRITES, 6)
    assert_same_parameters(halfway, unbroken)


def test_a_link_is_replaced_and_abandoned_drafts_go(tmp_path):
    for name in ("new.pt", "pretrained.pt", ".xentw-draft-old", ".xentw-draft-young"):
        (tmp_path / name).write_text(name)
    os.utime(tmp_path / ".xentw-draft-old", (0, 0))
    (tmp_path / "checkpoint_last.pt").symlink_to(tmp_path / "pretrained.pt")
    assert PathManager.copy(str(tmp_path / "new.pt"), str(tmp_path / "checkpoint_last.pt"), overwrite=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "new.pt": "new.pt",
        "pretrained.pt": "pretrained.pt",
        "checkpoint_last.pt": "new.pt",
        ".xentw-draft-young": ".xentw-draft-young",
    }
