"""Keep `checkpoint_best.pt` honest: a score compares only with scores of the same meaning."""

import filecmp
import itertools
import logging
import math
import re
from typing import Any

from fairseq.file_io import PathManager

from xentw.checkpoints.runs import MASKED_COUNT, Run, family, section

logger = logging.getLogger("xentw")

_SHOULD_RISE = re.compile(r"accuracy|(^|_)(f1|precision|recall|bleu)($|_)")
_SHOULD_FALL = re.compile(r"(^|_)(loss|nll|ppl)($|_)")


def check_metric(run: Run) -> None:
    """Warn of a metric that would keep the wrong checkpoint."""
    metric, maximize = _metric(run)
    if section(run.cfg, "dataset").get("disable_validation"):
        return
    settings = run.loss_settings()
    is_weighted = run.criterion.get("class_weights") or run.criterion.get("class_weight_scheme")
    if metric == "loss" and (is_weighted or settings.keys() & {"data_weights", "corpus_weights"}):
        logger.warning(
            "the best checkpoint is chosen by `loss`, which is weighted here, and can fall while the model gets worse: "
            "consider --best-checkpoint-metric nll_loss"
        )
    if not maximize and _SHOULD_RISE.search(metric) and not _SHOULD_FALL.search(metric):
        logger.warning("the best checkpoint is the one of LOWEST %s: add --maximize-best-checkpoint-metric", metric)
    if maximize and _SHOULD_FALL.search(metric):
        logger.warning("the best checkpoint is the one of HIGHEST %s: drop --maximize-best-checkpoint-metric", metric)


def changes(before: Run, now: Run) -> list[str]:
    """The settings that give `now`'s best-checkpoint metric another meaning than `before`'s had."""
    if _metric(before) != _metric(now):
        return ["best_checkpoint_metric" if _metric(before)[0] != _metric(now)[0] else "its direction"]
    old, new = _meaning(before), _meaning(now)
    changed = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return changed + (before.changed_facts(now) if _metric(now)[0] == "loss" else [])


def _metric(run: Run) -> tuple[str, bool]:
    options = section(run.cfg, "checkpoint")
    return options.get("best_checkpoint_metric", "loss"), bool(options.get("maximize_best_checkpoint_metric"))


def _meaning(run: Run) -> dict[str, Any]:
    metric, _ = _metric(run)
    settings = run.loss_settings()
    meaning = {"valid_subset": str(section(run.cfg, "dataset").get("valid_subset", "valid")).split(",")[0]}
    if metric == "loss":
        return {**meaning, **settings, "criterion": family(run.name)}
    keys = [] if metric == "bleu" else ["ignore_prefix_size"]
    if _SHOULD_FALL.search(metric):  # Never weighted or smoothed, but of the distribution that is being trained.
        keys += ["loss_temperature", "loss_softcap", MASKED_COUNT]
    if metric.endswith(("_rare", "_middle", "_frequent")):
        meaning["class_counts"] = run.criterion.get("class_counts", "dictionary")
    return meaning | {key: settings[key] for key in keys if key in settings}


def forget(state: dict[str, Any], now: Run) -> bool:
    """Take the best score out of a checkpoint's state, and return whether there was one."""
    scheduler = state["optimizer_history"][-1].get("lr_scheduler_state") or {}
    if scheduler.get("best") is not None:  # or reduce_lr_on_plateau would go on comparing with it
        scheduler["best"] = -math.inf if _metric(now)[1] else math.inf
    return state["extra_state"].pop("best", None) is not None


def set_aside(trainer: Any, before: Run, changed: list[str], is_resumed: bool) -> None:
    """Keep the checkpoints that were best by the old meaning under names that fairseq leaves alone, and say so."""
    options, kept = trainer.cfg.checkpoint, []
    suffix = re.escape(trainer.checkpoint_suffix)
    best = re.compile(rf"checkpoint(_best|\.best_{re.escape(options.best_checkpoint_metric)}_\d+\.?\d*){suffix}\.pt")
    if not options.no_save and PathManager.exists(options.save_dir):
        for name in sorted(filter(best.fullmatch, PathManager.ls(options.save_dir))):
            kept.append(_keep(f"{options.save_dir}/{name}", before.updates))
            # fairseq ranks those of --keep-best-checkpoints by name. The other stays until a validation replaces it.
            if name.startswith("checkpoint."):
                PathManager.rm(f"{options.save_dir}/{name}")
    if kept or is_resumed:
        logger.warning(
            "scores from before this resume do not compare with later ones (changed: %s), so the search for the best "
            "checkpoint starts again%s",
            ", ".join(changed),
            f". The best so far is kept as {', '.join(kept)}" if kept else "",
        )


def _keep(path: str, updates: int) -> str:
    for attempt in itertools.count(1):
        copy = f"{path.removesuffix('.pt')}.until_{updates}{'' if attempt == 1 else f'.{attempt}'}.pt"
        if not PathManager.exists(copy):
            if not PathManager.copy(path, copy, overwrite=True):  # With `overwrite`, the copy appears in one step.
                raise OSError(f"{path} could not be copied to {copy}")
            break
        if filecmp.cmp(PathManager.get_local_path(path), PathManager.get_local_path(copy), shallow=False):
            break
    return copy
