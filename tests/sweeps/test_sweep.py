import os
import subprocess
import sysconfig

import pytest
import torch
import yaml

from tests.support.commands import run
from tests.support.sweeps import SMALL_MODEL, TINY_SWEEP, launch_folder, validations
from tests.support.training import STOCK
from xentw._compat.hydra import is_version_1_0


@pytest.fixture
def folder(data, tmp_path):
    return launch_folder(tmp_path, data)


def optuna_result(folder):
    return yaml.safe_load((folder / "sweep/optimization_results.yaml").read_text())


def optuna(trials):
    return ["hydra/sweeper=optuna", f"hydra.sweeper.n_trials={trials}", "hydra.sweeper.sampler.seed=1"]


SMOOTHINGS = "criterion.label_smoothing=interval(0.0,0.9)"


@pytest.mark.host
@pytest.mark.slow
def test_optuna_and_the_report_agree_on_the_run_with_the_least_nll(folder):
    run("xentw", "sweep", *TINY_SWEEP, *optuna(4), SMOOTHINGS, cwd=folder)
    scores = [min(validations(folder / "sweep" / job)) for job in "0123"]
    assert len(set(scores)) == 4
    assert optuna_result(folder)["best_value"] == min(scores)
    assert f"Best run: {scores.index(min(scores))}," in run("xentw", "report", "sweep", cwd=folder).output


@pytest.mark.host
def test_a_failed_job_is_named_and_the_rest_still_run(folder):
    result = run("xentw", "sweep", *TINY_SWEEP, "criterion.label_smoothing=7,0.1", cwd=folder, check=False)
    assert result.returncode == 1
    assert f"the job in {folder}/sweep/0 failed" in result.output
    rows = [line.split()[:3] for line in run("xentw", "report", "sweep", cwd=folder).output.splitlines()]
    assert rows[1:3] == [["1", "1", "finished"], ["-", "0", "failed"]]


ACCURACY = ["+criterion.report_accuracy=true", "checkpoint.best_checkpoint_metric=accuracy"]


@pytest.mark.host
@pytest.mark.slow
def test_a_search_for_accuracy_seeks_and_keeps_the_highest(folder):
    run("xentw", "sweep", *TINY_SWEEP, *optuna(2), "dataset.batch_size=int(interval(2,16))", *ACCURACY, cwd=folder)
    scores = [validations(folder / "sweep" / job, "accuracy") for job in "01"]
    assert len(set(map(max, scores))) == 2
    assert optuna_result(folder)["best_value"] == max(map(max, scores))
    for job, accuracies in zip("01", scores, strict=True):
        best = torch.load(folder / "sweep" / job / "checkpoints/checkpoint_best.pt", weights_only=False)
        assert best["extra_state"]["val_loss"] == max(accuracies)


@pytest.mark.host
@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra.sweeper.direction=maximize"], "direction is maximize, but a lower nll_loss is better"),
        (["hydra.sweeper.direction=minimize", *ACCURACY], "direction is minimize, but a higher accuracy is better"),
        (["checkpoint.maximize_best_checkpoint_metric=true"], "nll_loss"),
        (["checkpoint.best_checkpoint_metric=choice(loss,ppl)"], "the search would minimize nll_loss, but this job"),
    ],
)
def test_a_search_for_the_wrong_thing_is_refused(folder, overrides, message):
    result = run("xentw", "sweep", *TINY_SWEEP, *optuna(2), SMOOTHINGS, *overrides, cwd=folder, check=False)
    assert result.returncode == 1
    assert message in result.output.partition("xentw: error: ")[2]
    assert not list(folder.rglob("*.pt"))


@pytest.mark.slow
def test_fairseqs_own_smoothing_is_searched_by_nll_loss_too(folder):
    run("xentw", "sweep", *TINY_SWEEP, *optuna(1), SMOOTHINGS, f"criterion._name={STOCK}", cwd=folder)
    assert optuna_result(folder)["best_value"] == min(validations(folder / "sweep/0"))


@pytest.mark.slow
def test_the_score_comes_back_from_spawned_ranks(folder):
    # fairseq spawns as many ranks as there are GPUs.
    script = "import sys, torch; torch.cuda.device_count = lambda: 2; from xentw.cli.main import main; sys.exit(main())"
    ranks = [f"distributed_training.{key}" for key in ("distributed_world_size=2", "distributed_backend=gloo")]
    no_hook = {"XENTW_AUTOLOAD": 0}
    result = run("python", "-c", script, "sweep", *TINY_SWEEP, *optuna(1), SMOOTHINGS, *ranks, cwd=folder, env=no_hook)
    assert "training on 2 devices" in result.output
    assert optuna_result(folder)["best_value"] == min(validations(folder / "sweep/0"))


@pytest.mark.slow
@pytest.mark.parametrize(("example", "overrides"), [("grid", []), ("optuna", ["hydra.sweeper.n_trials=4"])])
def test_the_example_sweeps_run(folder, example, overrides):
    command = [f"configs/sweeps/{example}.sh", *SMALL_MODEL[:-2], "optimization.max_epoch=1", "dataset.num_workers=0"]
    command += ["hydra.sweep.dir=sweep", *overrides]
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, check=True)
    assert len({tuple(validations(folder / "sweep" / job, "loss")) for job in "0123"}) == 4


@pytest.mark.host
def test_an_unknown_config_name_lists_the_known_ones(folder):
    result = run("xentw", "sweep", "--config-dir", "configs", "--config-name", "translaton", cwd=folder, check=False)
    assert result.returncode == 1
    known = ", ".join(sorted(path.stem for path in (folder / "configs").glob("*.yaml")))
    assert "translation" in known
    assert f"no config is named 'translaton'; those in --config-dir are: {known}\n" in result.output
    assert not list(folder.rglob(".hydra"))


PLACES = ["--config-dir conf --config-name tiny.yaml", "--config-name config"]
if not is_version_1_0():  # That looks for the path inside fairseq.
    PLACES.append("--config-path {folder}/conf --config-name tiny")


@pytest.mark.host
@pytest.mark.parametrize("place", PLACES)
def test_a_config_is_found_wherever_hydra_finds_it(folder, place):
    output = run("xentw", "sweep", *place.format(folder=folder).split(), "--cfg", "job", cwd=folder).output
    assert ("label_smoothed_xent_w" in output) == ("tiny" in place)
