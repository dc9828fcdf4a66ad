"""Repairs by which a resumed run goes on as the unbroken one would have."""

import logging
from types import ModuleType
from typing import Any

from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from xentw.checkpoints.format import State
from xentw.checkpoints.loading import on_reading
from xentw.checkpoints.resumed import run_in
from xentw.repairs.patching import Call, Patches, around, repair

logger = logging.getLogger("xentw")

PATIENCE_KEY = "xentw_patience"  # in a checkpoint's `extra_state`


@repair("fairseq.trainer")
def first_ema(module: ModuleType) -> Patches:
    """Start `--store-ema` from the model of a checkpoint that has no average, where fairseq ends in a KeyError."""

    def average_the_model_alone(state: State) -> None:
        if "ema" not in state["extra_state"]:
            logger.info("the checkpoint has no moving average, so that starts from its model")
            state["extra_state"]["ema"] = state["model"]

    def load(call: Call, self: Trainer, filename: str) -> State | None:
        if not self.cfg.ema.store_ema:
            return call()
        with on_reading(average_the_model_alone, filename):
            return call()

    yield around(module.Trainer, "load_checkpoint", load)


@repair("fairseq.trainer")
def resume_without_optimizer(module: ModuleType) -> Patches:
    """Keep the count of updates and the schedule when a run with `--no-save-optimizer-state` resumes.

    fairseq starts both again, and so repeats the warm-up, outruns `--max-update` and overwrites numbered checkpoints.
    """

    def load(call: Call, self: Trainer, filename: str, reset_optimizer: bool, reset_lr_scheduler: bool) -> State | None:
        extra_state = call()
        if extra_state is None or reset_optimizer or self.get_num_updates() > 0:
            return extra_state
        saved = run_in(filename)
        # A published model that was merely stripped of its optimizer is a starting point, as in fairseq.
        if saved is None or not saved.option("checkpoint.no_save_optimizer_state"):
            return extra_state
        resume_without_optimizer.announce(f"the count of updates goes on from {saved.updates}, with a new optimizer")
        if not reset_lr_scheduler:
            self.lr_scheduler.load_state_dict(self._optim_history[-1]["lr_scheduler_state"])
        self.set_num_updates(saved.updates)
        return extra_state

    yield around(module.Trainer, "load_checkpoint", load)


@repair("fairseq.trainer")
def resume_plateau(module: ModuleType) -> Patches:
    """Let `reduce_lr_on_plateau` remember its bad epochs, and the score of the epoch that ended in the checkpoint."""

    def save_schedule(call: Call, self: ReduceLROnPlateauLRSchedule) -> dict[str, Any]:
        return {**call(), "num_bad_epochs": self.lr_scheduler.num_bad_epochs, "lr": self.optimizer.get_lr()}

    def load_schedule(call: Call, self: ReduceLROnPlateauLRSchedule, state_dict: dict[str, Any]) -> None:
        call()
        self.lr_scheduler.num_bad_epochs = state_dict.get("num_bad_epochs", 0)  # fairseq alone saves neither
        self.optimizer.set_lr(state_dict.get("lr", self.optimizer.get_lr()))

    def load(call: Call, self: Trainer, reset_lr_scheduler: bool) -> State | None:
        extra_state = call()
        if self.get_num_updates() == 0 or reset_lr_scheduler:
            return extra_state
        position = extra_state["train_iterator"]
        score = extra_state.get("val_loss")
        is_plateau = isinstance(self.lr_scheduler, ReduceLROnPlateauLRSchedule)
        if is_plateau and score is not None and position.get("iterations_in_epoch") == 0:
            resume_plateau.announce("the schedule sees the score of the epoch before the resume")
            self.lr_step(position["epoch"] - 1, score)  # fairseq saves the checkpoint just before this step
        return extra_state

    yield around(ReduceLROnPlateauLRSchedule, "state_dict", save_schedule)
    yield around(ReduceLROnPlateauLRSchedule, "load_state_dict", load_schedule)
    yield around(module.Trainer, "load_checkpoint", load)


@repair("fairseq_cli.train")
def resume_stopping(command: ModuleType) -> Patches:
    """Keep the count of `--patience` through a resume, and train no further once a run has reached its limit."""

    def save(call: Call, self: Trainer) -> State:
        state = call()
        counter = command.should_stop_early  # fairseq keeps the count in attributes of this function
        if self.cfg.checkpoint.patience > 0 and getattr(counter, "best", None) is not None:
            state["extra_state"][PATIENCE_KEY] = {"best": counter.best, "num_runs": counter.num_runs}
        return state

    def load(call: Call, self: Trainer, reset_meters: bool) -> State | None:
        extra_state = call()
        if self.get_num_updates() > 0 and not reset_meters and PATIENCE_KEY in extra_state:
            resume_stopping.announce("the count of --patience goes on")
            vars(command.should_stop_early).update(extra_state[PATIENCE_KEY])
        return extra_state

    def unless_finished(call: Call, cfg: DictConfig, trainer: Trainer) -> tuple[list[float | None], bool]:
        limit = _limit_reached(cfg, trainer.get_num_updates(), getattr(command.should_stop_early, "num_runs", 0))
        if limit is None:
            return call()
        resume_stopping.announce(f"this run has already reached its {limit}, so raise that to train on")
        return [None], True  # no validation score, and stop

    yield around(Trainer, "state_dict", save)
    yield around(Trainer, "load_checkpoint", load)
    yield around(command, "train", unless_finished)


def _limit_reached(cfg: DictConfig, updates: int, validations_without_gain: int) -> str | None:
    if 0 < cfg.optimization.max_update <= updates:
        return "--max-update"
    if updates > 0 and 0 < cfg.checkpoint.patience <= validations_without_gain:
        return "--patience"
    return None
