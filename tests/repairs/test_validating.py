"""`fairseq-validate`, with fairseq's default flags."""

import pytest
import torch

from tests.support.commands import run
from tests.support.comparing import load_checkpoint
from tests.support.training import CRITERION, STOCK, train

SWITCH = "in place of the checkpoint's"


def validate(data, checkpoint, *flags, **options):
    arguments = [data, "--path", checkpoint, "--cpu", "--batch-size", 8, "--log-format", "json", *flags]
    return run("fairseq-validate", *arguments, **options)


def scores(result):
    *_, last = result.records("valid")
    return last


def trained(data, folder, *flags, **choices):
    result = train(data, folder, "--label-smoothing", 0.1, "--max-update", 4, *flags, **choices)
    return scores(result), folder / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    return trained(data, tmp_path_factory.mktemp("stock"), criterion=STOCK)


@pytest.fixture(scope="module")
def weighted(data, tmp_path_factory):
    return trained(data, tmp_path_factory.mktemp("weighted"), "--class-weight-scheme", "inverse_sqrt")


def about(value):
    return pytest.approx(value, abs=0.0011)


@pytest.mark.host
def test_the_task_and_the_criterion_are_the_checkpoints_and_take_their_flags(weighted, data):
    in_training, checkpoint = weighted
    result = validate(data, checkpoint, "--report-accuracy", "-s", "src")
    assert scores(result)["valid_loss"] == about(in_training["valid_loss"])
    assert "valid_accuracy" in scores(result)
    assert SWITCH not in result.output


def test_a_stock_checkpoint_is_scored_by_bands_with_its_own_smoothing(stock, data):
    in_training, checkpoint = stock
    flags = ["--criterion", CRITERION, "--report-frequency-bands", "--smoothing-convention", "fairseq"]
    result = validate(data, checkpoint, *flags)
    assert scores(result)["valid_nll_rare"] > scores(result)["valid_nll_frequent"] > 0
    for key in ("valid_loss", "valid_nll_loss"):
        assert scores(result)[key] == about(in_training[key])
    assert result.output.count(SWITCH) == 1


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["cross_entropy", "plain_without_a_dataclass"])
def test_a_stock_criterion_scores_our_checkpoint(weighted, data, tmp_path, criterion):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/__init__.py").write_text(
        "from fairseq.criterions import cross_entropy, register_criterion\n"
        "@register_criterion('plain_without_a_dataclass')\n"
        "class Plain(cross_entropy.CrossEntropyCriterion): pass\n"
    )
    in_training, checkpoint = weighted
    flags = ["--task", "translation", "--criterion", criterion, "--user-dir", tmp_path / "own"]
    assert scores(validate(data, checkpoint, *flags))["valid_loss"] == about(in_training["valid_nll_loss"])


@pytest.mark.slow
def test_another_criterion_scores_the_distribution_that_was_trained(data, tmp_path):
    in_training, checkpoint = trained(data, tmp_path, "--loss-temperature", 2)
    result = validate(data, checkpoint, "--criterion", STOCK)
    assert scores(result)["valid_nll_loss"] == about(in_training["valid_nll_loss"])


@pytest.mark.slow
def test_a_flag_that_is_newer_than_the_checkpoint_counts(weighted, data, tmp_path):
    _, checkpoint = weighted
    state = load_checkpoint(checkpoint.parent)
    del state["cfg"]["criterion"]["report_accuracy"]
    torch.save(state, tmp_path / "older.pt")
    assert "valid_accuracy" in scores(validate(data, tmp_path / "older.pt", "--report-accuracy"))


@pytest.mark.slow
def test_a_task_needs_no_flag_repeated_that_training_required(data, tmp_path):
    task = "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt".split()
    in_training, checkpoint = trained(data, tmp_path, *task)
    assert scores(validate(data, checkpoint))["valid_loss"] == about(in_training["valid_loss"])


def test_a_missing_checkpoint_is_named(data, tmp_path):
    result = validate(data, tmp_path / "absent.pt", check=False)
    assert f"error: there is no checkpoint {tmp_path / 'absent.pt'}" in result.output
