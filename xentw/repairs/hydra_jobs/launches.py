"""Check the jobs of a sweep before a launcher gets them, in the process where the command was typed."""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw import files
from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command, searches
from xentw.repairs.hydra_jobs.folders import JobFolder
from xentw.repairs.patching import Call, Patches, around, repair, swapped

if TYPE_CHECKING:
    from hydra.core.plugins import Plugins
    from hydra.core.utils import JobReturn
    from hydra.plugins.launcher import Launcher
    from hydra.plugins.sweeper import Sweeper
    from omegaconf import DictConfig


@repair(command.MODULE, is_feature=True, protects=command.in_a_sweep)
def hydra_sweeps(_: ModuleType) -> Patches:
    """Stop a `--multirun` whose jobs would resume other jobs, and point a search the way of its objective."""
    from hydra.core.plugins import Plugins

    def guarded_sweeper(call: Call, self: "Plugins", config: "DictConfig", task_function: object) -> "Sweeper":
        if not isinstance(task_function, command.TaskFunction):
            return call()
        try:
            sweep = _Sweep(config, task_function)
        except ValueError as error:
            command.stop(str(error))
        make_launcher = functools.partial(sweep.stand_in_for_launcher, self.instantiate_launcher)
        with swapped(self, "instantiate_launcher", make_launcher):
            sweeper = call()
        sweeper.sweep = functools.partial(sweep.run, sweeper.sweep)
        return sweeper

    yield around(Plugins, "instantiate_sweeper", guarded_sweeper)


class _Sweep:
    """Stands between a sweeper and its launcher."""

    launcher: "Launcher"

    def __init__(self, config: "DictConfig", task_function: command.TaskFunction) -> None:
        from omegaconf import OmegaConf

        self.config = config
        self.task_function = task_function
        self.searched = searches.settle_direction(config)
        self.save_dirs: set[Path] = set()
        self.unwritten: dict[Path, str] = {}
        self.save_at_once = staticmethod(OmegaConf.save)

    def stand_in_for_launcher(self, make_launcher: Callable[..., "Launcher"], **arguments: object) -> "_Sweep":
        self.launcher = make_launcher(**arguments)
        return self

    def run(self, sweep: Callable[[list[str]], object], arguments: list[str]) -> object:
        """Call a sweeper's `sweep`. What it saves is written whole, and only once the jobs have passed their checks."""
        from omegaconf import OmegaConf

        def hold_back(config: "DictConfig", f: str | Path, resolve: bool = False) -> None:
            self.unwritten[Path(f).absolute()] = OmegaConf.to_yaml(config, resolve=resolve)

        with swapped(OmegaConf, "save", staticmethod(hold_back)):
            results = sweep(arguments)
        self._write_held_back()
        return results

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence["JobReturn"]:
        """As a launcher's method of that name."""
        from omegaconf import OmegaConf

        numbered = enumerate(job_overrides, start=initial_job_idx)
        folders = [self._checked_folder(overrides, number) for number, overrides in numbered]
        self._write_held_back()
        with swapped(OmegaConf, "save", self.save_at_once):  # The jobs' own files are not held back.
            results = self.launcher.launch(job_overrides, initial_job_idx=initial_job_idx)
        for folder, result in zip(folders, results, strict=True):
            self.task_function.note(folder, hydra_compat.returned_value(result))
        return results

    def _write_held_back(self) -> None:
        for path, text in self.unwritten.items():
            files.write_text(path, text)
        self.unwritten.clear()

    def _checked_folder(self, overrides: Sequence[str], number: int) -> Path:
        from hydra.core.global_hydra import GlobalHydra
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import open_dict, read_write

        config = GlobalHydra.instance().config_loader().load_sweep_config(self.config, list(overrides))
        path = hydra_compat.place_job(config, number)
        with swapped(HydraConfig.instance(), "cfg", None):
            HydraConfig.instance().set_config(config)  # for a path such as `${hydra:job.num}`
            cfg = copy.deepcopy(config)
            with read_write(cfg), open_dict(cfg):
                del cfg["hydra"]
            try:
                self._check(JobFolder.of(cfg, config.hydra, path))
            except ValueError as error:
                command.stop(str(error))
        return path

    def _check(self, folder: JobFolder) -> None:
        if not folder.cfg.checkpoint.no_save:
            if folder.save_dir in self.save_dirs:
                raise ValueError(
                    f"the jobs share {folder.save_dir}, so each would resume the one before; "
                    "give a checkpoint.save_dir inside each job's own folder, such as the default"
                )
            self.save_dirs.add(folder.save_dir)
        folder.check()

        objective = folder.objective()
        if self.searched is not None and objective != self.searched:
            raise ValueError(
                f"the search would {self.searched.direction} {self.searched.metric}, but the job in {folder.path} "
                f"would {objective.direction} {objective.metric}; name one checkpoint.best_checkpoint_metric for all"
            )
