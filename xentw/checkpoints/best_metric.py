"""Settle which metric picks the best checkpoint and which way is better, and make sure that validation logs it."""

import argparse
import logging
from types import ModuleType

import torch
from fairseq import checkpoint_utils, utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import data_utils
from fairseq.dataclass import initialize
from fairseq.dataclass.configs import FairseqConfig
from fairseq.logging import metrics as aggregators
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from xentw import metrics
from xentw.checkpoints.resumed import resumed_run
from xentw.checkpoints.runs import Run
from xentw.repairs.patching import Call, Patches, around, repair

logger = logging.getLogger("xentw")

_FLAG_THAT_LOGS = {"accuracy": "--report-accuracy", "median_ppl": "--report-median-ppl", "bleu": "--eval-bleu"}


def _leave_the_flag_unnamed(call: Call, cls: type[FairseqCriterion], parser: argparse.ArgumentParser) -> None:
    """The default itself changes, so that a user who names `loss` can be told from one who names nothing."""
    call()
    if hasattr(cls, "default_metric") and parser.get_default("best_checkpoint_metric") == "loss":
        parser.set_defaults(best_checkpoint_metric=metrics.UNNAMED)


def _leave_the_key_unnamed(call: Call, cfg_name: str) -> None:
    call()
    schema = OmegaConf.structured(FairseqConfig)
    schema.checkpoint.best_checkpoint_metric = metrics.UNNAMED
    ConfigStore.instance().store(name=cfg_name, node=schema)


def _settle(call: Call, self: Trainer) -> None:
    call()
    cfg = self.cfg
    options = cfg.checkpoint
    self.xentw_chose_the_metric = options.best_checkpoint_metric == metrics.UNNAMED
    if self.xentw_chose_the_metric:
        options.best_checkpoint_metric = _default_metric(self)
    if cfg.dataset.disable_validation:
        return

    metric = options.best_checkpoint_metric
    is_maximized = metrics.is_maximized(metric, options.maximize_best_checkpoint_metric)
    if is_maximized != options.maximize_best_checkpoint_metric or metric != "loss":
        logger.info("the best checkpoint is the one of %s %s", "highest" if is_maximized else "lowest", metric)
    options.maximize_best_checkpoint_metric = is_maximized
    if utils.safe_hasattr(cfg.lr_scheduler, "maximize_best_checkpoint_metric"):  # reduce_lr_on_plateau's copy
        cfg.lr_scheduler.maximize_best_checkpoint_metric = is_maximized


def _default_metric(trainer: Trainer) -> str:
    metric = getattr(trainer.get_criterion(), "default_metric", "loss")
    if metric == "loss":
        return metric
    # Without weights `loss` is a fair judge, so a run that began with it keeps its best score and its schedule.
    earlier = resumed_run(trainer.cfg)
    began_with_loss = earlier is not None and earlier.metric == "loss" and not earlier.is_weighted
    return "loss" if began_with_loss and not Run.of_trainer(trainer).is_weighted else metric


def _check_before_loading(call: Call, trainer: Trainer) -> object:
    """Before, because a resume under a new metric sets the old best checkpoint aside."""
    options = trainer.cfg.checkpoint
    metric = options.best_checkpoint_metric
    logged = None if _needs_no_check(trainer, metric) else _what_is_logged_unless(trainer, metric)
    if logged is None:
        return call()
    if not trainer.xentw_chose_the_metric or options.maximize_best_checkpoint_metric:
        raise ValueError(
            f"--best-checkpoint-metric {metric}: validation does not log that. {_remedy(metric)} of {', '.join(logged)}"
        )
    logger.info("this task logs no %s, so the best checkpoint is the one of lowest loss", metric)
    options.best_checkpoint_metric = "loss"
    return call()


def _needs_no_check(trainer: Trainer, metric: str) -> bool:
    task = trainer.task
    if trainer.cfg.dataset.disable_validation or metric in ("loss", "num_updates"):
        return True
    if hasattr(task, "post_validate"):  # It may add anything, from the whole validation's results.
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


def _remedy(metric: str) -> str:
    flag = "--report-frequency-bands" if metrics.is_of_a_band(metric) else _FLAG_THAT_LOGS.get(metric)
    return "Name one" if flag is None else f"Add {flag}, or name one"


@repair("fairseq.trainer", is_feature=True)
def best_metric(module: ModuleType) -> Patches:
    """Pick the best checkpoint by the criterion's own metric, maximise a score, and stop if it is never logged."""
    yield around(FairseqCriterion, "add_args", _leave_the_flag_unnamed)
    yield around(initialize, "hydra_init", _leave_the_key_unnamed)
    yield around(module.Trainer, "__init__", _settle)
    yield around(checkpoint_utils, "load_checkpoint", _check_before_loading)
