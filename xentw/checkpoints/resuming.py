"""The one wrapper of the trainer's `load_checkpoint`, the one of its `state_dict`, and their steps.

fairseq knows a criterion by its class name, and neither saves nor compares the state of one that has no parameters. A
criterion or a task that depends on more than its config, such as a file's content, names that in `checkpoint_facts`, a
dictionary from a noun ("teacher") to a string. A fact is saved, compared on a resume, and compared between ranks.
"""

import dataclasses
import hashlib
import logging
import os
from pathlib import Path
from types import ModuleType

import torch
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import initialize
from fairseq.distributed import utils as distributed
from fairseq.trainer import Trainer

from xentw import metrics
from xentw.checkpoints import best_checkpoint, best_metric, hosts, progress
from xentw.checkpoints.distribution import Distribution
from xentw.checkpoints.format import State, section, uses_counts
from xentw.checkpoints.loading import on_reading
from xentw.checkpoints.runs import WEIGHTS, Run, differing, resumes_from
from xentw.repairs.patching import Call, Patches, around, every_run, repair

logger = logging.getLogger("xentw")

_SAVED_RUN = "xentw_saved_run"  # in `extra_state`, on its way from the rank that reads the file to all ranks


@repair("fairseq.trainer", is_feature=True, protects=every_run)
def resuming(module: ModuleType) -> Patches:
    """Pick the best checkpoint by the criterion's own metric, resume across criterions, and notice what changed."""
    yield around(FairseqCriterion, "add_args", best_metric.leave_the_flag_unnamed)
    yield around(initialize, "hydra_init", best_metric.leave_the_key_unnamed)
    yield around(module.Trainer, "state_dict", _save)
    yield around(module.Trainer, "load_checkpoint", _load)


def _save(call: Call, self: Trainer) -> State:
    state = call()
    Run.of_trainer(self).record.store(state)
    progress.save_counts(state, self)
    # fairseq infers a language pair into the task's copy of the config. A joined dictionary does not tell it.
    task = section(state["cfg"], "task")
    for key in ("source_lang", "target_lang"):
        if key in task and task[key] is None:
            task[key] = getattr(self.task.cfg, key, None)
    return state


def _load(
    call: Call, self: Trainer, filename: str, reset_optimizer: bool, reset_lr_scheduler: bool, reset_meters: bool
) -> State | None:
    """Every rank of every run passes here once, before its first update, whether or not there is a checkpoint."""
    is_metric_named = self.cfg.checkpoint.best_checkpoint_metric != metrics.UNNAMED
    best_metric.settle(self)
    now = Run.of_trainer(self)
    _compare_ranks(self, now)

    def prepare(path: str, state: State) -> None:
        if path == filename:
            state["extra_state"][_SAVED_RUN] = Run.of_checkpoint(state)
            progress.first_ema(state, self)
            if not reset_optimizer:
                _accept_criterion(state, now, self.get_criterion())
                hosts.fit_optimizer(state, self)

    with on_reading(prepare):
        extra_state = call()
    if extra_state is None:
        best_metric.check(self, is_named=is_metric_named)
        return None

    saved = extra_state.pop(_SAVED_RUN)
    schedule = self._optim_history[-1]["lr_scheduler_state"]
    if not reset_optimizer:
        progress.resume_without_optimizer(self, saved, None if reset_lr_scheduler else schedule)
        _check_class_counts(saved, now, filename)
    if self.is_data_parallel_master:
        _warn_of_changes(saved, now, filename, is_fine_tuning=reset_optimizer)

    keeps_schedule = self.get_num_updates() > 0 and not reset_lr_scheduler
    if keeps_schedule and not is_metric_named and _loss_still_compares(saved, now):
        best_metric.pick_by_loss(self)
    best_metric.check(self, is_named=is_metric_named)
    if changes := best_checkpoint.changes(saved, now):
        _start_the_search_again(self, extra_state, saved, changes)

    if keeps_schedule:
        progress.resume_plateau(self, extra_state, schedule)
    if Path(filename).resolve().parent != Path(self.cfg.checkpoint.save_dir).resolve():
        progress.check_updates_are_left(self, filename)
    elif keeps_schedule and not reset_meters and _reads_on_in_its_data(saved, now):
        progress.resume_patience(extra_state)
    return extra_state


def _compare_ranks(trainer: Trainer, run: Run) -> None:
    """Raise ValueError on every rank, unless all have the same weights, facts and dictionaries as rank 0."""
    if trainer.data_parallel_world_size == 1:
        return
    facts = {WEIGHTS: run.record.weights_digest, **run.record.facts}
    facts |= {f"{side} dictionary": digest for side, digest in run.record.dictionaries.items()}
    # The names come first, because the ranks can only compare as many facts as they all have.
    for name, value in [("flags about weights and teachers", sorted(facts)), *sorted(facts.items())]:
        digest = hashlib.sha256(repr(value).encode()).digest()
        mine = torch.tensor(list(digest), dtype=torch.int32, device=trainer.device)
        everyone = distributed.all_gather(mine, trainer.data_parallel_process_group, return_tensor=True).tolist()
        if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise ValueError(
                f"the {name} of ranks {others} differ from those of rank 0: "
                "give every rank the same flags, weight files and dictionary"
            )


def _accept_criterion(state: State, now: Run, criterion: FairseqCriterion) -> None:
    """Rename the checkpoint's criterion to this run's, if they are kin and the optimizer's state carries over."""
    saved = state["extra_state"][_SAVED_RUN]
    if saved.criterion_class == now.criterion_class or not (saved.is_xentw or now.is_xentw):
        return
    is_kin = saved.family == now.family or saved.criterion_class in resumes_from(now.criterion_class)
    if is_kin and not list(criterion.parameters()):
        logger.info("accepting a checkpoint of %s as one of this criterion", saved.criterion_class)
        state["optimizer_history"][-1]["criterion_name"] = now.criterion_class


def _check_class_counts(saved: Run, now: Run, filename: str) -> None:
    """Raise ValueError if the default of `--class-counts` would give a resumed run other weights."""
    takes_the_default = uses_counts(now.criterion) and now.criterion.get("class_counts") is None
    if takes_the_default and saved.criterion.get("class_counts") == "dictionary":
        raise ValueError(
            f"{filename} took its counts from the dictionary: pass --class-counts dictionary to go on with its "
            "weights, or --class-counts data to count the targets"
        )


def _warn_of_changes(saved: Run, now: Run, filename: str, *, is_fine_tuning: bool) -> None:
    trained = Distribution.of(saved.cfg)
    if not trained.is_plain and trained != Distribution.of(now.cfg) and saved.family == now.family:
        logger.warning("%s was trained with %s: training goes on with this run's flags", filename, trained.flags())
    if is_fine_tuning:  # where new weights are no surprise
        return
    if saved.is_xentw and now.is_xentw and saved.record.weights_digest != now.record.weights_digest:
        logger.warning("the %s have changed since %s was saved: training goes on with the new ones", WEIGHTS, filename)
    for name in differing(saved.record.facts, now.record.facts):
        logger.warning("the %s changed since %s was saved: training goes on with the change", name, filename)


def _loss_still_compares(saved: Run, now: Run) -> bool:
    """Whether `loss` picked the checkpoint's best, and means the same in this run."""
    by_loss = {**(now.cfg or {}), "checkpoint": {"best_checkpoint_metric": "loss"}}
    return not best_checkpoint.changes(saved, dataclasses.replace(now, cfg=by_loss))


def _reads_on_in_its_data(saved: Run, now: Run) -> bool:
    """Whether `now` goes on in the training data of `saved`, and so is no new stage of training.

    Data that is gone from its old place counts as moved.
    """
    old, new = (str(run.option("task.data")).split(os.pathsep) for run in (saved, now))
    if len(old) != len(new) or saved.option("dataset.train_subset") != now.option("dataset.train_subset"):
        return False
    left_behind = {os.path.realpath(path) for path in old if os.path.lexists(path)} - set(map(os.path.realpath, new))
    return not left_behind and not now.option("checkpoint.reset_dataloader")


def _start_the_search_again(trainer: Trainer, extra_state: State, saved: Run, changes: list[str]) -> None:
    options = trainer.cfg.checkpoint
    schedule = trainer.lr_scheduler.state_dict()
    had_a_best = best_checkpoint.forget(extra_state, schedule, maximizes=options.maximize_best_checkpoint_metric)
    trainer.lr_scheduler.load_state_dict(schedule)
    if not (had_a_best and trainer.should_save_checkpoint_on_current_rank):
        return
    kept = best_checkpoint.set_aside(options, trainer.checkpoint_suffix, saved.updates)
    if kept or trainer.get_num_updates() > 0:
        logger.info(
            "scores from before this resume do not compare with later ones (changed: %s), so the search for the best "
            "checkpoint starts again%s",
            ", ".join(changes),
            f". The best so far is kept as {', '.join(kept)}" if kept else "",
        )
