import pytest

from xentw import metrics


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("accuracy balanced_accuracy accuracy_rare macro_f1 recall_spam f1_loss bleu chrf n_correct", True),
        ("loss nll_loss ppl median_ppl nll_rare nll_loss_bleu en-de:loss raw_wer ctc_loss", False),
        ("reward wps glossary", None),
    ],
)
def test_the_direction(names, expected):
    assert {metrics.higher_is_better(name) for name in names.split()} == {expected}


def test_a_maximised_loss_is_refused():
    with pytest.raises(ValueError, match="drop --maximize-best-checkpoint-metric"):
        metrics.is_maximized("ppl", True)


@pytest.mark.parametrize(
    ("setting", "affected"),
    [
        ("criterion.ctc_weight", "loss"),
        ("criterion.distillation_jsd_beta", "loss"),
        ("criterion.a_users_own_flag", "loss"),
        ("criterion.class_counts", "loss nll_rare"),
        ("criterion.ignore_prefix_size", "loss nll_loss nll_rare accuracy"),
        ("task.data", "loss nll_loss nll_rare accuracy bleu"),
        ("criterion.recompute_logits", ""),
        ("criterion.gradient_samples", ""),
        ("criterion.teacher_data", ""),
        ("optimization.lr", ""),
    ],
)
def test_what_a_setting_changes(setting, affected):
    names = ("loss", "nll_loss", "nll_rare", "accuracy", "bleu")
    assert [name for name in names if metrics.changes_meaning(name, setting)] == affected.split()
