"""A launcher that runs each job in a new process, as those for joblib, Slurm and Ray do: `hydra/launcher=spawning`."""

import copyreg
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from hydra.core import utils
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.plugins.launcher import Launcher
from omegaconf import open_dict


@dataclass
class SpawningConfig:
    _target_: str = "hydra_plugins.spawning_launcher.SpawningLauncher"


ConfigStore.instance().store(group="hydra/launcher", name="spawning", node=SpawningConfig, package="hydra.launcher")


class SpawningLauncher(Launcher):
    def setup(self, config, task_function, hydra_context=None, config_loader=None):
        self.config = config
        self.arguments = {"task_function": task_function}
        if hydra_context is not None:  # A job uses only its callbacks.
            self.arguments["hydra_context"] = replace(hydra_context, config_loader=None)

    def launch(self, job_overrides, initial_job_idx):
        teach_pickle_fairseqs_enums()
        results = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            config = GlobalHydra.instance().config_loader().load_sweep_config(self.config, list(overrides))
            with open_dict(config):
                config.hydra.job.id = config.hydra.job.num = number
            runtime = Singleton.instance(utils.JobRuntime).conf
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(run_job, config, runtime, self.arguments).result())
        return results


def teach_pickle_fairseqs_enums():
    """fairseq makes them in a function. Real launchers use cloudpickle, which copes with that."""
    from fairseq.dataclass.constants import ChoiceEnum, StrEnumMeta

    copyreg.pickle(StrEnumMeta, lambda enum: (ChoiceEnum, (list(enum.__members__),)))


def run_job(config, runtime, arguments):
    teach_pickle_fairseqs_enums()
    utils.setup_globals()
    Singleton.instance(utils.JobRuntime).conf = runtime
    return utils.run_job(config=config, job_dir_key="hydra.sweep.dir", job_subdir_key="hydra.sweep.subdir", **arguments)
