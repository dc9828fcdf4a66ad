"""Keep an Optuna search from seeking the worst trial, or from naming one without a score as its best."""

import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command
from xentw.repairs.hydra_jobs.objective import JobObjective
from xentw.repairs.patching import Call, Patch, Patches, around, repair

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from optuna import Study


@repair(command.MODULE, is_feature=True, protects=command.in_a_sweep)
def search_direction(_: ModuleType) -> Patches:
    """Point an Optuna search the way of its objective."""
    from hydra.core.plugins import Plugins

    def with_direction(call: Call, config: "DictConfig", task_function: object) -> object:
        if isinstance(task_function, command.TaskFunction):
            try:
                task_function.searched = _settle_direction(config)
            except ValueError as error:
                command.stop(str(error))
        return call()

    yield around(Plugins, "instantiate_sweeper", with_direction)


def _settle_direction(config: "DictConfig") -> JobObjective | None:
    """Point the search in a sweep's whole `config` the way of its objective, and return that. None for no search.

    Optuna has a direction of its own, which is to minimise unless told otherwise. Raises a ValueError if the user has
    named the wrong one.
    """
    from omegaconf import OmegaConf, read_write

    options = hydra_compat.optuna_options(config.hydra.sweeper)
    if options is None:
        return None
    objective = JobObjective.of(config)
    direction = OmegaConf.to_container(options, enum_to_str=True)["direction"]
    if direction == objective.direction:
        return objective

    is_named = direction != "minimize" or any(".direction=" in given for given in config.hydra.overrides.hydra)
    if is_named:
        better = "higher" if objective.maximize else "lower"
        raise ValueError(
            f"hydra.sweeper.direction is {direction}, but a {better} {objective.metric} is better; leave it out, since "
            "it follows checkpoint.best_checkpoint_metric and checkpoint.maximize_best_checkpoint_metric"
        )
    with read_write(options):
        options.direction = objective.direction
    return objective


@repair(hydra_compat.OPTUNA_SWEEPER, is_feature=True)
def failed_trials(sweeper: ModuleType) -> Patches:
    """Record a job with no score as a failed Optuna trial, and name no winner when all have failed."""
    from optuna.trial import TrialState

    def fail_without_a_score(call: Call, values: object) -> object:
        if command.MODULE in sys.modules and values in ([math.inf], [-math.inf]):
            return call(values=None, state=TrialState.FAIL)
        return call()

    def best_trial_or_stop(study: "Study") -> object:
        if command.MODULE in sys.modules and not study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
            command.stop("no job gave a score, so there is no best trial: each job's log says why")
        return best_trial(study)

    best_trial = sweeper.optuna.Study.best_trial.fget
    yield around(sweeper.optuna.Study, "tell", fail_without_a_score)
    yield Patch(sweeper.optuna.Study, "best_trial", property(best_trial_or_stop))
