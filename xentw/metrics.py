"""What a validation metric's name tells: which way is better, and which settings change its meaning.

Resuming, sweeps and reports all ask here. Settings are named as Hydra names them, such as `criterion.z_loss`.
"""

import re

# The value of `checkpoint.best_checkpoint_metric` while the user has named none. Training puts the criterion's own
# metric in its place.
UNNAMED = "auto"

_FALLING_WORDS = {"loss", "nll", "ppl", "wer", "uer", "cer", "mse"}
_RISING_WORDS = {"accuracy", "acc", "correct", "f1", "precision", "recall", "auc", "mcc", "pearson", "spearman"}
_RISING_WORDS |= {"bleu", "sacrebleu", "chrf"}
_SCORED_ON_GENERATED_TEXT = {"bleu", "sacrebleu", "chrf", "wer", "uer", "cer"}  # by the task, not by the criterion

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


def is_maximized(metric: str, flag: bool) -> bool:
    """Whether to seek the highest `metric`. `flag` is `--maximize-best-checkpoint-metric`, for names that do not tell.

    Raises:
        ValueError: the flag is set for a metric that should fall.

    >>> is_maximized("accuracy", False), is_maximized("reward", False), is_maximized("reward", True)
    (True, False, True)
    """
    should_rise = higher_is_better(metric)
    if should_rise is None:
        return flag
    if flag and not should_rise:
        raise ValueError(
            f"the highest {metric} belongs to the worst model: drop --maximize-best-checkpoint-metric, or name a "
            "metric that should rise with --best-checkpoint-metric"
        )
    return should_rise


def default_metric(criterion: str) -> str:
    """The metric that picks the best checkpoint if none is named, under xentw's or fairseq's `criterion`.

    Weights and smoothing change `loss`, which can then fall while the model gets worse. A user's own criterion says
    which metric it wants in its class attribute `default_metric`.

    >>> [default_metric(name) for name in ("label_smoothed_xent_w_with_rdrop", "sentence_prediction_xent_w", "ctc")]
    ['nll_loss', 'macro_f1', 'loss']
    """
    if criterion.startswith("label_smoothed_xent_w"):
        return "nll_loss"
    if criterion == "sentence_prediction_xent_w":
        return "macro_f1"
    return "loss"


def is_of_a_band(metric: str) -> bool:
    """Whether `metric` is one of those that `--report-frequency-bands` adds.

    >>> is_of_a_band("nll_rare"), is_of_a_band("nll_loss")
    (True, False)
    """
    return re.fullmatch(r"(nll|accuracy)_(rare|middle|frequent)", metric) is not None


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
        return _telling_word(metric) not in _SCORED_ON_GENERATED_TEXT
    if setting == "criterion.class_counts" and is_of_a_band(metric):
        return True
    if not is_training_loss(metric):
        return False
    if group == "criterion":
        return key not in _NEUTRAL_CRITERION_KEYS and not key.startswith("report_")
    return setting in _LOSS_SETTINGS_OUTSIDE_THE_CRITERION


def _telling_word(metric: str) -> str | None:
    for word in re.split(r"[^a-z0-9]+", metric.lower()):
        if word in _FALLING_WORDS or word in _RISING_WORDS:
            return word
    return None
