"""Which settings change the meaning of a metric, on the criterions' real default configs."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY

from tests.support.training import CRITERION, STOCK
from xentw.checkpoints import best_checkpoint
from xentw.checkpoints.runs import Run


def run(name=CRITERION, metric="loss", maximize=False, digest="", task=None, dataset=None, **options):
    criterion = dataclasses.asdict(CRITERION_DATACLASS_REGISTRY[name]()) | {"_name": name, "sentence_avg": False}
    assert options.keys() <= criterion.keys()
    checkpoint = {"best_checkpoint_metric": metric, "maximize_best_checkpoint_metric": maximize}
    cfg = {"criterion": criterion | options, "checkpoint": checkpoint, "task": task, "dataset": dataset}
    return Run(CRITERION_REGISTRY[name].__name__, cfg, digest if "xent_w" in name else None, {})


# A change, and the metrics whose meaning it changes.
CHANGES = [
    ({"label_smoothing": 0.2}, "loss"),
    ({"smoothing_convention": "torch"}, "loss"),
    ({"focal_gamma": 2.0}, "loss"),
    ({"z_loss": 0.1}, "loss"),
    ({"normalize_by": "weights"}, "loss"),
    ({"sentence_avg": True}, "loss"),
    ({"class_weight_scheme": "inverse", "digest": "other"}, "loss"),
    ({"smoothing_prior": "unigram", "digest": "other"}, "loss"),
    ({"corpus_weights": "train=2"}, "loss"),
    ({"task": {"data_weights": "weights"}}, "loss"),
    ({"name": f"{CRITERION}_with_distillation"}, "loss"),
    ({"name": f"{CRITERION}_with_rdrop", "rdrop_alpha": 1.0}, "loss"),
    ({"loss_temperature": 2.0}, "loss nll_loss nll_rare"),
    ({"loss_softcap": 30.0}, "loss nll_loss nll_rare"),
    ({"class_counts": "dictionary"}, "nll_rare"),
    ({"ignore_prefix_size": 1}, "loss nll_loss nll_rare accuracy"),
    ({"dataset": {"valid_subset": "valid1"}}, "loss nll_loss nll_rare accuracy bleu"),
    ({"maximize": True}, "loss nll_loss nll_rare accuracy bleu"),
    ({"dataset": {"valid_subset": "valid,test"}}, ""),
    ({"loss_backend": "reference", "fuse_projection": "off", "report_accuracy": True}, ""),
    ({"name": f"{CRITERION}_with_alignment"}, ""),
]


@pytest.mark.parametrize(("change", "affected"), CHANGES, ids=[" ".join(change) for change, _ in CHANGES])
def test_what_changes_which_metric(change, affected):
    for metric in ("loss", "nll_loss", "nll_rare", "accuracy", "bleu"):
        before, now = run(metric=metric, label_smoothing=0.1), run(metric=metric, **{"label_smoothing": 0.1} | change)
        assert bool(best_checkpoint.changes(before, now)) == (metric in affected.split()), metric
        assert best_checkpoint.changes(now, before) == best_checkpoint.changes(before, now)
        assert best_checkpoint.changes(now, now) == []


def test_losses_that_agree_with_stock_compare_with_it():
    smoothed = functools.partial(run, label_smoothing=0.1)
    assert best_checkpoint.changes(run("cross_entropy"), run()) == []
    assert best_checkpoint.changes(run("sentence_prediction"), run("sentence_prediction_xent_w")) == []
    assert best_checkpoint.changes(smoothed(STOCK), smoothed(smoothing_convention="fairseq")) == []
    assert best_checkpoint.changes(smoothed(STOCK), smoothed()) == ["smoothing_convention"]
    assert best_checkpoint.changes(run(), run(metric="nll_loss")) == ["best_checkpoint_metric"]


@pytest.mark.parametrize("metric", ["loss", "ppl", "accuracy"])
@pytest.mark.parametrize("task", ["masked_lm", "translation"])
def test_a_released_masked_lm_run_divided_its_losses_by_more(task, metric):
    released, now = (run(metric=metric, task={"_name": task}) for _ in range(2))
    del released.cfg["criterion"]["class_counts"]
    assert bool(best_checkpoint.changes(released, now)) == (task == "masked_lm" and metric != "accuracy")


def test_a_moved_weights_file_is_no_change_but_an_edited_one_is():
    before = run(class_weights="a", digest="1")
    assert best_checkpoint.changes(before, run(class_weights="b", digest="1")) == []
    assert best_checkpoint.changes(before, run(class_weights="a", digest="2")) == ["class weights or smoothing prior"]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"class_weight_scheme": "inverse"}, "weighted"),
        ({"corpus_weights": "train=2"}, "weighted"),
        ({"task": {"data_weights": "weights"}}, "weighted"),
        ({"class_weights": "file", "metric": "nll_loss"}, None),
        ({"class_weights": "file", "dataset": {"disable_validation": True}}, None),
        ({"metric": "balanced_accuracy"}, "LOWEST balanced_accuracy"),
        ({"metric": "macro_f1"}, "LOWEST macro_f1"),
        ({"metric": "macro_f1", "maximize": True}, None),
        ({"metric": "ppl", "maximize": True}, "HIGHEST ppl"),
    ],
)
def test_a_metric_that_would_keep_the_wrong_checkpoint_gets_a_warning(caplog, settings, warning):
    best_checkpoint.check_metric(run(**settings))
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_setting_aside_twice_neither_repeats_nor_overwrites(tmp_path):
    options = SimpleNamespace(save_dir=str(tmp_path), no_save=False, best_checkpoint_metric="loss")
    trainer = SimpleNamespace(cfg=SimpleNamespace(checkpoint=options), checkpoint_suffix="")
    for content in ("first", "first", "second"):
        (tmp_path / "checkpoint_best.pt").write_text(content)
        best_checkpoint.set_aside(trainer, run(), ["z_loss"], is_resumed=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "checkpoint_best.pt": "second",
        "checkpoint_best.until_0.pt": "first",
        "checkpoint_best.until_0.2.pt": "second",
    }
