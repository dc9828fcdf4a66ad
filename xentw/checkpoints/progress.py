"""The steps of saving and resuming by which a resumed run goes on as the unbroken one would have."""

import logging
import sys
from types import ModuleType

from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from xentw.checkpoints.format import PATIENCE_KEY, State
from xentw.checkpoints.runs import Run
from xentw.repairs.patching import Call, Patches, around, repair, step

logger = logging.getLogger("xentw")


def save_counts(state: State, trainer: Trainer) -> None:
    """Add what fairseq does not save: the bad epochs and the rate of `reduce_lr_on_plateau`, and the patience."""
    if isinstance(trainer.lr_scheduler, ReduceLROnPlateauLRSchedule):
        schedule = state["optimizer_history"][-1]["lr_scheduler_state"]
        schedule["num_bad_epochs"] = trainer.lr_scheduler.lr_scheduler.num_bad_epochs
        schedule["lr"] = trainer.get_lr()
    patience = _patience()
    if trainer.cfg.checkpoint.patience > 0 and patience.get("best") is not None:
        state["extra_state"][PATIENCE_KEY] = {"best": patience["best"], "num_runs": patience["num_runs"]}


@step
def first_ema(state: State, trainer: Trainer) -> None:
    """Start `--store-ema` from the model of a checkpoint that has no average, where fairseq ends in a KeyError."""
    if trainer.cfg.ema.store_ema and "ema" not in state["extra_state"]:
        logger.info("the checkpoint has no moving average, so that starts from its model")
        state["extra_state"]["ema"] = state["model"]


@step
def resume_without_optimizer(trainer: Trainer, saved: Run, schedule: State | None) -> None:
    """Keep the count of updates and the schedule when a run with `--no-save-optimizer-state` resumes.

    fairseq starts both again, and so repeats the warm-up, outruns `--max-update` and overwrites numbered checkpoints.
    `schedule` is the saved state of the schedule, or None if that is to be reset.
    """
    # A published model that was merely stripped of its optimizer is a starting point, as in fairseq.
    if trainer.get_num_updates() > 0 or not saved.option("checkpoint.no_save_optimizer_state"):
        return
    resume_without_optimizer.announce(f"the count of updates goes on from {saved.updates}, with a new optimizer")
    if schedule is not None:
        trainer.lr_scheduler.load_state_dict(schedule)
        trainer.optimizer.set_lr(schedule.get("lr", trainer.get_lr()))
    trainer.set_num_updates(saved.updates)


@step
def resume_plateau(trainer: Trainer, extra_state: State, schedule: State) -> None:
    """Let `reduce_lr_on_plateau` remember its bad epochs, and the score of the epoch that ended in the checkpoint."""
    if not isinstance(trainer.lr_scheduler, ReduceLROnPlateauLRSchedule):
        return
    trainer.lr_scheduler.lr_scheduler.num_bad_epochs = schedule.get("num_bad_epochs", 0)
    position = extra_state["train_iterator"]
    score = extra_state.get("val_loss")
    if score is not None and position.get("iterations_in_epoch") == 0:
        resume_plateau.announce("the schedule sees the score of the epoch before the resume")
        trainer.lr_step(position["epoch"] - 1, score)  # fairseq saves the checkpoint just before this step


@repair("fairseq_cli.train")
def resume_stopping(command: ModuleType) -> Patches:
    """Keep the count of `--patience` through a resume, and train no further once a run has reached its limit."""

    def unless_finished(call: Call, cfg: DictConfig, trainer: Trainer) -> tuple[list[float | None], bool]:
        patience = _patience()
        # Without a best score, a count is that of an earlier job in this process.
        without_gain = 0 if patience.get("best") is None else patience["num_runs"]
        if _has_made_its_updates(trainer):
            limit = "--max-update"
        elif trainer.get_num_updates() > 0 and 0 < cfg.checkpoint.patience <= without_gain:
            limit = "--patience"
        else:
            return call()
        resume_stopping.announce(f"this run has already reached its {limit}, so raise that to train on")
        return [None], True  # no validation score, and stop

    yield around(command, "train", unless_finished)


def resume_patience(extra_state: State) -> None:
    """Give fairseq's command the count of `--patience` that was saved."""
    if resume_stopping.is_active and PATIENCE_KEY in extra_state:
        resume_stopping.announce("the count of --patience goes on")
        _patience().update(extra_state[PATIENCE_KEY])


def check_updates_are_left(trainer: Trainer, filename: str) -> None:
    """Raise ValueError if a new stage of training would end at once, with no checkpoint in its folder."""
    if resume_stopping.is_active and _has_made_its_updates(trainer):
        raise ValueError(
            f"{filename} has had {trainer.get_num_updates()} updates, and --max-update counts them, so there is "
            "nothing to train: raise --max-update, or add --reset-optimizer to count from 0"
        )


def _has_made_its_updates(trainer: Trainer) -> bool:
    return 0 < trainer.cfg.optimization.max_update <= trainer.get_num_updates()


def _patience() -> dict[str, float]:
    """fairseq's "best" and "num_runs", which are attributes of a function of its command."""
    command = sys.modules.get("fairseq_cli.train")
    return {} if command is None else vars(command.should_stop_early)
