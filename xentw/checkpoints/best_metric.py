"""Settle which metric picks the best checkpoint and which way is better, and make sure that validation logs it."""

import argparse
import logging

import torch
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import data_utils
from fairseq.dataclass.configs import FairseqConfig
from fairseq.logging import metrics as aggregators
from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from xentw import metrics
from xentw.repairs.patching import Call

logger = logging.getLogger("xentw")

_FLAG_THAT_LOGS = {"accuracy": "--report-accuracy", "median_ppl": "--report-median-ppl", "bleu": "--eval-bleu"}


def leave_the_flag_unnamed(call: Call, cls: type[FairseqCriterion], parser: argparse.ArgumentParser) -> None:
    """Change the default of `--best-checkpoint-metric`, to tell a user who names `loss` from one who names nothing."""
    call()
    if hasattr(cls, "default_metric") and parser.get_default("best_checkpoint_metric") == "loss":
        parser.set_defaults(best_checkpoint_metric=metrics.UNNAMED)


def leave_the_key_unnamed(call: Call, cfg_name: str) -> None:
    """Do the same for Hydra's key."""
    call()
    schema = OmegaConf.structured(FairseqConfig)
    schema.checkpoint.best_checkpoint_metric = metrics.UNNAMED
    ConfigStore.instance().store(name=cfg_name, node=schema)


def settle(trainer: Trainer) -> None:
    """Put the criterion's own metric in the place of an unnamed one, and take the direction from the name."""
    options = trainer.cfg.checkpoint
    metric = options.best_checkpoint_metric
    if metric == metrics.UNNAMED:
        metric = getattr(trainer.get_criterion(), "default_metric", "loss")
    is_maximized = options.maximize_best_checkpoint_metric
    if not trainer.cfg.dataset.disable_validation:
        is_maximized = metrics.is_maximized(metric, is_maximized)
    _configure(trainer.cfg, metric, is_maximized)


def pick_by_loss(trainer: Trainer) -> None:
    """Change over to the lowest `loss`, when the schedule may already have been built for another metric."""
    _configure(trainer.cfg, "loss", is_maximized=False)
    if isinstance(trainer.lr_scheduler, ReduceLROnPlateauLRSchedule):
        trainer.lr_scheduler.lr_scheduler.mode = "min"


def _configure(cfg: FairseqConfig, metric: str, is_maximized: bool) -> None:
    cfg.checkpoint.best_checkpoint_metric = metric
    cfg.checkpoint.maximize_best_checkpoint_metric = is_maximized
    if utils.safe_hasattr(cfg.lr_scheduler, "maximize_best_checkpoint_metric"):  # reduce_lr_on_plateau's copy
        cfg.lr_scheduler.maximize_best_checkpoint_metric = is_maximized


def check(trainer: Trainer, *, is_named: bool) -> None:
    """Raise ValueError if validation does not log the metric. One that the user has not named gives way to `loss`."""
    options = trainer.cfg.checkpoint
    metric = options.best_checkpoint_metric
    is_maximized = options.maximize_best_checkpoint_metric
    if trainer.cfg.dataset.disable_validation or metric == "loss":
        return
    logged = None if _is_sure_to_be_logged(trainer, metric) else _what_is_logged_unless(trainer, metric)
    if logged is None:
        logger.info("the best checkpoint is the one of %s %s", "highest" if is_maximized else "lowest", metric)
    elif is_named or is_maximized:
        flag = "--report-frequency-bands" if metrics.is_of_a_band(metric) else _FLAG_THAT_LOGS.get(metric)
        remedy = "Name one" if flag is None else f"Add {flag}, or name one"
        raise ValueError(
            f"--best-checkpoint-metric {metric}: validation does not log that. {remedy} of {', '.join(logged)}"
        )
    else:
        logger.info("this task logs no %s, so the best checkpoint is the one of lowest loss", metric)
        pick_by_loss(trainer)


def _is_sure_to_be_logged(trainer: Trainer, metric: str) -> bool:
    task = trainer.task
    if metric == "num_updates" or hasattr(task, "post_validate"):  # which may add anything, after the last batch
        return True
    if metric == "bleu" and getattr(task.cfg, "eval_bleu", False):  # An untrained model may generate nothing.
        return True
    criterion = type(trainer.get_criterion())
    is_its_own_metric = criterion.__module__.startswith("xentw.") and metric == criterion.default_metric
    return is_its_own_metric and type(task).valid_step in (FairseqTask.valid_step, TranslationTask.valid_step)


def _what_is_logged_unless(trainer: Trainer, metric: str) -> list[str] | None:
    """Validate until `metric` appears, mostly in the first batch, and return None. Or return all that did appear."""
    subset, *_ = trainer.cfg.dataset.valid_subset.split(",")
    if subset not in trainer.task.datasets:
        return None
    iterator = trainer.get_valid_iterator(subset, disable_iterator_cache=True)
    if not hasattr(iterator, "frozen_batches"):  # a stream, which cannot be looked into
        return None

    trainer.begin_valid_epoch(1)
    with torch.random.fork_rng(devices=[]), data_utils.numpy_seed(0), aggregators.aggregate(new_root=True) as meters:
        for indices in iterator.frozen_batches:  # Every rank takes every batch, so that all stop together.
            sample = iterator.collate_fn([iterator.dataset[index] for index in indices])
            trainer.valid_step(utils.move_to_cuda(sample, trainer.device) if trainer.tpu else sample)
            if metric in meters:
                break
    aggregators.reset_meters("valid")
    if metric in meters:
        return None
    return [name for name in meters if not name.startswith("_")]
