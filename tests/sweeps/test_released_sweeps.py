"""The archive holds what commit bb3e450 left on each host after `xentw sweep` with `JOBS`, and `xentw report`.

The checkpoints are left out, and folder names in the logs are shortened.
"""

import shutil
import subprocess
from pathlib import Path

import hydra
import pytest

from tests.support.commands import run
from tests.support.sweeps import TINY_SWEEP, launch_folder, validations
from xentw.cli.main import main
from xentw.sweeps.runs import read_runs

WEIGHTS = ["+criterion.report_frequency_bands=true", "+criterion.class_weight_scheme=inverse_sqrt"]
JOBS = ["optimization.lr=[0.001],[0.01],[1e30]", *WEIGHTS]


@pytest.fixture
def released(tmp_path):
    subprocess.run(["tar", "-xzf", Path(__file__).with_name("sweeps-of-bb3e450.tar.gz"), "-C", tmp_path], check=True)
    return tmp_path


@pytest.mark.parametrize("host", ["fork", "official"])
def test_the_report_is_the_same_and_names_the_divergence(released, host, capsys, monkeypatch):
    monkeypatch.chdir(released / host)
    assert main(["report", "sweep"]) == 0
    cause = "it diverged: NaN detected in output of encoder.layers.0."
    then, now = Path("printed.txt").read_text().splitlines(), capsys.readouterr().out.splitlines()
    assert then.pop(5) == "Run 2 (failed): StopIteration: "
    assert now.pop(5).startswith(f"Run 2 (failed): {cause}")
    assert now == then
    for job in read_runs(Path("sweep"))[:2]:
        assert (len(job.intervals), len(job.epochs)) == (6, 3)
        rare = validations(Path("sweep", job.name), "nll_rare")
        assert [record["nll_rare"] for record in job.validations.values()] == rare
        assert f"<td>{rare[-1]:.2f}</td>" in Path("sweep/report.html").read_text(encoding="utf-8")


@pytest.mark.host
@pytest.mark.slow
def test_the_same_sweep_may_run_in_it_again_and_no_other(released, data):
    folder = launch_folder(released / "again", data)
    shutil.move(released / ("official" if hydra.__version__.startswith("1.0.") else "fork") / "sweep", folder)
    other = run("xentw", "sweep", *TINY_SWEEP, "optimization.lr=[0.5]", *WEIGHTS, cwd=folder, check=False)
    assert "(optimization.lr was [0.001], and is now [0.5])" in other.output
    run("xentw", "sweep", *TINY_SWEEP, *JOBS, cwd=folder, check=False)
    jobs = read_runs(folder / "sweep")
    assert len(validations(folder / "sweep/1")) == 6
    assert [(job.status, len(job.validations)) for job in jobs] == [("finished", 3), ("finished", 3), ("failed", 0)]
    assert "StopIteration" not in jobs[2].cause
