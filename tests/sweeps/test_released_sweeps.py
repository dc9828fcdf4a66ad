"""Sweeps that the releases left behind, in `tests/released/*/sweeps`: v1 is bb3e450, v2 ed1a202, and v3 f051cec.

Each archive is a launch folder on one host, with the release's `configs`, the data, and what `xentw report` printed.
`run.json` has the arguments of `xentw sweep`, and the validations of that release's unbroken sweep. Job 0 has diverged,
job 1 has finished, and job 2 was cut off after its first epoch. The paths of Python's own files are shortened.
"""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.sweeps import CONFIGS, validations
from xentw._compat.hydra import is_version_1_0
from xentw.cli.main import main
from xentw.repairs.hydra_jobs import settings
from xentw.sweeps.runs import read_runs

RELEASED = Path(__file__).parents[1] / "released"
pytestmark = pytest.mark.parametrize("version", ["v1", "v2", "v3"])


def unpack(version, folder, host=None):
    host = host or ("official" if is_version_1_0() else "fork")
    subprocess.run(["tar", "-xf", RELEASED / version / "sweeps" / f"{host}.tar.xz", "-C", folder], check=True)
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("host", ["fork", "official"])
def test_the_report_is_the_same_and_names_the_divergence(version, host, tmp_path, capsys, monkeypatch):
    unpack(version, tmp_path, host)
    monkeypatch.chdir(tmp_path)
    assert main(["report", "sweep"]) == 0
    then = Path("printed.txt").read_text().splitlines()
    now = capsys.readouterr().out.splitlines()
    assert then.pop(5).startswith("Run 0 (failed): ")  # v1 gave no cause.
    assert now.pop(5).startswith("Run 0 (failed): it diverged: NaN detected in output of encoder.layers.0.")
    assert now == then

    _, finished, cut_off = read_runs(Path("sweep"))
    assert (len(finished.intervals), len(finished.epochs), len(cut_off.epochs)) == (4, 3, 1)
    rare = validations(Path("sweep/1"), "nll_rare")
    assert [record["nll_rare"] for record in finished.validations.values()] == rare
    assert f"<td>{rare[-1]:.2f}</td>" in Path("sweep/report.html").read_text(encoding="utf-8")


@pytest.mark.host
@pytest.mark.slow
def test_its_own_command_resumes_it_to_the_releases_losses(version, tmp_path):
    stored = unpack(version, tmp_path)
    arguments = [*stored["arguments"], "dataset.num_workers=0"]
    if version == "v1":  # its upgrade step
        arguments.append("+criterion.class_counts=dictionary")
    if version == "v2":  # with today's configs in place of its own
        arguments = [CONFIGS if argument == "configs" else argument for argument in arguments]
    result = run("xentw", "sweep", *arguments, cwd=tmp_path, check=False)
    assert result.output.count("failed or gave no score") == 1, result.output[-3000:]
    assert [job.status for job in read_runs(tmp_path / "sweep")] == ["failed", "finished", "finished"]
    for job, unbroken in stored["unbroken"].items():
        for key, values in unbroken.items():
            assert validations(tmp_path / "sweep" / job, key) == pytest.approx(values, abs=0.0011)
        assert f"best nll_loss of this job: {min(validations(tmp_path / 'sweep' / job)):g}\n" in result.output


@pytest.mark.slow
def test_other_settings_may_not_run_in_it(version, tmp_path):
    arguments = unpack(version, tmp_path)["arguments"]
    other = run("xentw", "sweep", *arguments, "criterion.z_loss=0.5", cwd=tmp_path, check=False)
    assert "sweep/0 holds a job with other settings (criterion.z_loss was 0.0, and is now 0.5)" in other.output


@pytest.mark.host
def test_its_configs_still_load(version, tmp_path):
    from fairseq.dataclass.initialize import add_defaults
    from omegaconf import OmegaConf

    unpack(version, tmp_path)
    configs = [OmegaConf.load(path) for path in tmp_path.glob("configs/**/*.yaml")]
    with_criterion = [config for config in configs if "criterion" in list(config)]
    assert len(with_criterion) == {"v1": 3, "v2": 5, "v3": 4}[version]
    for config in with_criterion:
        add_defaults(config)  # It refuses a key that the criterion lacks.
        assert "sentence_avg" in list(config.criterion)


def test_only_a_job_of_the_first_release_goes_on_with_the_dictionarys_counts(version, tmp_path):
    from omegaconf import OmegaConf

    unpack(version, tmp_path)
    job = tmp_path / "sweep/1"
    old = OmegaConf.load(job / ".hydra/config.yaml")
    new = OmegaConf.merge(old, {"criterion": {"class_counts": "dictionary"}})
    settings.state_old_counts(old, new, job / "checkpoints/checkpoint_last.pt")
    changed = [change.split()[0] for change in settings.changes(old, new)]
    assert changed == ([] if version == "v1" else ["criterion.class_counts"])
