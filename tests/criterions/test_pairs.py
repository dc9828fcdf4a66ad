"""Distillation and R-Drop on two ranks, on XLA, and as their page and their configs show them."""

import pytest

from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.manual import commands_with
from tests.support.ranks import train_on_two_ranks
from tests.support.sweeps import SMALL_MODEL, launch_folder, validations
from tests.support.teachers import save_teacher
from tests.support.training import COMMON, TRANSFORMER, train, train_arguments

SGD = "--optimizer sgd --lr 0.2 --label-smoothing 0.1 --class-weight-scheme inverse_sqrt --report-accuracy".split()
TERMS = {"distillation": "distillation_loss", "rdrop": "rdrop_kl_loss"}
each_criterion = pytest.mark.parametrize("name", TERMS)


@pytest.fixture
def flags(name, data, tmp_path):
    if name == "rdrop":
        return [*SGD, "--criterion", "label_smoothed_xent_w_with_rdrop", "--dropout", "1e-12"]
    save_teacher(tmp_path / "teacher.pt", data, TRANSFORMER, "--share-decoder-input-output-embed")
    return [*SGD, "--criterion", "label_smoothed_xent_w_with_distillation", "--teacher", tmp_path / "teacher.pt"]


@each_criterion
def test_two_ranks_equal_one_with_twice_the_update_freq(data, tmp_path, name, flags):
    """Each rank draws its own dropout, so there is hardly any. An epoch of three batches ends with a dummy."""
    flags += ["--batch-size", 24, "--max-epoch", 2]
    one = train(data, tmp_path / "one", *flags, "--update-freq", 2)
    two = train_on_two_ranks(data, tmp_path / "two", *flags, "--ddp-backend", "pytorch_ddp")
    assert len(two.series(TERMS[name])) == 4
    assert_same_logs(logged(two), logged(one))
    assert two.series("valid_loss", "valid") == pytest.approx(one.series("valid_loss", "valid"), abs=0.0011)
    assert_same_parameters(tmp_path / "two", tmp_path / "one", atol=1e-5)


@pytest.mark.xla
@each_criterion
def test_xla_logs_what_the_cpu_logs(data, tmp_path, name, flags):
    on_cpu = train_arguments(data, tmp_path, *flags, "--max-update", 2, "--no-save")
    on_xla = ["--tpu" if argument == "--cpu" else argument for argument in on_cpu]
    expected = run("fairseq-train", *on_cpu)
    actual = run("fairseq-train", *on_xla)
    assert "on the lean backend" in actual.output
    assert len(actual.series(TERMS[name])) == 2
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(actual, tag), logged(expected, tag))


@pytest.mark.host
@pytest.mark.slow
@each_criterion
def test_the_commands_of_the_manual_run_with_a_tiny_model(data, tmp_path, name):
    launch_folder(tmp_path, data)
    (tmp_path / "big").mkdir()
    save_teacher(tmp_path / "big/checkpoint_best.pt", data, TRANSFORMER)
    tiny = [*TRANSFORMER, *COMMON, "--max-update", "1", "--dropout", "0.1"]
    by_flags, by_config, *_ = commands_with("teachers.md", name, tiny)
    assert run(*by_flags, cwd=tmp_path).series("xent_loss")[0] > 0
    run(*by_config, *SMALL_MODEL, "hydra.run.dir=job", cwd=tmp_path)
    first, second = validations(tmp_path / "job", "xent_loss")
    assert second < first
