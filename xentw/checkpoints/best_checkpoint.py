"""Keep `checkpoint_best.pt` honest: a score compares only with scores of the same meaning."""

import filecmp
import itertools
import math
import re

from fairseq.dataclass.configs import CheckpointConfig
from fairseq.file_io import PathManager

from xentw import metrics
from xentw.checkpoints.format import ALL_TOKENS_COUNTED, UNK_IN_A_BAND, UNWEIGHTED_Z_LOSS, State
from xentw.checkpoints.progress import PATIENCE_KEY
from xentw.checkpoints.runs import WEIGHTS, Run

_NAMES_FOR_USERS = {"criterion._name": "criterion", "criterion.class_weights": WEIGHTS}
_FACTS_OF_TRAINING_ALONE = "training "  # how their names begin


def changes(before: Run, now: Run) -> list[str]:
    """The names of the settings that give `now`'s best-checkpoint metric another meaning than `before`'s had."""
    metric = now.metric
    if before.metric != metric:
        return ["best_checkpoint_metric"]
    if before.maximizes != now.maximizes:
        return ["its direction"]

    old, new = _meaning(before), _meaning(now)
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    changed = [_NAMES_FOR_USERS.get(key, key.rpartition(".")[-1]) for key in keys]
    if _has_other_validation_data(before, now):
        changed.append("the validation data")
    if metrics.is_training_loss(metric):
        changed += [name for name in before.changed_facts(now) if not name.startswith(_FACTS_OF_TRAINING_ALONE)]
    formulas = set(before.record.old_formulas) ^ set(now.record.old_formulas)
    return changed + sorted(formula for formula in formulas if _depends_on(metric, formula))


def _meaning(run: Run) -> dict[str, object]:
    settings = run.loss_settings()
    first_subset, *_ = str(run.option("dataset.valid_subset") or "valid").split(",")
    settings["dataset.valid_subset"] = first_subset
    if metrics.is_of_a_band(run.metric):  # For `loss`, the digest of the weights covers the counts.
        settings["criterion.class_counts"] = run.option("criterion.class_counts")
    return {key: value for key, value in settings.items() if metrics.changes_meaning(run.metric, key)}


def _has_other_validation_data(before: Run, now: Run) -> bool:
    """A folder may move, so its name alone is no evidence."""
    digests = {before.record.validation_data, now.record.validation_data}
    is_named_otherwise = any(before.option(key) != now.option(key) for key in metrics.DATA_SETTINGS)
    return is_named_otherwise and None not in digests and len(digests) == 2


def _depends_on(metric: str, old_formula: str) -> bool:
    return {
        ALL_TOKENS_COUNTED: metrics.higher_is_better(metric) is False,
        UNK_IN_A_BAND: metrics.is_of_a_band(metric),
        UNWEIGHTED_Z_LOSS: metrics.is_training_loss(metric),
    }[old_formula]


def forget(state: State, now: Run) -> bool:
    """Take the scores out of a checkpoint's state, and return whether there was a best one."""
    scheduler = state["optimizer_history"][-1].get("lr_scheduler_state") or {}
    if scheduler.get("best") is not None:  # or reduce_lr_on_plateau would go on comparing with it
        scheduler["best"] = -math.inf if now.maximizes else math.inf
    extra_state = state["extra_state"]
    extra_state["val_loss"] = None
    extra_state.pop(PATIENCE_KEY, None)
    return extra_state.pop("best", None) is not None


def set_aside(options: CheckpointConfig, suffix: str, updates: int) -> list[str]:
    """Keep the checkpoints that were best by the old meaning under names that fairseq leaves alone, and list those.

    Args:
        options: the `checkpoint` part of the run's config.
        suffix: what this rank adds to the names of its checkpoints.
        updates: the count of updates so far, which goes into the new names.
    """
    if options.no_save or not PathManager.exists(options.save_dir):
        return []
    ranked = rf"\.best_{re.escape(options.best_checkpoint_metric)}_\d+\.?\d*"
    best = re.compile(rf"checkpoint(_best|{ranked}){re.escape(suffix)}\.pt")
    kept = []
    for name in sorted(filter(best.fullmatch, PathManager.ls(options.save_dir))):
        path = f"{options.save_dir}/{name}"
        kept.append(_keep(path, updates))
        # fairseq ranks those of --keep-best-checkpoints by name. The other stays until a validation replaces it.
        if name.startswith("checkpoint."):
            PathManager.rm(path)
    return kept


def _keep(path: str, updates: int) -> str:
    stem = f"{path.removesuffix('.pt')}.until_{updates}"
    for attempt in itertools.count(1):
        copy = f"{stem}.pt" if attempt == 1 else f"{stem}.{attempt}.pt"
        if not PathManager.exists(copy):
            if not PathManager.copy(path, copy, overwrite=True):  # With `overwrite`, the copy appears in one step.
                raise OSError(f"{path} could not be copied to {copy}")
            break
        if filecmp.cmp(PathManager.get_local_path(path), PathManager.get_local_path(copy), shallow=False):
            break
    return copy
