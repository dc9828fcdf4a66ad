"""Hydra's private names, and what differs between Hydra 1.0 (official fairseq's) and 1.3 (the fork's).

Hydra is imported inside the functions, so that a rename there breaks only what needs it.
"""

import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from omegaconf import DictConfig

# The function of `hydra.core.utils` that writes each file of a job's `.hydra`: (cfg, filename, output_dir).
SAVE_CONFIG = "_save_config"
# The module of the Optuna sweeper that imports `optuna`.
OPTUNA_SWEEPER = "hydra_plugins.hydra_optuna_sweeper._impl"

_OPTUNA_OPTION = r"^hydra\.sweeper\.(?:sampler\.(?=seed))?(n_trials|n_jobs|direction|storage|study_name|seed)="


def is_version_1_0() -> bool:
    import hydra

    return hydra.__version__.startswith("1.0.")


def error_printer() -> ModuleType:
    """The module whose `print_exception` shows a failed job's error."""
    from hydra._internal import utils

    return utils


def parse_command_line() -> Namespace:
    """`sys.argv` as Hydra reads it, with `config_name`, `config_dir`, `config_path` and `multirun`."""
    from hydra._internal.utils import get_args

    return get_args()


def config_exists(name: str, *, module: str, config_path: str, config_dir: str | None) -> bool:
    """Whether the main function of `module` would find the config `name`, given those two options."""
    from hydra._internal.config_repository import ConfigRepository
    from hydra._internal.utils import create_automatic_config_search_path

    places = create_automatic_config_search_path(None, module, config_path)
    if config_dir:
        places.append("command-line", f"file://{Path(config_dir).absolute()}")
    return ConfigRepository(places).config_exists(name)


def main(function: Callable[["DictConfig"], float], *, config_path: str, config_name: str) -> Callable[[], None]:
    """`hydra.main`, under which each job runs in its own folder."""
    import hydra

    # 1.1 is what newer versions assume, with a warning, for fairseq's own function.
    options = {} if is_version_1_0() else {"version_base": "1.1"}
    return hydra.main(config_path=config_path, config_name=config_name, **options)(function)


def job_folder(hydra_config: "DictConfig") -> Path:
    """The folder of the job that is running with that `hydra` section."""
    return Path.cwd() if is_version_1_0() else Path(hydra_config.runtime.output_dir)


def returned_folder(result: "JobReturn") -> Path:
    """The folder of the job that gave `result`."""
    return Path(result.working_dir if is_version_1_0() else result.hydra_cfg.hydra.runtime.output_dir).resolve()


def optuna_options(sweeper_config: "DictConfig") -> "DictConfig | None":
    """The part of `hydra.sweeper` that holds Optuna's `direction`. None under another sweeper."""
    if "hydra_optuna_sweeper" not in sweeper_config["_target_"]:
        return None
    return sweeper_config.optuna_config if is_version_1_0() else sweeper_config


def optuna_override(argument: str) -> str:
    """An override of Optuna's as Hydra 1.3 spells it, for the installed Hydra. 1.0 keeps them one level deeper."""
    if is_version_1_0():
        return re.sub(_OPTUNA_OPTION, r"hydra.sweeper.optuna_config.\1=", argument)
    return argument
