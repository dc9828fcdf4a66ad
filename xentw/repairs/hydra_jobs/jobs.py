"""Repairs of a single Hydra job: how it starts, what it inherits, and the score that it returns."""

import functools
import math
import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw import files
from xentw._compat import hydra as hydra_compat
from xentw.repairs import patching
from xentw.repairs.hydra_jobs import command, guard, inputs
from xentw.repairs.hydra_jobs.objective import JobObjective
from xentw.repairs.patching import Call, Patch, Patches, around, for_new_process, logger, repair, swapped

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from fairseq.trainer import Trainer


@repair("fairseq.dataclass.initialize")
def hydra_module(initialize: ModuleType) -> Patches:
    """Give `python -m fairseq_cli.hydra_train`, and so `torchrun -m`, the repairs of `fairseq-hydra-train`."""

    def before_main(call: Call) -> object:
        patching.use_the_imported_copy("hydra_main")
        return call()

    yield around(initialize, "hydra_init", before_main)


@repair("fairseq.trainer")
def hydra_base_layers(module: ModuleType) -> Patches:
    """Let a Hydra job save and load checkpoints when its model config does not mention `base_layers`.

    The trainer asks `getattr(cfg.model, "base_layers", 0) > 0`, and OmegaConf 2.0 answers None for a missing key.
    """
    from omegaconf import DictConfig, open_dict

    def supply_default(call: Call, self: "Trainer") -> None:
        call()
        model = self.cfg.model
        if isinstance(model, DictConfig) and getattr(model, "base_layers", 0) is None:
            with open_dict(model):
                model.base_layers = 0

    if getattr(DictConfig({}), "base_layers", 0) is None:
        yield around(module.Trainer, "__init__", supply_default)


@repair(command.MODULE)
def hydra_errors(_: ModuleType) -> Patches:
    """Show a failed Hydra job's own error, where Hydra 1.0 prints it with a keyword that Python 3.10 removed."""

    def print_exception(etype: object, value: BaseException, tb: object) -> None:
        traceback.print_exception(value)

    if hydra_compat.is_version_1_0():
        yield Patch(hydra_compat.error_printer(), "print_exception", print_exception)


@repair(command.MODULE, protects=command.in_a_sweep)
def hydra_job_state(hydra_train: ModuleType) -> Patches:
    """Start each `--multirun` job without the previous job's best score and patience.

    fairseq keeps both as attributes of functions, and Hydra runs all jobs in one process. So a job that is worse than
    an earlier one writes no `checkpoint_best.pt`, and stops early although it is still improving.
    """
    from fairseq import checkpoint_utils
    from fairseq_cli import train

    def forget_previous_job(call: Call) -> object:
        vars(checkpoint_utils.save_checkpoint).pop("best", None)
        # Without a best score, fairseq starts its count again.
        if vars(train.should_stop_early).pop("best", None) is not None:
            hydra_job_state.announce("each job has its own patience")
        return call()

    yield around(hydra_train, "_hydra_main", forget_previous_job)


@repair(command.MODULE, is_feature=True, protects=command.in_a_sweep)
def hydra_score(hydra_train: ModuleType) -> Patches:
    """Find a Hydra job's inputs from where the command was typed, and return its best validation score.

    fairseq computes the mean of all validations in place of the best, and then returns None.
    """

    def run_for_score(call: Call, cfg: "FairseqConfig") -> float:
        notes = guard.notes_folder() if command.in_a_sweep(cfg) else None
        inputs.anchor(cfg)
        # Training may take place in spawned processes, so the score comes back through files.
        with tempfile.TemporaryDirectory(prefix="xentw-") as name:
            folder = Path(name)
            train = functools.partial(for_new_process(_train_and_leave_score), hydra_train.pre_main, folder)
            try:
                with swapped(hydra_train, "pre_main", train):
                    call()
            except Exception as error:
                # The words are those of fairseq's own line under `common.suppress_crashes`.
                logger.error("Crashed! %s: %s", type(error).__name__, error)
                raise
            score = JobObjective.of(cfg).best(float(file.read_text()) for file in folder.glob("*.score"))
        if notes is not None and math.isfinite(score):
            guard.note_score(notes)
        return score

    yield around(hydra_train, "_hydra_main", run_for_score)
    yield Patch(hydra_train, "hydra_main", command.TaskFunction(command.run_job).main)


def _train_and_leave_score(main: Callable[..., None], folder: Path, cfg: "FairseqConfig", **options: object) -> None:
    from fairseq import checkpoint_utils
    from fairseq_cli import train

    scores: list[float] = []
    validate = train.validate

    # `save_checkpoint.best` alone would miss the validations between saves.
    def record(*args: object, **kwargs: object) -> list[float]:
        by_subset = validate(*args, **kwargs)
        first_subset, *_ = by_subset
        scores.append(float(first_subset))
        return by_subset

    with swapped(train, "validate", record):
        main(cfg, **options)
    scores.append(float(getattr(checkpoint_utils.save_checkpoint, "best", math.nan)))  # From before a resume.
    files.write_text(folder / f"{os.getpid()}.score", repr(JobObjective.of(cfg).best(scores)))
