"""Resuming under another criterion or other weights, through `fairseq-train`."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.classification import CLASSIFIER, write_classification
from tests.support.comparing import load_checkpoint
from tests.support.ranks import start_ranks, train_on_two_ranks
from tests.support.training import STOCK, binarise, train

SUPPORT = Path(__file__).parents[1] / "support"
FLAGS = "--label-smoothing 0.1 --dropout 0.1 --max-update 10 --save-interval-updates 5 --report-accuracy".split()
CHANGED = "weights or smoothing prior have changed"
RESTARTED = "the search for the best checkpoint starts again"


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("stock")
    return train(data, save_dir, *FLAGS, "--keep-best-checkpoints", 1, criterion=STOCK), save_dir


def best_of(save_dir):
    return load_checkpoint(save_dir, "checkpoint_best.pt")["extra_state"]["best"]


def test_stock_to_ours_and_back_equals_the_unbroken_run(stock, data, tmp_path):
    whole, save_dir = stock
    shutil.copy(save_dir / "checkpoint_1_5.pt", tmp_path / "checkpoint_last.pt")
    ours = train(data, tmp_path, *FLAGS, "--smoothing-convention", "fairseq", "--max-update", 7)
    back = train(data, tmp_path, *FLAGS, criterion=STOCK)
    assert ours.series("loss") + back.series("loss") == pytest.approx(whole.series("loss")[5:], abs=0.0011)
    assert back.series("train_loss", "train") == pytest.approx(whole.series("train_loss", "train"), abs=0.0011)
    assert {state["step"] for state in load_checkpoint(tmp_path)["last_optimizer_state"]["state"].values()} == {10}
    assert "valid_best_loss" in ours.records("valid")[0]
    assert RESTARTED not in ours.output + back.output


@pytest.mark.slow
def test_an_unrelated_criterions_checkpoint_is_still_refused(stock, data, tmp_path):
    state = load_checkpoint(stock[1])
    state["optimizer_history"][-1]["criterion_name"] = "CtcCriterion"
    torch.save(state, tmp_path / "checkpoint_last.pt")
    assert "Criterion does not match" in train(data, tmp_path, "--max-update", 11, check=False).output


@pytest.mark.parametrize("flags", [[], pytest.param(["--reset-optimizer", "--max-update", 1], marks=pytest.mark.slow)])
def test_a_loss_with_a_new_meaning_keeps_the_old_best_and_starts_again(stock, data, tmp_path, flags):
    save_dir = shutil.copytree(stock[1], tmp_path / "run")
    old = {file.name: file.read_bytes() for file in save_dir.glob("checkpoint?best*")}
    (tmp_path / "weights").write_text("</s> 100\nt0 100\n")
    weights = ["--class-weights", tmp_path / "weights", "--keep-best-checkpoints", 1]
    weights += ["--best-checkpoint-metric", "loss"]
    result = train(data, save_dir, *FLAGS, *weights, "--max-update", 11, *flags)

    assert len(old) == 2
    for name, content in old.items():
        assert (save_dir / name.replace(".pt", ".until_10.pt")).read_bytes() == content
    (score,) = result.series("valid_loss", "valid")
    assert best_of(save_dir) == score
    assert score > best_of(stock[1])
    assert len(list(save_dir.glob(f"checkpoint.best_loss_{score:.3f}?.pt"))) == 1
    assert result.output.count(RESTARTED) == 1
    assert "checkpoint_best.until_10.pt" in result.output


def test_other_validation_data_of_the_same_name_and_lengths_starts_the_search_again(text, data, tmp_path):
    dictionaries = ["--srcdict", data / "dict.src.txt", "--tgtdict", data / "dict.tgt.txt"]
    text, folder = shutil.copytree(text, tmp_path / "text"), shutil.copytree(data, tmp_path / "data")
    flags = "-s src -t tgt --max-update 8".split()
    train(folder, tmp_path, *flags)
    old = (tmp_path / "checkpoint_best.pt").read_bytes()

    (text / "valid.tgt").write_text(re.sub(r"t\d+", "t0", (text / "valid.tgt").read_text()))  # the easiest word
    binarise(text, folder, *dictionaries)
    assert "(changed: the validation data)" in train(folder, tmp_path, *flags, "--max-update", 9).output
    assert (tmp_path / "checkpoint_best.until_8.pt").read_bytes() == old


@pytest.mark.slow
def test_a_classifier_that_began_with_stock_keeps_the_lowest_loss_on_every_rank(tmp_path):
    labelled = write_classification(tmp_path / "data", sizes=(("train", 40), ("valid", 20)))
    flags = "--lr-scheduler reduce_lr_on_plateau --lr-patience 0 --lr-threshold 0 --batch-size 20 --lr 0.002".split()
    start = functools.partial(
        train_on_two_ranks, labelled, tmp_path, *flags, "--find-unused-parameters", model=CLASSIFIER
    )
    start("--max-epoch", 1, criterion="sentence_prediction")
    result = start("--max-epoch", 4, criterion="sentence_prediction_xent_w")
    losses = result.series("valid_loss", "valid")
    assert losses == sorted(losses, reverse=True)
    assert result.series("lr") == [0.002] * 3
    assert best_of(tmp_path) == losses[-1]


@pytest.mark.slow
@pytest.mark.host
def test_two_ranks_start_again_together_and_the_plateau_schedule_too(data, tmp_path):
    flags = "--lr-scheduler reduce_lr_on_plateau --lr-patience 0 --batch-size 32 --label-smoothing 0.1".split()
    train_on_two_ranks(data, tmp_path, *flags, "--max-epoch", 2, criterion=STOCK)
    old = (tmp_path / "checkpoint_best.pt").read_bytes()
    result = train_on_two_ranks(
        data, tmp_path, *flags, "--max-epoch", 4, "--z-loss", 1, "--best-checkpoint-metric", "loss"
    )
    assert result.series("lr") == [0.01, 0.01]
    assert best_of(tmp_path) == min(result.series("valid_loss", "valid"))
    assert [file.read_bytes() for file in tmp_path.glob("*until*")] == [old]


def test_a_fact_is_saved_and_a_change_of_it_noticed(data, tmp_path):
    def with_teacher(teacher, last):
        flags = ["--user-dir", SUPPORT / "with_a_fact", "--max-update", last, "--best-checkpoint-metric", "loss"]
        return train(data, tmp_path, *flags, criterion="with_a_fact", env={"TEACHER": teacher}).output

    with_teacher("a", 1)
    output = with_teacher("b", 2)
    assert "the teacher changed since" in output
    assert "(changed: teacher)" in output


@pytest.mark.slow
def test_changed_weights_are_named_on_a_resume_but_not_in_fine_tuning(data, tmp_path):
    flags = ["--max-update", 2, "--class-weight-scheme", "inverse"]
    train(data, tmp_path, "--max-update", 1)
    assert CHANGED in train(data, tmp_path, *flags, "--no-save").output
    tuned = train(data, tmp_path / "new", *flags, "--finetune-from-model", tmp_path / "checkpoint_last.pt").output
    assert CHANGED not in tuned
    assert RESTARTED not in tuned


@pytest.mark.parametrize(
    ("flag", "what"),
    [
        ("--class-weights", "class weights or smoothing prior"),
        pytest.param("--corpus-weights", "corpus weights", marks=pytest.mark.slow),
    ],
)
def test_ranks_with_other_weights_all_stop(data, tmp_path, flag, what):
    own_flags = []
    for weight in (2, 3):
        (tmp_path / f"weights{weight}").write_text(f"t1 {weight}\n")
        own_flags.append([flag, tmp_path / f"weights{weight}" if flag == "--class-weights" else f"train={weight}"])
    for process in start_ranks(data, tmp_path, "--max-update", 1, own_flags=own_flags):
        result = process.finish(check=False)
        assert f"the {what} of ranks [1] differ from those of rank 0" in result.output
        assert result.records("train_inner") == []
