"""Which metric picks the best checkpoint, and which way is better."""

import pytest
from fairseq.criterions import CRITERION_REGISTRY

from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.comparing import load_checkpoint
from tests.support.ranks import train_on_two_ranks
from tests.support.training import STOCK, train
from xentw import metrics

EPOCHS = "--batch-size 32 --max-epoch 3".split()
CONFIG = """\
common: {{cpu: true, log_format: json}}
task: {{_name: translation, data: {data}}}
dataset: {{batch_size: 8, num_workers: 0}}
criterion: {{_name: label_smoothed_xent_w, class_weight_scheme: inverse, report_accuracy: true}}
optimization: {{max_update: 1, lr: [0.01]}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: reduce_lr_on_plateau}}
checkpoint: {{save_dir: {save_dir}}}
model:
  _name: transformer
  encoder: {{layers: 1, embed_dim: 8, ffn_embed_dim: 8, attention_heads: 2}}
  decoder: {{layers: 1, embed_dim: 8, ffn_embed_dim: 8, attention_heads: 2, input_dim: 8, output_dim: 8}}
"""


def best_of(save_dir):
    return load_checkpoint(save_dir, "checkpoint_best.pt")["extra_state"]["val_loss"]


def test_the_names_of_the_criterions_tell_their_metrics():
    for name, criterion in CRITERION_REGISTRY.items():
        if criterion.__module__.startswith(("xentw.", "fairseq.")):
            assert metrics.default_metric(name) == getattr(criterion, "default_metric", "loss")


def test_with_weights_the_unweighted_loss_picks_and_nothing_warns(data, tmp_path):
    result = train(data, tmp_path, *EPOCHS, "--class-weight-scheme", "inverse")
    assert (
        best_of(tmp_path) == min(result.series("valid_nll_loss", "valid")) != min(result.series("valid_loss", "valid"))
    )
    assert "WARNING | xentw" not in result.output


@pytest.mark.slow
def test_the_classifier_keeps_its_highest_macro_f1(tmp_path):
    labelled = write_classification(tmp_path / "data", sizes=(("train", 80), ("valid", 20)))
    flags = [*EPOCHS, "--class-weight-scheme", "inverse"]
    result = train(labelled, tmp_path, *flags, criterion="sentence_prediction_xent_w", model=CLASSIFIER)
    assert best_of(tmp_path) == max(result.series("valid_macro_f1", "valid"))
    assert load_checkpoint(tmp_path)["cfg"]["checkpoint"]["maximize_best_checkpoint_metric"]


def test_accuracy_is_maximised_by_the_schedule_too(data, tmp_path):
    flags = "--report-accuracy --best-checkpoint-metric accuracy --lr-scheduler reduce_lr_on_plateau".split()
    scores = train(data, tmp_path, *EPOCHS, *flags, criterion=STOCK).series("valid_accuracy", "valid")
    assert best_of(tmp_path) == max(scores) > min(scores)
    assert load_checkpoint(tmp_path)["optimizer_history"][-1]["lr_scheduler_state"]["best"] == max(scores[:-1])


def test_a_metric_that_is_never_logged_stops_before_the_first_update(data, tmp_path):
    result = train(data, tmp_path, *EPOCHS, "--best-checkpoint-metric", "nll_rare", check=False)
    assert result.returncode == 1
    assert "Add --report-frequency-bands, or name one of loss, nll_loss, ppl" in result.output
    assert result.records("train_inner") == []


@pytest.mark.slow
def test_the_check_of_the_metric_leaves_the_run_as_it_was(data, tmp_path):
    flags = "--max-update 3 --dropout 0.3 --report-frequency-bands --num-workers 1 --no-save".split()
    checked = train(data, tmp_path, *flags, "--best-checkpoint-metric", "nll_rare")
    plain = train(data, tmp_path, *flags)
    assert checked.series("loss") == plain.series("loss")
    assert checked.series("valid_nll_rare", "valid") == plain.series("valid_nll_rare", "valid")


@pytest.mark.slow
def test_two_ranks_check_the_metric_together(data, tmp_path):
    flags = "--max-update 1 --report-accuracy --best-checkpoint-metric accuracy".split()
    assert train_on_two_ranks(data, tmp_path, *flags).series("valid_accuracy", "valid") == [best_of(tmp_path)]


@pytest.mark.xla
def test_the_metric_is_checked_on_xla(data, tmp_path):
    flags = "--tpu --max-update 1 --batch-size 12 --best-checkpoint-metric accuracy".split()
    assert "Add --report-accuracy" in train(data, tmp_path, *flags, check=False).output


@pytest.mark.parametrize(
    ("named", "metric", "is_maximized"),
    [
        pytest.param(None, "nll_loss", False, marks=pytest.mark.host),
        pytest.param("accuracy", "accuracy", True, marks=pytest.mark.slow),
    ],
)
def test_under_hydra(data, tmp_path, named, metric, is_maximized):
    (tmp_path / "run.yaml").write_text(CONFIG.format(data=data, save_dir=tmp_path))
    overrides = [] if named is None else [f"checkpoint.best_checkpoint_metric={named}"]
    run("fairseq-hydra-train", "--config-dir", tmp_path, "--config-name", "run", *overrides, cwd=tmp_path)
    cfg = load_checkpoint(tmp_path)["cfg"]
    assert cfg["checkpoint"]["best_checkpoint_metric"] == metric
    assert cfg["checkpoint"]["maximize_best_checkpoint_metric"] == is_maximized
    assert cfg["lr_scheduler"]["maximize_best_checkpoint_metric"] == is_maximized
