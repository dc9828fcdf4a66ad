import contextlib
import sqlite3

import pytest
import torch
import yaml

from tests.support.commands import run
from tests.support.sweeps import TINY_SWEEP, job_log, launch_folder, validations
from tests.support.training import STOCK
from xentw._compat.hydra import optuna_override

# The second job improves at every epoch, but never reaches the first job's best.
GOOD_THEN_SLOW = ["optimization.lr=[0.01],[0.001]", "checkpoint.patience=1"]


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = launch_folder(tmp_path_factory.mktemp("launch"), data)
    (folder / "weights.txt").write_text("t1 3\n")
    (folder / "prior.txt").write_text("t2 5\n")
    inputs = [
        "task.data=data-bin:data-bin",
        "+criterion.class_weights=weights.txt",
        "+criterion.smoothing_prior=prior.txt",
    ]
    run("fairseq-hydra-train", *TINY_SWEEP, *GOOD_THEN_SLOW, *inputs, cwd=folder)
    return folder


def load(job, name="checkpoint_best.pt"):
    return torch.load(job / "checkpoints" / name, weights_only=False)


@pytest.mark.host
def test_relative_inputs_are_found_from_the_launch_folder(folder):
    config = load(folder / "sweep/1")["cfg"]
    assert config["task"]["data"] == f"{folder}/data-bin:{folder}/data-bin"
    assert config["criterion"]["class_weights"] == str(folder / "weights.txt")
    assert config["criterion"]["smoothing_prior"] == str(folder / "prior.txt")


@pytest.mark.host
def test_a_job_worse_than_the_last_keeps_its_own_best_checkpoint(folder):
    first, second = (validations(folder / "sweep" / job) for job in "01")
    assert min(second) > min(first)
    assert load(folder / "sweep/1")["extra_state"]["best"] == min(second)


@pytest.mark.host
def test_each_job_has_its_own_patience(folder):
    assert len(validations(folder / "sweep/1")) == 3


@pytest.mark.slow
def test_a_job_starts_from_a_relative_checkpoint_and_keeps_keywords_and_paths_that_worked(folder):
    (folder / "unigram").write_text("not a prior")
    (folder / "continued").mkdir()
    (folder / "continued/weights.txt").write_text("t1 2\n")
    overrides = [
        "checkpoint.finetune_from_model=sweep/0/checkpoints/checkpoint_best.pt",
        "+criterion.smoothing_prior=unigram",
        "+criterion.class_weights=weights.txt",
        "optimization.max_epoch=1",
    ]
    run("fairseq-hydra-train", *TINY_SWEEP[:4], "hydra.run.dir=continued", *overrides, cwd=folder)
    criterion = load(folder / "continued")["cfg"]["criterion"]
    assert (criterion["smoothing_prior"], criterion["class_weights"]) == ("unigram", "weights.txt")
    assert validations(folder / "continued")[0] < validations(folder / "sweep/0")[0]


def optuna_search(**settings):
    options = [optuna_override(f"hydra.sweeper.{key}={value}") for key, value in settings.items()]
    return ["hydra/sweeper=optuna", *options]


@pytest.mark.host
def test_the_sweeper_gets_the_best_validation_even_between_saves(data, tmp_path):
    # The count of updates rises, so the first validation is the best, and only the last is saved.
    overrides = ["checkpoint.best_checkpoint_metric=num_updates", "checkpoint.save_interval=3"]
    search = [*optuna_search(n_trials=1), "criterion.label_smoothing=interval(0.0,0.2)"]
    run("fairseq-hydra-train", *TINY_SWEEP, *search, *overrides, cwd=launch_folder(tmp_path, data))
    assert validations(tmp_path / "sweep/0", "num_updates") == [4, 8, 12]
    assert yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"] == 4


@pytest.mark.host
@pytest.mark.parametrize("stored", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_jobs_without_a_score_are_failed_trials_and_none_wins(data, tmp_path, stored):
    storage = {"storage": "sqlite:///study.db", "study_name": "tiny"} if stored else {}
    crashes = ["common.suppress_crashes=true", "criterion.label_smoothing=interval(2.0,3.0)"]
    arguments = [*TINY_SWEEP, *optuna_search(n_trials=2, **storage), *crashes]
    result = run("fairseq-hydra-train", *arguments, cwd=launch_folder(tmp_path, data), check=False)
    assert (result.returncode, result.output.count("Crashed! ")) == (1, 2)
    assert "no job gave a score" in result.output
    assert not (tmp_path / "sweep/optimization_results.yaml").exists()
    if stored:
        with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as study:
            assert study.execute("select state from trials").fetchall() == [("FAIL",), ("FAIL",)]


@pytest.mark.slow
def test_the_command_run_as_a_module_is_repaired_too(data, tmp_path):
    arguments = [*TINY_SWEEP, *optuna_search(n_trials=1), "optimization.max_epoch=1"]  # with a relative task.data
    run("python", "-m", "fairseq_cli.hydra_train", *arguments, cwd=launch_folder(tmp_path, data))
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"]
    assert [best] == validations(tmp_path / "sweep/0")


@pytest.mark.host
@pytest.mark.slow
def test_a_crash_is_noted_in_the_log_of_its_job(data, tmp_path):
    folder = launch_folder(tmp_path, data)
    result = run("fairseq-hydra-train", *TINY_SWEEP, "+criterion.class_weights=absent.txt", cwd=folder, check=False)
    assert result.returncode == 1
    (line,) = [line for line in job_log(folder / "sweep/0").splitlines() if "Crashed! " in line]
    assert "absent.txt" in line
    assert "TypeError" not in result.output  # Hydra 1.0 raised its own while it printed the error.


@pytest.mark.slow
@pytest.mark.parametrize(("skipped", "epochs"), [("", 3), ("hydra_job_state", 1)])
def test_a_stock_job_has_its_own_patience_unless_the_repair_is_skipped(data, tmp_path, skipped, epochs):
    arguments = [*TINY_SWEEP, *GOOD_THEN_SLOW, f"criterion._name={STOCK}"]
    env = {"XENTW_SKIP_REPAIRS": skipped}
    run("fairseq-hydra-train", *arguments, cwd=launch_folder(tmp_path, data), env=env, fresh=bool(skipped))
    assert len(validations(tmp_path / "sweep/1")) == epochs
    assert ("each job has its own patience" in job_log(tmp_path / "sweep/1")) == (not skipped)
