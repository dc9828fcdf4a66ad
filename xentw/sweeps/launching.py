"""Run `fairseq-hydra-train` so that a sweep goes on past the jobs that fail."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

# First, because it sets up logging: otherwise a module of fairseq's does so, at the DEBUG level.
from fairseq_cli import hydra_train, train  # noqa: F401

# isort: split
from fairseq.dataclass import initialize
from fairseq.dataclass.configs import FairseqConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

import xentw.plugin  # noqa: F401  (also when the start-up hook is off)
from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command
from xentw.repairs.hydra_jobs.objective import JobObjective
from xentw.repairs.patching import swapped

logger = logging.getLogger("xentw.sweep")


def run_sweep(arguments: list[str]) -> list[Path]:
    """Run what `arguments` describe to `fairseq-hydra-train`. Returns the folders of the jobs that gave no score."""
    if "hydra/sweeper=optuna" in arguments:
        import_module("hydra_plugins.hydra_optuna_sweeper")  # Hydra would not say which extra is missing.
        arguments = [hydra_compat.optuna_override(argument) for argument in arguments]
    with swapped(sys, "argv", ["xentw sweep", *arguments]):
        options = hydra_compat.parse_command_line()
        config_name = options.config_name or "config"
        # Once fairseq's schema has the config's name, Hydra takes it for the config, and misses no file.
        _check_config_exists(config_name, options.config_dir, options.config_path or command.CONFIG_PATH)
        initialize.hydra_init(config_name)  # By its module, since the plugin may have wrapped it after the import.
        with _job_results() as results:
            command.TaskFunction(_score_or_worst).main()
    return [hydra_compat.returned_folder(result) for result in results if not math.isfinite(result.return_value)]


@contextmanager
def _job_results() -> Iterator[list[JobReturn]]:
    """Collect the results of the jobs that are launched in the block, in whichever process they run."""
    results: list[JobReturn] = []
    plugins = Plugins.instance()
    make_launcher = plugins.instantiate_launcher

    def make_watched_launcher(**arguments: object) -> Launcher:
        launcher = make_launcher(**arguments)
        launch = launcher.launch

        def launch_and_collect(job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
            batch = launch(job_overrides, initial_job_idx=initial_job_idx)
            results.extend(batch)
            return batch

        launcher.launch = launch_and_collect
        return launcher

    with swapped(plugins, "instantiate_launcher", make_watched_launcher):
        yield results


def _check_config_exists(name: str, config_dir: str | None, config_path: str) -> None:
    if hydra_compat.config_exists(name, module=command.MODULE, config_path=config_path, config_dir=config_dir):
        return
    known = sorted(path.stem for path in Path(config_dir).glob("*.yaml")) if config_dir else []
    raise ValueError(f"no config is named {name!r}; those in --config-dir are: {', '.join(known) or 'none'}")


def _score_or_worst(cfg: FairseqConfig) -> float:
    objective = JobObjective.of(cfg)
    objective.write_into(cfg)
    try:
        score = command.run_job(cfg)
    except Exception:
        if not command.in_a_sweep(cfg):
            raise
        logger.exception("this job failed")
        return objective.worst
    logger.info("best %s of this job: %g", objective.metric, score)
    return score
