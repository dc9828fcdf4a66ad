"""`xentw sweep`: fairseq-hydra-train with a comparable objective, carrying on past jobs that fail."""

import logging
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# First, because it sets up logging: otherwise a module of fairseq's does so, at the DEBUG level.
from fairseq_cli import train  # noqa: F401

# isort: split
import hydra
from fairseq.dataclass.configs import FairseqConfig
from fairseq.dataclass.initialize import hydra_init
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_automatic_config_search_path, get_args
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import xentw.plugin  # noqa: F401  (also when the start-up hook is off)
from xentw.repairs import hydra_jobs
from xentw.sweeps import resuming

logger = logging.getLogger("xentw.sweep")

# Unlike `loss`, it means the same whatever the weights and smoothing.
DEFAULT_OBJECTIVE = "nll_loss"
HELP = f"""\
usage: xentw sweep --config-dir DIR --config-name NAME --multirun [KEY=VALUES ...]

Takes the arguments of fairseq-hydra-train (--hydra-help lists them), and returns each job's best validation score to
Hydra's sweeper. The objective is checkpoint.best_checkpoint_metric, by default {DEFAULT_OBJECTIVE}. A job that fails
gets no score, and the sweep goes on. A search needs the extra [sweep].

a grid:    criterion.label_smoothing=0.0,0.1 common.seed=1,2,3
a search:  hydra/sweeper=optuna hydra.sweeper.n_trials=20 'criterion.label_smoothing=interval(0.0,0.3)'
"""

# The only Optuna sweeper for Hydra 1.0 keeps its options one level deeper.
_OPTUNA_OPTION = r"^hydra\.sweeper\.(?:sampler\.(?=seed))?(n_trials|n_jobs|direction|storage|study_name|seed)="


class _Jobs:
    """The function that Hydra calls for each job."""

    def __init__(self) -> None:
        self.failed: list[Path] = []
        self.save_dirs: set[Path] = set()

    def __call__(self, cfg: Any) -> float:
        _check_direction(cfg)
        if (save_dir := Path(cfg.checkpoint.save_dir).resolve()) in self.save_dirs and any(save_dir.glob("*.pt")):
            sys.exit(f"xentw sweep: error: the jobs share {save_dir}, so each would resume the one before")
        self.save_dirs.add(save_dir)
        hydra_jobs.forget_patience()  # For every criterion here, or the scores would not compare.
        objective = cfg.checkpoint.best_checkpoint_metric
        try:
            score = hydra_jobs.run_job(cfg)
        except Exception as error:
            score = hydra_jobs.worst_score(cfg)
            logger.exception("this job failed")
            if isinstance(error, KeyError) and error.args == (objective,):
                logger.error("validation logs no %r; set checkpoint.best_checkpoint_metric to what it logs", objective)
        if score == hydra_jobs.worst_score(cfg):
            self.failed.append(Path.cwd())
        logger.info("best %s of this job: %g", objective, score)
        return score


def _check_direction(cfg: Any) -> None:
    """Optuna has a direction of its own, and would otherwise search for the worst settings without a word."""
    sweeper = OmegaConf.to_container(HydraConfig.get().sweeper, enum_to_str=True)
    direction = sweeper.get("optuna_config", sweeper).get("direction")
    maximize = cfg.checkpoint.maximize_best_checkpoint_metric
    if direction == ("minimize" if maximize else "maximize"):
        sys.exit(
            f"xentw sweep: error: hydra.sweeper.direction is {direction}, "
            f"but checkpoint.maximize_best_checkpoint_metric is {maximize}; make them agree"
        )


def _register_schema(config_name: str, config_dir: str | None, config_path: str | None) -> None:
    # Once the schema has the config's name, Hydra takes it for the config, and misses no file.
    places = create_automatic_config_search_path(None, "fairseq_cli.hydra_train", config_path or "../fairseq/config")
    if config_dir:
        places.append("command-line", f"file://{Path(config_dir).absolute()}")
    if not ConfigRepository(places).config_exists(config_name):
        names = config_dir and ", ".join(sorted(path.stem for path in Path(config_dir).glob("*.yaml")))
        raise ValueError(f"no config is named {config_name!r}; those in --config-dir are: {names or 'none'}")
    hydra_init(config_name)
    # The default itself changes, so that a config or an override that names an objective still wins.
    schema = OmegaConf.structured(FairseqConfig)
    schema.checkpoint.best_checkpoint_metric = DEFAULT_OBJECTIVE
    ConfigStore.instance().store(name=config_name, node=schema)


def main(argv: list[str]) -> int:
    if argv in ([], ["-h"], ["--help"]):
        print(HELP, end="")
        return 0
    if "hydra/sweeper=optuna" in argv:
        import_module("hydra_plugins.hydra_optuna_sweeper")  # Hydra would not say which extra is missing.
        if hydra.__version__.startswith("1.0."):
            argv = [re.sub(_OPTUNA_OPTION, r"hydra.sweeper.optuna_config.\1=", argument) for argument in argv]
    sys.argv = ["xentw sweep", *argv]
    options = get_args()
    _register_schema(options.config_name or "config", options.config_dir, options.config_path)
    if options.multirun:
        resuming.guard_used_folders()
    jobs = _Jobs()
    hydra_jobs.entry_point(jobs)()

    for folder in jobs.failed:
        print(f"xentw sweep: the job in {folder} failed or gave no score", file=sys.stderr)
    return 1 if jobs.failed else 0
