"""Which settings change the meaning of a metric, on the criterions' real default configs."""

import dataclasses
import functools
import math
from types import SimpleNamespace

import pytest
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY

from tests.support.training import CRITERION, STOCK
from xentw.checkpoints import best_checkpoint
from xentw.checkpoints.format import PATIENCE_KEY, Record, upgrade
from xentw.checkpoints.runs import Run


def run(name=CRITERION, metric="loss", maximize=False, digest="", parts=(), record=(), **options):
    criterion = dataclasses.asdict(CRITERION_DATACLASS_REGISTRY[name]()) | {"_name": name}
    assert options.keys() <= criterion.keys()
    checkpoint = {"best_checkpoint_metric": metric, "maximize_best_checkpoint_metric": maximize}
    cfg = {"criterion": criterion | options, "checkpoint": checkpoint, **dict(parts)}
    stored = Record(weights_digest=digest if "xent_w" in name else None, **dict(record))
    return Run(criterion_class=CRITERION_REGISTRY[name].__name__, cfg=cfg, record=stored)


# A change, and the metrics whose meaning it changes.
CHANGES = [
    ({"label_smoothing": 0.2}, "loss"),
    ({"smoothing_convention": "torch"}, "loss"),
    ({"focal_gamma": 2.0}, "loss"),
    ({"z_loss": 0.1}, "loss"),
    ({"normalize_by": "weights"}, "loss"),
    ({"parts": {"optimization": {"sentence_avg": True}}}, "loss"),
    ({"class_weight_scheme": "inverse", "digest": "other"}, "loss"),
    ({"smoothing_prior": "unigram", "digest": "other"}, "loss"),
    ({"corpus_weights": "train=2"}, "loss"),
    ({"parts": {"task": {"data_weights": "weights"}}}, "loss"),
    ({"name": f"{CRITERION}_with_distillation", "teacher": "teacher.pt"}, "loss"),
    ({"name": f"{CRITERION}_with_ctc"}, "loss"),
    ({"name": f"{CRITERION}_with_rdrop", "rdrop_alpha": 1.0}, "loss"),
    ({"loss_temperature": 2.0}, "loss"),
    ({"loss_softcap": 30.0}, "loss"),
    ({"class_counts": "dictionary"}, "nll_rare"),
    ({"ignore_prefix_size": 1}, "loss nll_loss nll_rare accuracy"),
    ({"parts": {"dataset": {"valid_subset": "valid1"}}}, "loss nll_loss nll_rare accuracy bleu"),
    ({"maximize": True}, "loss nll_loss nll_rare accuracy bleu"),
    ({"parts": {"dataset": {"valid_subset": "valid,test"}, "task": {"data": "moved"}}}, ""),
    ({"class_counts": "data"}, ""),
    ({"loss_backend": "reference", "fuse_projection": "off", "report_accuracy": True}, ""),
    ({"recompute_logits": True, "gradient_samples": 16}, ""),
    ({"name": f"{CRITERION}_with_alignment"}, ""),
]


@pytest.mark.parametrize(("change", "affected"), CHANGES, ids=[str(change) for change, _ in CHANGES])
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


@pytest.mark.parametrize("name", [name for name in CRITERION_REGISTRY if "xent_w" in name])
def test_flags_that_are_newer_than_a_checkpoint_change_nothing_at_their_defaults(name):
    older = run(name)
    older.cfg["criterion"] = {"_name": name}
    assert best_checkpoint.changes(older, run(name)) == []


def test_an_option_that_falls_to_zero_is_a_change_but_a_moved_teacher_is_not():
    taught = functools.partial(run, f"{CRITERION}_with_distillation", teacher="teacher.pt")
    assert best_checkpoint.changes(taught(), taught(distillation_alpha=0.0)) == ["distillation_alpha"]
    assert best_checkpoint.changes(taught(), taught(teacher="moved.pt")) == []


@pytest.mark.parametrize(("maximizes", "worst"), [(False, math.inf), (True, -math.inf)])
def test_forgetting_leaves_no_score_and_any_new_one_beats_the_plateaus(maximizes, worst):
    extra_state = {"best": 2.0, "val_loss": 3.0, PATIENCE_KEY: {"best": 2.0, "num_runs": 1}}
    schedule = {"best": 2.0}
    assert best_checkpoint.forget(extra_state, schedule, maximizes=maximizes)
    assert extra_state == {"val_loss": None}
    assert schedule == {"best": worst}


@pytest.mark.parametrize(
    ("version", "settings", "affected"),
    [
        (1, {"parts": {"task": {"_name": "masked_lm"}}}, "loss ppl nll_rare accuracy_rare"),
        (2, {"parts": {"task": {"_name": "masked_lm"}}}, "nll_rare accuracy_rare"),
        (2, {"z_loss": 0.1, "class_weights": "file"}, "loss nll_rare accuracy_rare"),
        (2, {"z_loss": 0.1}, "nll_rare accuracy_rare"),
    ],
)
def test_scores_that_a_release_computed_otherwise_do_not_compare(version, settings, affected):
    for metric in ("loss", "ppl", "nll_rare", "accuracy", "accuracy_rare"):
        released, now = (run(metric=metric, class_counts="data", **settings) for _ in range(2))
        extra_state = {"xentw_weights_digest": ""} | ({"xentw_facts": {}} if version == 2 else {})
        state = {"cfg": released.cfg, "extra_state": extra_state}
        upgrade(state)
        released = dataclasses.replace(released, record=Record.of(state))
        assert bool(best_checkpoint.changes(released, now)) == (metric in affected.split()), metric


def test_validation_data_is_compared_by_the_digests_that_both_runs_state():
    def on(**digests):
        return run(metric="bleu", record={"validation": digests})

    assert best_checkpoint.changes(on(lengths="1", tokens="1"), on(lengths="1", tokens="2")) == ["the validation data"]
    assert best_checkpoint.changes(on(lengths="1"), on(lengths="2", tokens="2")) == ["the validation data"]
    assert best_checkpoint.changes(on(lengths="1"), on(lengths="1", tokens="2")) == []


def test_a_fact_of_training_alone_leaves_the_validation_loss_alone():
    before, now = (run(record={"facts": dict.fromkeys(["training data weights", "teacher"], each)}) for each in "ab")
    assert best_checkpoint.changes(before, now) == ["teacher"]


def test_a_moved_weights_file_is_no_change_but_an_edited_one_is():
    before = run(class_weights="a", digest="1")
    assert best_checkpoint.changes(before, run(class_weights="b", digest="1")) == []
    assert best_checkpoint.changes(before, run(class_weights="a", digest="2")) == ["class weights or smoothing prior"]


def test_setting_aside_twice_neither_repeats_nor_overwrites(tmp_path):
    options = SimpleNamespace(save_dir=str(tmp_path), no_save=False, best_checkpoint_metric="loss")
    for content in ("first", "first", "second"):
        (tmp_path / "checkpoint_best.pt").write_text(content)
        best_checkpoint.set_aside(options, "", 0)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "checkpoint_best.pt": "second",
        "checkpoint_best.until_0.pt": "first",
        "checkpoint_best.until_0.2.pt": "second",
    }
