"""Bring a job's best validation score back to Hydra's sweeper."""

import functools
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw import files
from xentw.repairs.hydra_jobs import command
from xentw.repairs.hydra_jobs.objective import Objective
from xentw.repairs.patching import Call, Patch, Patches, around, for_new_process, logger, repair, swapped

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig


@repair(command.MODULE, is_feature=True, protects=command.in_a_sweep)
def hydra_score(hydra_train: ModuleType) -> Patches:
    """Return each job's best validation score to Hydra's sweeper, and note a crash in the job's own log.

    fairseq computes the mean of all validations in place of the best, and then returns None.
    """

    def best_score(call: Call, cfg: "FairseqConfig") -> float:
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
            scores = [float(file.read_text()) for file in folder.glob("*.score")]
        return Objective.of(cfg).best(scores)

    yield around(hydra_train, "_hydra_main", best_score)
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
    files.write_text(folder / f"{os.getpid()}.score", repr(Objective.of(cfg).best(scores)))
