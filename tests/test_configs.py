import dataclasses

import pytest
import yaml

from tests.support.commands import run
from tests.support.sweeps import CONFIGS, SMALL_MODEL, job_log, launch_folder, validations


def composed(name):
    """What Hydra makes of the config. fairseq may log before its first key."""
    printed = run("fairseq-hydra-train", "--config-dir", CONFIGS, "--config-name", name, "--cfg", "job").output
    return yaml.safe_load(printed[printed.index("_name: null\n") :])


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "criterion"),
    [
        ("translation", "label_smoothed_xent_w"),
        ("language_model", "label_smoothed_xent_w"),
        ("distillation", "label_smoothed_xent_w_with_distillation"),
        ("rdrop", "label_smoothed_xent_w_with_rdrop"),
    ],
)
def test_a_config_lists_every_option_of_its_criterion(name, criterion):
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY

    config = composed(name)
    assert config["criterion"]["_name"] == criterion
    assert config["dataset"]["max_tokens"] == 4096
    fields = dataclasses.fields(CRITERION_DATACLASS_REGISTRY[criterion])
    assert set(config["criterion"]) == {field.name for field in fields if not str(field.default).startswith("${")}


@pytest.mark.host
def test_the_tpu_config_adds_to_the_translation_config():
    config = composed("translation_tpu")
    assert (config["common"]["tpu"], config["common"]["log_format"]) == (True, "json")
    assert (config["task"]["num_batch_buckets"], config["task"]["_name"]) == (4, "translation")
    assert config["distributed_training"]["distributed_world_size"] == 8


@pytest.mark.host
@pytest.mark.slow
def test_an_ensemble_of_teachers_is_found_from_the_launch_folder(data, tmp_path):
    launch_folder(tmp_path, data)
    common = ["--config-dir", "configs", *SMALL_MODEL]
    run("fairseq-hydra-train", "--config-name", "rdrop", *common, "hydra.run.dir=teacher", cwd=tmp_path)
    teachers = "criterion.teacher=teacher/checkpoints/checkpoint_best.pt:teacher/checkpoints/checkpoint_last.pt"
    run("fairseq-hydra-train", "--config-name", "distillation", *common, teachers, "hydra.run.dir=job", cwd=tmp_path)
    first, second = validations(tmp_path / "job")
    assert second < first


@pytest.mark.slow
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
