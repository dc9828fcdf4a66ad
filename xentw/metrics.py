"""What a validation metric's name tells: which way is better, and which settings change its meaning.

Resuming, sweeps and reports all ask here. Settings are named as Hydra names them, such as `criterion.z_loss`.
"""

import re

# The value of `checkpoint.best_checkpoint_metric` in a Hydra config that names none. Training puts the criterion's own
# metric in its place.
UNNAMED = "auto"

_FALLING_WORDS = {"loss", "nll", "ppl", "wer", "uer", "cer", "mse"}
_RISING_WORDS = {"accuracy", "acc", "correct", "f1", "precision", "recall", "auc", "mcc", "pearson", "spearman"}
_RISING_WORDS |= {"bleu", "sacrebleu", "chrf"}
_BANDS = ("_rare", "_middle", "_frequent")

_WHAT_IS_SCORED = {"task.data", "task.source_lang", "task.target_lang", "dataset.valid_subset"}
_LOSS_SETTINGS_OUTSIDE_THE_CRITERION = {"task.data_weights", "task.data_weights_type", "optimization.sentence_avg"}
# Any other key of a criterion is taken to change its loss, so that a new option is safe by default.
_NEUTRAL_CRITERION_KEYS = {
    "loss_backend",
    "fuse_projection",
    "recompute_logits",
    "gradient_samples",
    "teacher_data",
    "alignment_lambda",  # The logged loss leaves out the alignment term.
    "classification_head_name",
    "regression_target",
}


def higher_is_better(metric: str) -> bool | None:
    """Whether a higher value of `metric` means a better model. None where its name does not tell.

    The first word that tells decides, since the name of a label or a corpus may follow it.

    >>> [higher_is_better(name) for name in ("macro_f1", "nll_rare", "f1_loss", "reward")]
    [True, False, True, None]
    """
    word = _telling_word(metric)
    if word is None:
        return None
    return word in _RISING_WORDS


def is_training_loss(metric: str) -> bool:
    """Whether `metric` is the loss that is trained, or a term of it, and so follows weights and smoothing.

    >>> is_training_loss("loss"), is_training_loss("nll_loss")
    (True, False)
    """
    return _telling_word(metric) == "loss"


def changes_meaning(metric: str, setting: str) -> bool:
    """Whether values of `metric` stop being comparable between two runs that differ in `setting`, a dotted key.

    A temperature or a soft cap belongs to the model, which keeps it wherever it is loaded. So it makes another model,
    and not another meaning of `nll_loss`.

    >>> changes_meaning("loss", "criterion.label_smoothing"), changes_meaning("nll_loss", "criterion.label_smoothing")
    (True, False)
    """
    group, _, key = setting.partition(".")
    if setting in _WHAT_IS_SCORED:
        return True
    if setting == "criterion.ignore_prefix_size":
        return not is_scored_on_generated_text(metric)
    if setting == "criterion.class_counts" and metric.endswith(_BANDS):
        return True
    if not is_training_loss(metric):
        return False
    if group == "criterion":
        return key not in _NEUTRAL_CRITERION_KEYS and not key.startswith("report_")
    return setting in _LOSS_SETTINGS_OUTSIDE_THE_CRITERION


def is_scored_on_generated_text(metric: str) -> bool:
    """Whether the task computes `metric` from what the model generates, with no part for the criterion.

    >>> is_scored_on_generated_text("bleu"), is_scored_on_generated_text("accuracy")
    (True, False)
    """
    return _telling_word(metric) in ("bleu", "sacrebleu", "chrf", "wer", "uer", "cer")


def _telling_word(metric: str) -> str | None:
    for word in re.split(r"[^a-z0-9]+", metric.lower()):
        if word in _FALLING_WORDS or word in _RISING_WORDS:
            return word
    return None
