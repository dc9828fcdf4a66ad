"""Repairs of `fairseq-hydra-train`, and what `xentw sweep` builds on."""

import functools
import importlib
import importlib.util
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import Call, Patch, Patches, around, logger, repair, swapped

_COMMAND = "fairseq_cli.hydra_train"
# Each key that names an input, and the value of it that is a keyword and not a path.
_INPUTS = {
    "task.data": None,
    "criterion.class_weights": None,
    "criterion.smoothing_prior": "unigram",
    "criterion.teacher": None,
    "checkpoint.finetune_from_model": None,
    "checkpoint.restore_file": "checkpoint_last.pt",
    "common.user_dir": None,
}


@repair("fairseq.dataclass.initialize")
def hydra_module(initialize: Any) -> Patches:
    """Give `python -m fairseq_cli.hydra_train`, and so `torchrun -m`, the repairs of `fairseq-hydra-train`."""

    def use_the_imported_copy(call: Call) -> Any:
        # The command's last step before it calls its `hydra_main`. Run as `__main__`, it has passed no import hook.
        script = vars(sys.modules["__main__"])
        spec = importlib.util.find_spec(_COMMAND) if {"_hydra_main", "__file__"} <= script.keys() else None
        if spec and spec.origin and Path(spec.origin).resolve() == Path(script["__file__"]).resolve():
            script["hydra_main"] = importlib.import_module(_COMMAND).hydra_main
        return call()

    yield around(initialize, "hydra_init", use_the_imported_copy)


@repair("fairseq.trainer")
def hydra_base_layers(module: Any) -> Patches:
    """Let a Hydra job save and load checkpoints when its model config does not mention `base_layers`.

    The trainer asks `getattr(cfg.model, "base_layers", 0) > 0`, and OmegaConf 2.0 answers None for a missing key.
    """
    from omegaconf import DictConfig, open_dict

    def supply_default(call: Call, self: Any) -> None:
        call()
        if isinstance(model := self.cfg.model, DictConfig) and getattr(model, "base_layers", 0) is None:
            with open_dict(model):
                model.base_layers = 0

    if getattr(DictConfig({}), "base_layers", 0) is None:
        yield around(module.Trainer, "__init__", supply_default)


@repair(_COMMAND)
def hydra_errors(_: Any) -> Patches:
    """Show a failed Hydra job's own error, where Hydra 1.0 prints it with a keyword that Python 3.10 removed."""
    import hydra
    from hydra._internal import utils

    if hydra.__version__.startswith("1.0."):
        yield Patch(utils, "print_exception", lambda etype, value, tb: traceback.print_exception(value))


@repair("fairseq.checkpoint_utils")
def hydra_job_state(checkpoint_utils: Any) -> Patches:
    """Start each `--multirun` job without the previous job's best score and patience.

    fairseq keeps both as attributes of functions, and Hydra runs all jobs in one process. So a job that is worse than
    an earlier one writes no `checkpoint_best.pt`, and stops early although it is still improving.
    """
    from hydra.core.hydra_config import HydraConfig

    def forget_previous_job(call: Call, trainer: Any) -> Any:
        if HydraConfig.initialized():
            vars(checkpoint_utils.save_checkpoint).pop("best", None)
            # Patience decides how long a job trains, and so changes its numbers.
            is_counting = hasattr(importlib.import_module("fairseq_cli.train").should_stop_early, "best")
            if is_counting and training.applies(trainer, "each job has its own patience"):
                forget_patience()
        return call()  # A resumed job gets its own best score back.

    yield around(checkpoint_utils, "load_checkpoint", forget_previous_job)


def forget_patience() -> None:
    from fairseq_cli import train

    vars(train.should_stop_early).pop("best", None)  # Without a best score, fairseq starts its count again.


@repair(_COMMAND)
def hydra_paths(hydra_train: Any) -> Patches:
    """Find a Hydra job's inputs from the folder where the command was typed, although the job runs in its own."""
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    def anchored(path: str) -> str:
        from_launch = Path(HydraConfig.get().runtime.cwd) / path
        return str(from_launch) if not Path(path).exists() and from_launch.exists() else path

    def anchor_inputs(call: Call, cfg: Any) -> Any:
        for key, keyword in _INPUTS.items() if HydraConfig.initialized() else ():
            value = OmegaConf.select(cfg, key)
            if isinstance(value, str) and value != keyword:
                paths = value.split(os.pathsep) if key == "task.data" else [value]  # Shards.
                if (found := os.pathsep.join(map(anchored, paths))) != value:
                    OmegaConf.update(cfg, key, found, merge=False)
        return call()

    yield around(hydra_train, "_hydra_main", anchor_inputs)


@repair(_COMMAND)
def hydra_score(hydra_train: Any) -> Patches:
    """Return each job's best validation score to Hydra's sweeper, and note a crash in the job's own log.

    fairseq computes the mean of all validations in place of the best, and then returns None.
    """
    yield around(hydra_train, "_hydra_main", _best_score)
    yield Patch(hydra_train, "hydra_main", entry_point(lambda cfg: hydra_train._hydra_main(cfg)))


def run_job(cfg: Any) -> float:
    """Train, and return the best score, also when `hydra_score` is skipped."""
    job = functools.partial(importlib.import_module(_COMMAND)._hydra_main, cfg)
    return job() if hydra_score.state == "active" else _best_score(job, cfg)


def entry_point(job: Callable[[Any], float]) -> Callable[[], None]:
    """`fairseq-hydra-train`'s main function, with `job` as its body."""
    import hydra

    def hydra_main(cfg: Any) -> float:
        return job(cfg)

    # Hydra finds fairseq's configs, and names the log, after the function's module.
    hydra_main.__module__ = _COMMAND
    # 1.1 is what newer versions assume, with a warning, for fairseq's own function.
    compatibility = {"version_base": "1.1"} if hasattr(hydra, "version") else {}
    return hydra.main(config_path="../fairseq/config", config_name="config", **compatibility)(hydra_main)


def worst_score(cfg: Any) -> float:
    return -math.inf if cfg.checkpoint.maximize_best_checkpoint_metric else math.inf


def _best(scores: list[float], cfg: Any) -> float:
    choose = max if cfg.checkpoint.maximize_best_checkpoint_metric else min
    return choose(filter(math.isfinite, scores), default=worst_score(cfg))


def _best_score(call: Callable[[], Any], cfg: Any) -> float:
    hydra_train = importlib.import_module(_COMMAND)
    # Training may take place in spawned processes, so the score comes back through files.
    with tempfile.TemporaryDirectory(prefix="xentw-") as folder:
        with swapped(hydra_train, "pre_main", functools.partial(_train_and_leave_score, hydra_train.pre_main, folder)):
            try:
                call()
            except Exception as error:
                # The words are those of fairseq's own line under `common.suppress_crashes`.
                logger.error("Crashed! %s: %s", type(error).__name__, error)
                raise
        return _best([float(file.read_text()) for file in Path(folder).iterdir()], cfg)


def _train_and_leave_score(main: Callable[..., None], folder: str, cfg: Any, *args: Any, **kwargs: Any) -> None:
    from fairseq_cli import train

    importlib.import_module("xentw.plugin")  # In a spawned rank, with the start-up hook off.
    scores: list[float] = []
    validate = train.validate

    # `save_checkpoint.best` alone would miss the validations between saves.
    def record(*args: Any, **kwargs: Any) -> list[float]:
        by_subset = validate(*args, **kwargs)
        scores.append(float(by_subset[0]))
        return by_subset

    with swapped(train, "validate", record):
        main(cfg, *args, **kwargs)
    scores.append(float(getattr(train.checkpoint_utils.save_checkpoint, "best", math.nan)))  # From before a resume.
    Path(folder, str(os.getpid())).write_text(repr(_best(scores, cfg)))


@repair("hydra_plugins.hydra_optuna_sweeper._impl")
def failed_trials(sweeper: Any) -> Patches:
    """Record a job with no score as a failed Optuna trial, and name no winner when all have failed."""
    from optuna.trial import TrialState

    def fail_without_a_score(call: Call, values: Any, state: Any) -> Any:
        no_score = _COMMAND in sys.modules and values in ([math.inf], [-math.inf])
        return call(values=None, state=TrialState.FAIL) if no_score else call()

    def explain_no_winner(call: Call) -> Any:
        try:
            return call()
        except ValueError as error:
            if str(error) in ("No trials are completed yet.", "Record does not exist."):  # In memory, or in a database.
                sys.exit("no job gave a score, so there is no best trial: each job's log says why")
            raise

    yield around(sweeper.optuna.Study, "tell", fail_without_a_score)
    yield around(sweeper.OptunaSweeperImpl, "sweep", explain_no_winner)
