import pytest
from omegaconf import OmegaConf

from tests.support.commands import run
from tests.support.sweeps import TINY_SWEEP, launch_folder, validations
from xentw.sweeps.resuming import changes

pytestmark = pytest.mark.host


def test_a_used_folder_takes_a_longer_run_and_refuses_other_settings(data, tmp_path):
    def sweep(*overrides):
        return run("xentw", "sweep", *TINY_SWEEP, *overrides, cwd=tmp_path, check=False)

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "sweep").rglob("*") if path.is_file()}

    launch_folder(tmp_path, data)
    assert "failed or gave no score" in sweep("criterion.label_smoothing=7").output  # This leaves nothing to protect.
    assert sweep("optimization.max_epoch=1").returncode == 0
    before = files()
    refused = sweep("optimization.max_epoch=1", "criterion.label_smoothing=0.3")
    assert refused.returncode == 1
    assert (
        "sweep/0 holds a job with other settings (criterion.label_smoothing was 0.1, and is now 0.3)" in refused.output
    )
    assert files() == before
    assert sweep("optimization.max_epoch=2").returncode == 0
    assert len(validations(tmp_path / "sweep/0")) == 2

    for checkpoint in tmp_path.rglob("*.pt"):
        checkpoint.unlink()
    assert "holds a job with other settings" in sweep("common.seed=2").output  # The scores are still there.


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
    ],
)
def test_what_counts_as_a_change(old, new, changed):
    configs = [OmegaConf.from_dotlist(["criterion._name=label_smoothed_xent_w", key]) for key in (old, new)]
    assert bool(list(changes(*configs))) == changed
