"""A resumed run goes on as the unbroken one would have."""

import shutil

import pytest
import torch

from tests.support.comparing import assert_same_parameters, load_checkpoint
from tests.support.training import STOCK, binarise, train, write_corpus

# No gain is large enough for the schedule, and at this rate validation soon gets worse.
PLATEAU = "--batch-size 32 --lr 0.2 --lr-scheduler reduce_lr_on_plateau --lr-patience 1 --lr-threshold 0.9".split()
PLATEAU += "--lr-shrink 0.5 --max-epoch 6".split()
PATIENT = "--batch-size 64 --lr 0 --patience 2 --max-epoch 9".split()  # The first score is never beaten.


def test_the_plateau_schedule_resumes(data, tmp_path):
    whole = train(data, tmp_path / "whole", *PLATEAU, criterion=STOCK)
    assert len(set(whole.series("lr"))) > 1
    shutil.copy(tmp_path / "whole/checkpoint3.pt", tmp_path / "checkpoint_last.pt")
    assert train(data, tmp_path, *PLATEAU, criterion=STOCK).series("lr") == whole.series("lr")[6:]
    assert_same_parameters(tmp_path, tmp_path / "whole")


@pytest.fixture(scope="module")
def spent(data, tmp_path_factory):
    """The folder of a run that was broken after 2 updates, resumed, and ended by its patience."""
    save_dir = tmp_path_factory.mktemp("spent")
    train(data, save_dir, *PATIENT, "--max-epoch", 2, criterion=STOCK)
    return train(data, save_dir, *PATIENT, criterion=STOCK), save_dir


def test_patience_is_counted_through_a_resume_and_stays_spent(spent, data, tmp_path):
    resumed, save_dir = spent
    assert resumed.series("num_updates") == [3]
    again = train(data, shutil.copytree(save_dir, tmp_path / "run"), *PATIENT, criterion=STOCK)
    assert again.series("num_updates") == []
    assert "already reached its --patience" in again.output


def test_patience_follows_data_that_has_moved_but_not_to_a_second_corpus(data, tmp_path):
    first = shutil.copytree(data, tmp_path / "first")
    train(first, tmp_path, *PATIENT, criterion=STOCK)
    moved = first.rename(tmp_path / "moved")
    assert train(moved, tmp_path, *PATIENT, criterion=STOCK).series("num_updates") == []
    moved.rename(first)
    assert train(data, tmp_path, *PATIENT, criterion=STOCK).series("num_updates") == [4, 5, 6]


def test_a_second_stage_in_a_new_folder_has_patience_of_its_own(spent, data, tmp_path):
    second = ["--restore-file", spent[1] / "checkpoint_last.pt"]
    assert train(data, tmp_path, *PATIENT, *second, criterion=STOCK).series("num_updates") == [4, 5, 6]
    assert (tmp_path / "checkpoint_last.pt").exists()


@pytest.mark.slow
def test_a_second_stage_on_other_data_trains(spent, data, tmp_path):
    dictionaries = ["--srcdict", data / "dict.src.txt", "--tgtdict", data / "dict.tgt.txt"]
    other = binarise(write_corpus(tmp_path / "text", seed=1), tmp_path / "other", *dictionaries)
    second = ["--restore-file", spent[1] / "checkpoint_last.pt", "--reset-dataloader", "--reset-lr-scheduler"]
    assert train(other, tmp_path / "new", *PATIENT, *second).series("num_updates") == [4, 5, 6]
    assert (tmp_path / "new/checkpoint_best.pt").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--best-checkpoint-metric nll_loss",
        *(pytest.param(flags, marks=pytest.mark.slow) for flags in ("--reset-dataloader", "--train-subset test")),
    ],
)
def test_a_second_stage_in_the_same_folder_has_patience_of_its_own(spent, data, tmp_path, flags):
    save_dir = shutil.copytree(spent[1], tmp_path / "run")
    assert train(data, save_dir, *PATIENT, *flags.split(), criterion=STOCK).series("num_updates") == [4, 5, 6]


def test_a_second_stage_with_no_update_left_stops(spent, data, tmp_path):
    second = ["--restore-file", spent[1] / "checkpoint_last.pt", "--max-update", 3]
    result = train(data, tmp_path, *PATIENT, *second, check=False)
    assert result.returncode == 1
    assert "raise --max-update, or add --reset-optimizer" in result.output


def test_a_run_without_its_optimizer_keeps_its_count_gains_an_average_and_ends_once(data, tmp_path):
    flags = "--no-save-optimizer-state --lr-scheduler inverse_sqrt --warmup-updates 10 --warmup-init-lr 0".split()
    train(data, tmp_path, *flags, "--max-update", 2)
    start = load_checkpoint(tmp_path)["model"]["decoder.embed_tokens.weight"]

    flags += "--store-ema --ema-decay 1 --ema-fp32".split()
    resumed = train(data, tmp_path, *flags, "--max-update", 4)
    assert resumed.series("num_updates") == [3, 4]
    assert resumed.series("lr") == [0.003, 0.004]
    assert torch.equal(load_checkpoint(tmp_path)["extra_state"]["ema"]["decoder.embed_tokens.weight"], start)

    finished = (tmp_path / "checkpoint_last.pt").read_bytes()
    assert train(data, tmp_path, *flags, "--max-update", 4).series("num_updates") == []
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == finished
