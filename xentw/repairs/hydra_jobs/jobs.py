"""Repairs of a single Hydra job: how it starts, what it inherits, and what it writes."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw import files
from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command, folders, inputs
from xentw.repairs.patching import Call, Patch, Patches, around, repair

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from fairseq.trainer import Trainer
    from omegaconf import DictConfig


@repair("fairseq.dataclass.initialize")
def hydra_module(initialize: ModuleType) -> Patches:
    """Give `python -m fairseq_cli.hydra_train`, and so `torchrun -m`, the repairs of `fairseq-hydra-train`."""

    def use_the_imported_copy(call: Call) -> object:
        # The command's last step before it calls its `hydra_main`. Run as `__main__`, it has passed no import hook.
        script = vars(sys.modules["__main__"])
        if "_hydra_main" in script and "__file__" in script:
            spec = importlib.util.find_spec(command.MODULE)
            if spec and spec.origin and Path(spec.origin).resolve() == Path(script["__file__"]).resolve():
                script["hydra_main"] = importlib.import_module(command.MODULE).hydra_main
        return call()

    yield around(initialize, "hydra_init", use_the_imported_copy)


@repair("fairseq.trainer")
def hydra_base_layers(module: ModuleType) -> Patches:
    """Let a Hydra job save and load checkpoints when its model config does not mention `base_layers`.

    The trainer asks `getattr(cfg.model, "base_layers", 0) > 0`, and OmegaConf 2.0 answers None for a missing key.
    """
    from omegaconf import DictConfig, open_dict

    def supply_default(call: Call, self: "Trainer") -> None:
        call()
        model = self.cfg.model
        if isinstance(model, DictConfig) and getattr(model, "base_layers", 0) is None:
            with open_dict(model):
                model.base_layers = 0

    if getattr(DictConfig({}), "base_layers", 0) is None:
        yield around(module.Trainer, "__init__", supply_default)


@repair(command.MODULE)
def hydra_errors(_: ModuleType) -> Patches:
    """Show a failed Hydra job's own error, where Hydra 1.0 prints it with a keyword that Python 3.10 removed."""

    def print_exception(etype: object, value: BaseException, tb: object) -> None:
        traceback.print_exception(value)

    if hydra_compat.is_version_1_0():
        yield Patch(hydra_compat.error_printer(), "print_exception", print_exception)


@repair("fairseq.checkpoint_utils", protects=command.in_a_sweep)
def hydra_job_state(checkpoint_utils: ModuleType) -> Patches:
    """Start each `--multirun` job without the previous job's best score and patience.

    fairseq keeps both as attributes of functions, and Hydra runs all jobs in one process. So a job that is worse than
    an earlier one writes no `checkpoint_best.pt`, and stops early although it is still improving.
    """
    from hydra.core.hydra_config import HydraConfig

    def forget_previous_job(call: Call) -> object:
        if HydraConfig.initialized():
            vars(checkpoint_utils.save_checkpoint).pop("best", None)
            # Without a best score, fairseq starts its count again.
            patience = vars(importlib.import_module("fairseq_cli.train").should_stop_early)
            if patience.pop("best", None) is not None:
                hydra_job_state.announce("each job has its own patience")
        return call()  # A resumed job gets its own back.

    yield around(checkpoint_utils, "load_checkpoint", forget_previous_job)


@repair(command.MODULE)
def hydra_paths(hydra_train: ModuleType) -> Patches:
    """Find a Hydra job's inputs from the folder where the command was typed, although the job runs in its own."""

    def anchor_inputs(call: Call, cfg: "FairseqConfig") -> object:
        inputs.anchor(cfg, inputs.Places.here())
        return call()

    yield around(hydra_train, "_hydra_main", anchor_inputs)


@repair(command.MODULE, is_feature=True)
def hydra_notes(_: ModuleType) -> Patches:
    """Write each file in a job's `.hydra` whole or not at all, and note there what a resumed sweep must know."""
    from hydra.core import utils
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    def save_whole(call: Call, cfg: "DictConfig", filename: str, output_dir: Path) -> None:
        output_dir.mkdir(parents=True, exist_ok=True)
        # The last moment at which the folder still holds the earlier job's config. Hydra then gives `cfg` to the job.
        if filename == folders.CONFIG and "checkpoint" in cfg and command.in_a_sweep(cfg):
            hydra = HydraConfig.get()
            folder = folders.JobFolder.of(cfg, hydra, hydra_compat.job_folder(hydra))
            folder.objective().write_into(cfg)
            folder.note_inputs()
        files.write_text(output_dir / filename, OmegaConf.to_yaml(cfg))

    yield around(utils, hydra_compat.SAVE_CONFIG, save_whole)
