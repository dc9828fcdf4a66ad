"""Return each job's best validation score to Hydra's sweeper, and note a crash in the job's own log.

fairseq computes the mean of all validations in place of the best, and then returns None.
"""

import functools
import logging
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq_cli.hydra_train"

logger = logging.getLogger("xentw.repairs")


def install(hydra_train: ModuleType) -> bool:
    @around(hydra_train, "_hydra_main")
    def return_best(original: Callable[..., float], cfg: Any, **kwargs: Any) -> float:
        # Training may take place in spawned processes, so the score comes back through files.
        train = vars(hydra_train)["pre_main"]
        with tempfile.TemporaryDirectory(prefix="xentw-") as folder:
            vars(hydra_train)["pre_main"] = functools.partial(_train_and_leave_score, train, Path(folder))
            try:
                original(cfg, **kwargs)
            except Exception as error:
                # The words are those of fairseq's own line under `common.suppress_crashes`.
                logger.error("Crashed! %s: %s", type(error).__name__, error)
                raise
            finally:
                vars(hydra_train)["pre_main"] = train
            return _best([float(file.read_text()) for file in Path(folder).iterdir()], cfg)

    vars(hydra_train)["hydra_main"] = entry_point(run_job)
    return True


def run_job(cfg: Any) -> float:
    from fairseq_cli import hydra_train

    return hydra_train._hydra_main(cfg)


def entry_point(job: Callable[[Any], float]) -> Callable[[], None]:
    """`fairseq-hydra-train`'s main function, with `job` as its body."""
    import hydra

    def hydra_main(cfg: Any) -> float:
        return job(cfg)

    # Hydra finds fairseq's configs, and names the log, after the function's module.
    hydra_main.__module__ = TARGET
    # 1.1 is what newer versions assume, with a warning, for fairseq's own function.
    compatibility = {"version_base": "1.1"} if hasattr(hydra, "version") else {}
    return hydra.main(config_path="../fairseq/config", config_name="config", **compatibility)(hydra_main)


def worst_score(cfg: Any) -> float:
    return -math.inf if cfg.checkpoint.maximize_best_checkpoint_metric else math.inf


def _best(scores: list[float], cfg: Any) -> float:
    choose = max if cfg.checkpoint.maximize_best_checkpoint_metric else min
    return choose(filter(math.isfinite, scores), default=worst_score(cfg))


def _train_and_leave_score(main: Callable[..., None], folder: Path, cfg: Any, **kwargs: Any) -> None:
    from fairseq_cli import train

    scores: list[float] = []
    validate = train.validate

    # `save_checkpoint.best` alone would miss the validations between saves.
    @around(train, "validate")
    def record(original: Callable[..., list[float]], *args: Any, **kwargs: Any) -> list[float]:
        by_subset = original(*args, **kwargs)
        scores.append(float(by_subset[0]))
        return by_subset

    try:
        main(cfg, **kwargs)
    finally:
        train.validate = validate
    scores.append(float(getattr(train.checkpoint_utils.save_checkpoint, "best", math.nan)))  # From before a resume.
    (folder / str(os.getpid())).write_text(repr(_best(scores, cfg)))
