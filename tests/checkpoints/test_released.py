"""Checkpoints that xentw 0.1.0 (v1), 0.2.0 (v2) and 0.3.0 (v3) wrote, on each fairseq."""

import json
import re
import shutil

import pytest
import torch
from fairseq import checkpoint_utils, tasks
from fairseq.dataclass.initialize import add_defaults
from omegaconf import OmegaConf

from tests.support.commands import run
from tests.support.comparing import assert_same_logs, load_checkpoint
from tests.support.released_runs import (
    HOST,
    NAMES,
    OTHER_HOST,
    RELEASED,
    later_log,
    lay_out,
    released_checkpoint,
    released_run,
)
from xentw.checkpoints import format
from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.checkpoints.format import Record
from xentw.checkpoints.loading import read_checkpoint, read_plain

RUNS = [(version, name) for version, names in NAMES.items() for name in names]
UPGRADE_STEPS = {("v1", "weighted"): ["--class-counts", "dictionary"], ("v2", "distilled"): ["--teacher-data", "data"]}


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("released"))


@pytest.fixture
def folder(layout, tmp_path):
    return shutil.copytree(layout, tmp_path / "copy")


def resume(folder, version, name, *flags, host=HOST, check=True):
    (folder / "run").mkdir(exist_ok=True)
    for file in ("run/checkpoint_last.pt", "run/checkpoint_best.pt"):
        shutil.copy(released_checkpoint(version, name, host), folder / file)
    shutil.copy(released_checkpoint(version, "plain", host), folder / "teacher.pt")
    return run("fairseq-train", *released_run(version, name, host)["arguments"], *flags, cwd=folder, check=check)


@pytest.mark.parametrize("host", [HOST, OTHER_HOST])
@pytest.mark.parametrize(("version", "name"), RUNS)
@pytest.mark.host
def test_it_opens_whole(layout, monkeypatch, version, name, host):
    monkeypatch.chdir(layout)
    path = released_checkpoint(version, name, host)
    upgraded, stored = read_plain(path), torch.load(path, weights_only=True)
    assert upgraded["extra_state"]["xentw"]["version"] == format.VERSION
    record = upgraded["extra_state"]["xentw"]
    if version == "v3":
        old = stored["extra_state"]["xentw"]
        assert old.pop("validation_data") == record["validation"].get("lengths")
        assert all(record[key] == old[key] for key in ("weights_digest", "facts", "dictionaries"))
    else:
        assert record["weights_digest"] == stored["extra_state"]["xentw_weights_digest"]
        assert record["facts"] == stored["extra_state"].get("xentw_facts", {})
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    for key, parameter in model.named_parameters():
        is_a_copy = key.endswith(("proj_weight", "proj_bias", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias"))
        assert is_a_copy or torch.equal(parameter, stored["model"][key])
    if name != "distilled":
        assert task.build_criterion(cfg.criterion).weights_digest == Record.of(upgraded).weights_digest


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(
            *each,
            marks=pytest.mark.host
            if each in [("v1", "weighted"), ("v2", "plain"), ("v3", "rdrop")]
            else pytest.mark.slow,
        )
        for each in RUNS
    ],
)
def test_it_resumes_to_that_releases_losses_and_keeps_its_best_score(folder, monkeypatch, version, name):
    result = resume(folder, version, name, *UPGRADE_STEPS.get((version, name), ()))
    for tag, expected in released_run(version, name)["log"].items():
        assert_same_logs(later_log(result)[tag], expected)
    assert "WARNING | xentw" not in result.output
    before = read_plain(released_checkpoint(version, name))
    options = before["cfg"]["checkpoint"]
    metric = options["best_checkpoint_metric"]
    best = max if options["maximize_best_checkpoint_metric"] else min
    first, *_ = result.records("valid")
    assert first[f"valid_best_{metric}"] == best(before["extra_state"]["best"], first[f"valid_{metric}"])
    assert not list(folder.glob("run/*until*"))

    monkeypatch.chdir(folder)
    state = read_checkpoint("run/checkpoint_last.pt")
    assert Record.of(state).dictionaries == dictionary_digests(tasks.setup_task(state["cfg"].task)) != {}


def test_a_run_on_the_dictionarys_counts_does_not_go_on_with_others_unasked(folder):
    result = resume(folder, "v1", "weighted", check=False)
    assert "pass --class-counts dictionary to go on with its weights" in result.output
    assert result.records("train_inner") == []


def test_flags_that_did_nothing_in_a_stored_run_are_turned_off():
    state = torch.load(released_checkpoint("v3", "plain"), weights_only=True)
    criterion = state["cfg"]["criterion"]
    criterion.update(label_smoothing=0.0, smoothing_prior="unigram", class_counts="dictionary")
    format.upgrade(state)
    assert (criterion["smoothing_prior"], criterion["class_counts"]) == (None, "data")


@pytest.mark.host
def test_the_other_fairseqs_transformer_resumes_with_its_optimizer(folder):
    """The two order their batches differently, so this run stands still, and must end as the checkpoint was."""
    frozen = {"lr": 0.0, "betas": (1 - 1e-12, 1 - 1e-12)}
    result = resume(folder, "v2", "plain", "--optimizer-overrides", frozen, "--max-update", 6, host=OTHER_HOST)
    before, after = read_plain(released_checkpoint("v2", "plain", OTHER_HOST)), load_checkpoint(folder / "run")
    assert result.series("valid_loss", "valid") == pytest.approx([before["extra_state"]["val_loss"]], abs=0.0011)

    old, new = (state["last_optimizer_state"]["state"] for state in (before, after))
    assert old.keys() != new.keys()
    for old_key, new_key in zip(sorted(old), sorted(new), strict=True):
        torch.testing.assert_close(new[new_key], old[old_key] | {"step": 6}, rtol=1e-5, atol=1e-10)


@pytest.mark.slow
def test_the_other_fairseqs_transformer_is_fine_tuned_generates_and_teaches(folder):
    other = released_checkpoint("v2", "plain", OTHER_HOST)
    arguments = [*released_run("v2", "plain")["arguments"], "--max-update", 1, "--no-save"]
    tuned = run("fairseq-train", *arguments, "--lr", 0, "--finetune-from-model", other, cwd=folder)
    stored = read_plain(other)["extra_state"]["val_loss"]
    assert tuned.series("valid_loss", "valid") == pytest.approx([stored], abs=0.0011)

    flags = ["--cpu", "--beam", 1, "--max-len-b", 3, "--num-workers", 0]
    assert run("fairseq-generate", "data", "--path", other, *flags, cwd=folder).output.count("\nH-") == 20

    teaching = ["--criterion", "label_smoothed_xent_w_with_distillation", "--teacher", other, "--teacher-data", "data"]
    assert run("fairseq-train", *arguments, *teaching, cwd=folder).series("num_updates") == [1]


@pytest.mark.host
def test_a_stored_hydra_config_may_list_retired_flags():
    stored = read_plain(released_checkpoint("v2", "classifier"))["cfg"]["criterion"]
    cfg = OmegaConf.create({"criterion": {**stored, "class_counts": "data", "corpus_weights": None}})
    add_defaults(cfg)
    assert cfg.criterion.class_weight_scheme == "inverse"


def test_the_fixtures_name_no_absolute_path():
    for path in RELEASED.glob("*/checkpoints/*/*.pt"):
        config = json.dumps(read_plain(path)["cfg"], default=vars)
        assert set(re.findall(r'"(/[^"]*)', config)) == {"/tmp/plasma"}, path  # fairseq's default of --plasma-path
