"""Keep `checkpoint_best.pt` honest: a score compares only with scores of the same fingerprint.

The fingerprint is the metric, the validation data and, for `loss`, the options and files that the loss depends on.
"""

import dataclasses
import filecmp
import itertools
import math
import re
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY
from fairseq.dataclass.configs import CheckpointConfig
from fairseq.file_io import PathManager

from xentw import metrics
from xentw.checkpoints.format import PATIENCE_KEY, State
from xentw.checkpoints.runs import WEIGHTS, Run, differing

_BEHIND_THE_DIGEST = ("class_weights", "class_weight_scheme", "class_weight_param", "smoothing_prior")
_FACTS_OF_TRAINING_ALONE = "training "  # how their names begin


def changes(before: Run, now: Run) -> list[str]:
    """Name the parts in which the fingerprints of two runs differ. With none, their scores compare."""
    if before.metric != now.metric or before.maximizes != now.maximizes:
        return ["best_checkpoint_metric"]

    old = _settings(before)
    new = _settings(now)
    keys = [key for key in old | new if old.get(key) != new.get(key) and metrics.changes_meaning(now.metric, key)]
    changed = sorted(key.partition(".")[-1] for key in keys)
    if differing(before.record.validation, now.record.validation):
        changed.append("the validation data")
    if metrics.is_training_loss(now.metric):
        facts = differing(before.record.facts, now.record.facts)
        changed += [name for name in facts if not name.startswith(_FACTS_OF_TRAINING_ALONE)]
    if before.record.old_formula is not None:
        changed.append(before.record.old_formula)
    return changed


def _settings(run: Run) -> dict[str, object]:
    """What sets `run` apart from plain cross entropy, by dotted key.

    An option at the default of xentw's main criterion is left out, so a flag that a later release adds changes nothing.
    A file may move, so digests stand for the weights and the teacher.
    """
    options = _defaults(run.criterion.get("_name"))
    options = {key: run.criterion.get(key, default) for key, default in options.items()}
    plain = _defaults("label_smoothed_xent_w")
    criterion = {key: value for key, value in options.items() if (value or None) != (plain.get(key) or None)}

    weights = [criterion.pop(key) for key in _BEHIND_THE_DIGEST if key in criterion]
    criterion[WEIGHTS] = run.record.weights_digest if weights else None
    criterion["criterion"] = run.family
    criterion["teacher"] = bool(options.get("teacher"))
    # For `loss`, the digest of the weights covers the counts.
    criterion["class_counts"] = metrics.is_of_a_band(run.metric) and options.get("class_counts") == "dictionary"
    # Without smoothing, the conventions agree.
    convention = options.get("smoothing_convention", "fairseq")
    criterion["smoothing_convention"] = convention if options.get("label_smoothing") else None

    return {
        **{f"criterion.{key}": value for key, value in criterion.items()},
        "dataset.valid_subset": run.valid_subset,
        "optimization.sentence_avg": bool(run.option("optimization.sentence_avg")),
        "task.data_weights": run.option("task.data_weights"),
    }


def _defaults(criterion: str | None) -> dict[str, Any]:
    """The options of the criterion of that name, less those that refer to other parts of the config."""
    schema = CRITERION_DATACLASS_REGISTRY.get(criterion)
    defaults = {} if schema is None else dataclasses.asdict(schema())
    return {key: value for key, value in defaults.items() if key != "_name" and not str(value).startswith("${")}


def forget(extra_state: State, schedule: dict[str, Any], *, maximizes: bool) -> bool:
    """Take the scores out of a checkpoint's `extra_state` and its schedule's state. Return whether there was a best."""
    if schedule.get("best") is not None:  # or reduce_lr_on_plateau would go on comparing with it
        schedule["best"] = -math.inf if maximizes else math.inf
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
