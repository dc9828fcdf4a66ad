"""Keep an Optuna search from seeking the worst trial, or from naming one without a score as its best."""

import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command
from xentw.repairs.hydra_jobs.objective import Objective
from xentw.repairs.patching import Call, Patches, around, repair

if TYPE_CHECKING:
    from omegaconf import DictConfig

_NO_TRIAL_IN_MEMORY = "No trials are completed yet."
_NO_TRIAL_IN_STORAGE = "Record does not exist."


def settle_direction(config: "DictConfig") -> Objective | None:
    """Point the search in a sweep's whole `config` the way of its objective, and return that. None for no search.

    Optuna has a direction of its own, which is to minimise unless told otherwise. Raises a ValueError if the user has
    named the wrong one.
    """
    from omegaconf import OmegaConf, read_write

    options = hydra_compat.optuna_options(config.hydra.sweeper)
    if options is None:
        return None
    objective = Objective.of(config)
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

    def explain_no_winner(call: Call) -> object:
        try:
            return call()
        except ValueError as error:
            if str(error) in (_NO_TRIAL_IN_MEMORY, _NO_TRIAL_IN_STORAGE):
                command.stop("no job gave a score, so there is no best trial: each job's log says why")
            raise

    yield around(sweeper.optuna.Study, "tell", fail_without_a_score)
    yield around(sweeper.OptunaSweeperImpl, "sweep", explain_no_winner)
