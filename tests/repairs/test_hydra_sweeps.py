"""The guards of a `--multirun`, which `fairseq-hydra-train` and `xentw sweep` share."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from tests.support.commands import run
from tests.support.comparing import assert_same_parameters
from tests.support.sweeps import TINY_SWEEP, launch_folder, validations
from xentw.repairs.hydra_jobs.inputs import anchor, digests
from xentw.repairs.hydra_jobs.settings import changes

SUPPORT = Path(__file__).parents[1] / "support"
WEIGHTS = "+criterion.class_weights=weights.txt"
OWN_CRITERION = """
from fairseq.criterions import register_criterion
from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion

@register_criterion("mine", dataclass=LabelSmoothedXentWConfig)
class Mine(LabelSmoothedXentWCriterion):
    default_metric = "ppl"
"""


@pytest.fixture(scope="module")
def one_epoch(data, tmp_path_factory):
    folder = launch_folder(tmp_path_factory.mktemp("launch"), data)
    (folder / "weights.txt").write_text("t1 3\n")
    # This fails before it has anything to lose, so other settings may take its folder.
    assert sweep(folder, "criterion.label_smoothing=7", "checkpoint.best_checkpoint_metric=typo").returncode == 1
    assert sweep(folder, "optimization.max_epoch=1").returncode == 0
    return folder


@pytest.fixture
def folder(one_epoch, tmp_path):
    """A launch folder whose `sweep/0` has trained for one epoch."""
    return shutil.copytree(one_epoch, tmp_path / "launch")


def sweep(folder, *overrides, command=("fairseq-hydra-train",), **options):
    return run(*command, *TINY_SWEEP, WEIGHTS, *overrides, cwd=folder, check=False, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("sweep/*/**/*") if path.is_file()}


def test_a_job_that_counted_the_data_is_not_taken_for_one_of_the_first_release(folder):
    refused = sweep(folder, "+criterion.class_counts=dictionary", "+criterion.report_frequency_bands=true")
    assert "criterion.class_counts was None, and is now 'dictionary'" in refused.output


def test_a_folder_of_other_settings_is_refused_and_left_as_it_was(folder):
    before = contents(folder)
    refused = sweep(folder, "criterion.label_smoothing=0.3,0.4")
    assert refused.returncode == 1
    assert (
        "sweep/0 holds a job with other settings (criterion.label_smoothing was 0.1, and is now 0.3)" in refused.output
    )
    assert contents(folder) == before


@pytest.mark.slow
def test_scores_without_checkpoints_are_kept_too(folder):
    shutil.rmtree(folder / "sweep/0/checkpoints")
    assert "holds a job with other settings" in sweep(folder, "common.seed=2").output


@pytest.mark.host
def test_other_contents_under_the_same_paths_are_other_settings(folder):
    (folder / "weights.txt").write_text("t1 4\n")
    tokens = folder / "data-bin/train.src-tgt.tgt.bin"
    tokens.write_bytes(tokens.read_bytes()[2:4] + tokens.read_bytes()[:2] + tokens.read_bytes()[4:][::-1])
    result = sweep(folder)
    assert result.returncode == 1
    assert "(criterion.class_weights has other contents; task.data has other contents)" in result.output


@pytest.mark.slow
def test_the_same_contents_under_another_path_resume(folder):
    (folder / "data-bin").rename(folder / "moved")
    before = validations(folder / "sweep/0")
    assert sweep(folder, "task.data=moved", "optimization.max_epoch=2").returncode == 0
    assert validations(folder / "sweep/0")[:-1] == before


@pytest.mark.parametrize(
    ("edited", "key"),
    [
        ("data/label/train.bin", "task.data"),
        ("data/train1.bin", "task.data"),
        ("shard/train.bin", "task.data"),
        ("second.pt", "criterion.teacher"),
        ("start.pt", "checkpoint.finetune_from_model"),
        ("data/sweep/report.html", None),
        ("saved/resumed.pt", None),
        ("data/.DS_Store", None),
    ],
)
def test_a_digest_follows_each_input_and_no_output(tmp_path, monkeypatch, edited, key):
    monkeypatch.chdir(tmp_path)
    files = "data/label/train.bin shard/train.bin first.pt second.pt start.pt data/sweep/report.html saved/resumed.pt"
    for file in map(Path, files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("before")
    checkpoint = {"finetune_from_model": "start.pt", "restore_file": "saved/resumed.pt"}
    cfg = OmegaConf.create(
        {"task": {"data": "data:shard"}, "criterion": {"teacher": "first.pt:second.pt"}, "checkpoint": checkpoint}
    )
    before = digests(cfg, tmp_path / "data/sweep", tmp_path / "saved")
    Path(edited).write_text("edited")
    after = digests(cfg, tmp_path / "data/sweep", tmp_path / "saved")
    assert [name for name in after if after[name] != before[name]] == ([key] if key else [])


def test_a_jobs_own_checkpoints_do_not_stand_in_for_those_that_were_typed(tmp_path, monkeypatch):
    """fairseq's default --save-dir gives both the same name."""
    for place in (tmp_path, tmp_path / "job"):
        (place / "checkpoints").mkdir(parents=True)
        (place / "checkpoints/checkpoint_best.pt").touch()
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setattr(HydraConfig.instance(), "cfg", OmegaConf.create({"hydra": {"runtime": {"cwd": str(tmp_path)}}}))
    typed = "checkpoints/checkpoint_best.pt"
    cfg = OmegaConf.create({"criterion": {"teacher": typed}, "checkpoint": {"restore_file": typed}})
    anchor(cfg)
    assert cfg.criterion.teacher == str(tmp_path / typed)
    assert cfg.checkpoint.restore_file == typed


def test_a_run_that_misses_its_data_does_not_forget_the_contents(folder):
    (folder / "data-bin").rename(folder / "away")
    assert sweep(folder).returncode == 1
    (folder / "away").rename(folder / "data-bin")
    (folder / "data-bin/train1.src-tgt.tgt.bin").touch()
    assert "task.data has other contents" in sweep(folder).output


def test_a_checkpoint_of_another_job_is_not_resumed(folder):
    result = sweep(folder, "hydra.sweep.dir=other", f"checkpoint.save_dir={folder}/sweep/0/checkpoints")
    assert result.returncode == 1
    assert "would resume another job's checkpoint" in result.output


def test_jobs_cannot_share_a_save_dir_even_before_its_first_checkpoint(folder):
    """As when a launcher starts them at once. Here the first has failed."""
    jobs = ["hydra.sweep.dir=other", "criterion.label_smoothing=7,0.1", f"checkpoint.save_dir={folder}/shared"]
    result = sweep(folder, *jobs, command=["xentw", "sweep"])
    assert result.returncode == 1
    assert f"the jobs in {folder}/other/1 and {folder}/other/0 share {folder}/shared" in result.output
    assert not list(folder.glob("shared/*.pt"))


@pytest.mark.slow
def test_a_sweep_needs_the_folder_that_holds_its_settings(folder):
    assert "leave out hydra.output_subdir=null" in sweep(folder, "hydra.output_subdir=null").output


@pytest.mark.slow
def test_a_save_dir_may_be_told_apart_by_the_jobs_number(folder):
    save_dir = f"checkpoint.save_dir='{folder}/saved/${{hydra:job.num}}'"
    assert (
        sweep(folder, "hydra.sweep.dir=other", "common.seed=1,2", "optimization.max_epoch=1", save_dir).returncode == 0
    )
    assert sorted(path.parent.name for path in folder.glob("saved/*/checkpoint_last.pt")) == ["0", "1"]


@pytest.mark.slow
def test_a_criterion_of_ones_own_has_its_own_default_objective(folder):
    (folder / "mine").mkdir()
    (folder / "mine/__init__.py").write_text(OWN_CRITERION)
    own = ["common.user_dir=mine", "criterion._name=mine", "optimization.max_epoch=1"]
    result = sweep(folder, "hydra.sweep.dir=other", *own, command=["xentw", "sweep"])
    (perplexity,) = validations(folder / "other/0", "ppl")
    assert f"best ppl of this job: {perplexity:g}\n" in result.output


@pytest.mark.slow
def test_a_finished_job_is_not_trained_further(folder):
    """One job stops for its patience, and the other at its limit of updates."""
    jobs = ["hydra.sweep.dir=other", "optimization.lr=[0],[0.01]", "optimization.stop_min_lr=-1"]
    jobs += ["checkpoint.patience=1", "optimization.max_update=10"]
    scores = []
    for _ in range(2):
        assert sweep(folder, *jobs, command=["xentw", "sweep"]).returncode == 0
        scores.append([validations(folder / "other" / job) for job in "01"])
    first, second = scores
    assert [len(job) for job in first] == [2, 3]
    assert second == first


@pytest.mark.slow
def test_a_launcher_with_processes_of_its_own_has_the_guards_and_the_failures(folder):
    search_path = os.pathsep.join([str(SUPPORT / "launchers"), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": search_path, "XENTW_AUTOLOAD": 0}

    def spawning(*overrides):
        return sweep(folder, "hydra/launcher=spawning", *overrides, command=["xentw", "sweep"], env=env, fresh=True)

    assert "sweep/0 holds a job with other settings" in spawning("criterion.label_smoothing=0.3").output
    result = spawning("criterion.label_smoothing=0.1,7")
    assert result.returncode == 1
    assert [line for line in result.output.splitlines() if "failed or gave no score" in line] == [
        f"xentw sweep: the job in {folder}/sweep/1 failed or gave no score"
    ], result.output[-3000:]
    assert len(validations(folder / "sweep/0")) == 3
    noted = yaml.safe_load((folder / "sweep/1/.hydra/config.yaml").read_text())
    assert noted["checkpoint"]["best_checkpoint_metric"] == "nll_loss"


def fail_each_write(folder, *arguments):
    """Check that each write was cut short both ways, and left no stump in a job. Returns how many there were."""
    printed = run("python", SUPPORT / "failing_sweep.py", *arguments, cwd=folder).output
    *failures, last = [json.loads(line) for line in printed.splitlines() if line.startswith('{"status"')]
    assert last["status"] == 0
    assert [attempt["status"] for attempt in failures] == [-signal.SIGXFSZ, 1] * (len(failures) // 2)
    assert all(size > 1 for attempt in failures for name, size in attempt["sizes"].items() if name != "multirun.yaml")
    return len(failures) // 2


@pytest.mark.slow
def test_a_sweep_that_fails_at_each_write_resumes_to_the_unbroken_parameters(folder):
    assert sweep(folder, "hydra.sweep.dir=unbroken").returncode == 0
    assert fail_each_write(folder, "sweep", *TINY_SWEEP, WEIGHTS) == 5  # `multirun.yaml`, and four files in `.hydra`
    assert_same_parameters(folder / "sweep/0/checkpoints", folder / "unbroken/0/checkpoints")
    assert validations(folder / "sweep/0") == validations(folder / "unbroken/0")


@pytest.mark.slow
def test_a_report_that_fails_leaves_the_earlier_one(folder):
    run("xentw", "report", "sweep", cwd=folder)
    assert fail_each_write(folder, "report", "sweep") == 1


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("optimization.max_epoch=2", "optimization.max_epoch=3", False),
        ("optimization.max_epoch=2", "optimization.max_epoch=0", False),
        ("optimization.max_epoch=3", "optimization.max_epoch=2", True),
        ("optimization.max_epoch=0", "optimization.max_epoch=2", True),
        ("checkpoint.patience=-1", "checkpoint.patience=2", True),
        ("optimization.lr=[0.1]", "optimization.lr=[0.2]", True),
        ("common.log_interval=1", "common.log_interval=2", False),
        ("criterion.label_smoothing=0", "criterion.label_smoothing=0.0", False),
        ("criterion.label_smoothing=0", "criterion.normalize_by=tokens", False),
        ("criterion.z_loss=0.1", "criterion.normalize_by=tokens", True),
        ("criterion.no_longer_an_option=1", "criterion.z_loss=0", False),
        ("model.listed_by_no_schema=1", "criterion.z_loss=0", True),
        ("criterion.class_counts=data", "criterion.class_counts=null", False),
        ("criterion.class_counts=data", "criterion.class_counts=dictionary", True),
        ("checkpoint.best_checkpoint_metric=loss", "checkpoint.best_checkpoint_metric=nll_loss", True),
        ("checkpoint.maximize_best_checkpoint_metric=true", "checkpoint.maximize_best_checkpoint_metric=false", True),
    ],
)
def test_what_counts_as_a_change(old, new, changed):
    configs = [OmegaConf.from_dotlist(["criterion._name=label_smoothed_xent_w", key]) for key in (old, new)]
    assert bool(changes(*configs)) == changed
