"""The function that Hydra calls for each job of `fairseq-hydra-train`."""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs.objective import JobObjective

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig

MODULE = "fairseq_cli.hydra_train"
CONFIG_PATH = "../fairseq/config"


class TaskFunction:
    """Runs `job` for Hydra, here or in a launcher's process."""

    def __init__(self, job: Callable[["FairseqConfig"], float]) -> None:
        self.job = job
        self.searched: JobObjective | None = None  # what a search compares its jobs by
        self.__module__ = MODULE  # Hydra finds fairseq's configs, and names the log, after the function's module.

    def __call__(self, cfg: "FairseqConfig") -> float:
        if self.searched is not None and JobObjective.of(cfg) != self.searched:
            stop(
                f"the search would {self.searched}, but this job would {JobObjective.of(cfg)}; "
                "name one checkpoint.best_checkpoint_metric for all"
            )
        return self.job(cfg)

    def __setstate__(self, state: dict[str, object]) -> None:
        # In a launcher's process the repairs must be in place before Hydra writes to the job's folder.
        importlib.import_module(MODULE)
        vars(self).update(state)

    def main(self) -> None:
        """Read the command line, and run the job or the sweep that it describes."""
        hydra_compat.main(self, config_path=CONFIG_PATH, config_name="config")()


def run_job(cfg: "FairseqConfig") -> float:
    """Train as `fairseq-hydra-train` does, and return the job's score."""
    return importlib.import_module(MODULE)._hydra_main(cfg)


def in_a_sweep(cfg: "FairseqConfig") -> bool:
    """Whether this process is running one of the jobs of a `--multirun`."""
    from hydra.core.hydra_config import HydraConfig

    return HydraConfig.initialized() and "num" in HydraConfig.get().job


def stop(message: str) -> NoReturn:
    """End the command with one line. Hydra would bury an exception's message under a traceback."""
    sys.exit(f"xentw: error: {message}")
