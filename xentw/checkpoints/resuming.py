"""What xentw adds to saving and resuming.

fairseq knows a criterion by its class name, and neither saves nor compares the state of one that has no parameters. A
criterion or a task that depends on more than its config, such as a file's content, names that in `checkpoint_facts`, a
dictionary from a noun ("teacher") to a string. A fact is saved, compared on a resume, and compared between ranks.
"""

import logging
from dataclasses import dataclass
from types import ModuleType

from fairseq.criterions import FairseqCriterion
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from xentw.checkpoints import best_checkpoint
from xentw.checkpoints.distribution import Distribution
from xentw.checkpoints.format import State, section
from xentw.checkpoints.loading import on_reading
from xentw.checkpoints.ranks import compare_ranks
from xentw.checkpoints.runs import WEIGHTS, Run, family, resumes_from
from xentw.repairs.patching import Call, Patches, around, every_run, repair

logger = logging.getLogger("xentw")


@dataclass(frozen=True, kw_only=True)
class _Restored:
    run: Run
    changes: list[str]  # why its best score was dropped. Empty if that still compares, or if there was none


def _save(call: Call, self: Trainer) -> State:
    state = call()
    Run.of_trainer(self).record.store(state)
    _note_the_languages(state, self.task)
    return state


def _note_the_languages(state: State, task: FairseqTask) -> None:
    """fairseq infers a language pair into the task's copy of the config. A joined dictionary does not tell it."""
    saved = section(state["cfg"], "task")
    for key in ("source_lang", "target_lang"):
        if key in saved and saved[key] is None:
            saved[key] = getattr(task.cfg, key, None)


def _load(call: Call, self: Trainer, filename: str, reset_optimizer: bool) -> State | None:
    """Every run passes here once, before its first update, whether or not there is a checkpoint."""
    now = Run.of_trainer(self)
    if self.data_parallel_world_size > 1:
        compare_ranks(self, now)

    found: list[_Restored] = []  # Empty on a rank that does not read the file.
    with on_reading(lambda state: found.append(_adapt(state, now, self.get_criterion())), filename):
        extra_state = call()

    is_resumed = not reset_optimizer  # Otherwise it is fine-tuning, where new weights are no surprise.
    for restored in found:
        if self.is_data_parallel_master:
            _warn_of_another_distribution(restored.run, now, filename)
        if is_resumed and self.is_data_parallel_master:
            _warn_of_changed_facts(restored.run, now, filename)
        if restored.changes and self.should_save_checkpoint_on_current_rank:
            _start_the_search_again(self, restored, is_resumed)
    return extra_state


def _adapt(state: State, now: Run, criterion: FairseqCriterion) -> _Restored:
    before = Run.of_checkpoint(state)
    if before.criterion_class != now.criterion_class and _carries_over(before, now, criterion):
        logger.info("accepting a checkpoint of %s as one of this criterion", before.criterion_class)
        state["optimizer_history"][-1]["criterion_name"] = now.criterion_class
    changes = best_checkpoint.changes(before, now)
    had_a_best = bool(changes) and best_checkpoint.forget(state, now)
    return _Restored(run=before, changes=changes if had_a_best else [])


def _carries_over(before: Run, now: Run, criterion: FairseqCriterion) -> bool:
    """Whether the optimizer's state does. It covers a criterion's parameters, so there must be none."""
    if not (before.is_xentw or now.is_xentw) or list(criterion.parameters()):
        return False
    is_kin = family(before.criterion_class) == family(now.criterion_class)
    return is_kin or before.criterion_class in resumes_from(now.criterion_class)


def _warn_of_another_distribution(before: Run, now: Run, filename: str) -> None:
    old, new = Distribution.of(before.cfg), Distribution.of(now.cfg)
    if not old.is_plain and old != new and family(before.criterion_class) == family(now.criterion_class):
        logger.warning("%s was trained with %s: training goes on with this run's flags", filename, old.flags())


def _warn_of_changed_facts(before: Run, now: Run, filename: str) -> None:
    if before.is_xentw and now.is_xentw and before.digest != now.digest:
        logger.warning("the %s have changed since %s was saved: training goes on with the new ones", WEIGHTS, filename)
    for name in before.changed_facts(now):
        logger.warning("the %s changed since %s was saved: training goes on with the change", name, filename)


def _start_the_search_again(trainer: Trainer, restored: _Restored, is_resumed: bool) -> None:
    kept = best_checkpoint.set_aside(trainer.cfg.checkpoint, trainer.checkpoint_suffix, restored.run.updates)
    if kept or is_resumed:
        logger.info(
            "scores from before this resume do not compare with later ones (changed: %s), so the search for the best "
            "checkpoint starts again%s",
            ", ".join(restored.changes),
            f". The best so far is kept as {', '.join(kept)}" if kept else "",
        )


@repair("fairseq.trainer", is_feature=True, protects=every_run)
def resuming(module: ModuleType) -> Patches:
    """Resume across fairseq's and xentw's criterions, notice changed weights, and keep the best checkpoint honest."""
    yield around(module.Trainer, "state_dict", _save)
    yield around(module.Trainer, "load_checkpoint", _load)
