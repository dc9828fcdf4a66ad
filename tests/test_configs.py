import dataclasses

import pytest
import torch
import yaml

from tests.support.commands import run
from tests.support.sweeps import CONFIGS, SMALL_MODEL, job_log, launch_folder, validations

GRID = [
    "--config-dir",
    "configs",
    "--config-name",
    "translation",
    "--multirun",
    "criterion.label_smoothing=0.0,0.1",
    "criterion.class_weight_scheme=inverse_sqrt,exponential",
]


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_config_lists_every_criterion_option(config):
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY

    listed = yaml.safe_load(config.read_text())["criterion"]
    fields = dataclasses.fields(CRITERION_DATACLASS_REGISTRY[listed["_name"]])
    assert set(listed) == {field.name for field in fields if not str(field.default).startswith("${")}


@pytest.mark.slow
def test_a_grid_trains_four_jobs_with_their_own_settings_and_checkpoints(data, tmp_path):
    run("fairseq-hydra-train", *GRID, *SMALL_MODEL, cwd=launch_folder(tmp_path, data))
    settings, losses = set(), set()
    for job in tmp_path.glob("multirun/*/*/[0-9]"):
        state = torch.load(job / "checkpoints/checkpoint_best.pt", weights_only=False)
        assert state["extra_state"]["best"] == min(validations(job))
        assert state["model"]["decoder.embed_tokens.weight"].shape[1] == 16
        settings.add((state["cfg"]["criterion"]["label_smoothing"], state["cfg"]["criterion"]["class_weight_scheme"]))
        losses.add(tuple(validations(job, "loss")))
    assert settings == {(smoothing, scheme) for smoothing in (0, 0.1) for scheme in ("inverse_sqrt", "exponential")}
    assert len(losses) == 4

    generated = run("fairseq-generate", data, "--path", job / "checkpoints/checkpoint_best.pt", "--max-len-b", 5)
    assert generated.output.count("\nH-") == 20
    run("xentw", "report", "multirun", cwd=tmp_path)
    assert f"<td>{validations(job, 'nll_rare')[-1]:.2f}</td>" in (tmp_path / "multirun/report.html").read_text()


@pytest.mark.slow
@pytest.mark.host
def test_the_language_model_learns(text, tmp_path):
    splits = [f"--{split}pref={text / split}.tgt" for split in ("train", "valid")]
    run("fairseq-preprocess", "--only-source", *splits, cwd=tmp_path)
    small = ["model.decoder_layers=1", "model.decoder_embed_dim=16", *SMALL_MODEL[-3:]]
    config = ["--config-dir", CONFIGS, "--config-name", "language_model", "hydra.run.dir=job"]
    run("fairseq-hydra-train", *config, *small, "criterion.class_weight_scheme=inverse_sqrt", cwd=tmp_path)
    first, second = validations(tmp_path / "job")
    assert second < first


@pytest.mark.xla
def test_the_tpu_config_matches_the_cpu_on_one_xla_device(data, tmp_path):
    launch_folder(tmp_path, data)
    config = ["--config-dir", "configs", "--config-name", "translation_tpu", *SMALL_MODEL, "model.dropout=0"]
    config += ["distributed_training.distributed_world_size=1", "task.num_batch_buckets=1", "common.log_interval=1"]
    config += ["criterion.class_weight_scheme=inverse_sqrt"]
    run("fairseq-hydra-train", *config, "hydra.run.dir=xla", cwd=tmp_path, fresh=True)
    run("fairseq-hydra-train", *config, "hydra.run.dir=cpu", "common.tpu=false", "common.cpu=true", cwd=tmp_path)
    assert "'tpu': True" in job_log(tmp_path / "xla")
    assert len(validations(tmp_path / "xla")) == 2
    assert validations(tmp_path / "xla") == pytest.approx(validations(tmp_path / "cpu"), abs=0.002)
    assert (tmp_path / "xla/checkpoints/checkpoint_best.pt").exists()
