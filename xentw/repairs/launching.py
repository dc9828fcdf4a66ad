"""Repairs of starting a command, and several ranks of it."""

import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from xentw.repairs.patching import Call, Patches, around, repair, swapped, use_the_imported_copy

if TYPE_CHECKING:
    from fairseq.dataclass.configs import DistributedTrainingConfig, FairseqConfig

_PACKAGE = Path(__file__).resolve().parent.parent


@repair("fairseq.options", is_feature=True)
def command_module(options: ModuleType) -> Patches:
    """Give `python -m fairseq_cli.train`, and so `torchrun -m`, the repairs of `fairseq-train`. Other commands too."""

    def before_main(call: Call) -> object:
        use_the_imported_copy("main")
        return call()

    yield around(options, "get_parser", before_main)


@repair("fairseq.utils", is_feature=True)
def user_dir(utils: ModuleType) -> Patches:
    """Accept `--user-dir xentw`, or the package's path, when xentw is already loaded.

    fairseq looks for a bare name only beside itself and in the working directory, and refuses a loaded package as "not
    globally unique" unless the path is spelled exactly as it was imported. Only the plugin installs repairs, so here
    nothing is left to import.
    """

    def unless_it_is_xentw(call: Call, args: object) -> None:
        folder = getattr(args, "user_dir", None)
        is_xentw = folder is not None and (Path(folder) == Path("xentw") or Path(folder).resolve() == _PACKAGE)
        if not is_xentw:
            call()

    yield around(utils, "import_user_module", unless_it_is_xentw)


def _launched_processes() -> int:
    """How many processes torchrun has started, or a launcher that sets the same variables."""
    is_launched = os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}
    return int(os.environ["WORLD_SIZE"]) if is_launched else 1


def _trains_beside_others(cfg: "FairseqConfig") -> bool:
    return cfg.distributed_training.distributed_world_size == 1 and _launched_processes() > 1


@repair("fairseq.distributed.utils", protects=_trains_beside_others)
def torchrun_job(distributed: ModuleType) -> Patches:
    """Make one job of torchrun's processes, also without `--distributed-world-size`.

    Some fairseq versions ignore torchrun when the world size is 1, its default with at most one GPU in sight. Each
    process then trains alone, and all write the same checkpoints.
    """

    def join_the_others(call: Call, cfg: "DistributedTrainingConfig") -> None:
        call()
        processes = _launched_processes()
        is_alone = cfg.distributed_init_method is None and cfg.distributed_world_size == 1
        if processes == 1 or not is_alone:
            return
        if cfg.tpu:
            raise ValueError(
                f"torchrun has started {processes} processes, and under --tpu each would train alone: start "
                "fairseq once, with --distributed-world-size set to the number of devices"
            )
        if int(os.environ["RANK"]) == 0:
            torchrun_job.announce(f"torchrun's {processes} processes run as one job")
        cfg.distributed_world_size = processes
        call()

    yield around(distributed, "infer_init_method", join_the_others)


@repair("fairseq.distributed.utils")
def cpu_torchrun(distributed: ModuleType) -> Patches:
    """Start under torchrun on a machine without GPUs, where some fairseq versions divide by the number of GPUs."""

    def with_at_least_one_device(call: Call) -> None:
        devices = max(1, torch.cuda.device_count())
        with swapped(torch.cuda, "device_count", lambda: devices):
            call()

    if "device_count" in distributed._infer_torch_distributed_launch_init.__code__.co_names:
        yield around(distributed, "_infer_torch_distributed_launch_init", with_at_least_one_device)


@repair("fairseq.distributed.utils")
def cpu_backend(distributed: ModuleType) -> Patches:
    """Join ranks on CPU through gloo, where the default `--distributed-backend`, NCCL, serves only GPUs."""
    from omegaconf import DictConfig

    def through_gloo(call: Call, cfg: "FairseqConfig") -> int:
        if isinstance(cfg, DictConfig) and cfg.distributed_training.distributed_backend == "nccl":
            is_on_cpu = not cfg.common.tpu and (cfg.common.cpu or not torch.cuda.is_available())
            if is_on_cpu:
                cfg.distributed_training.distributed_backend = "gloo"
        return call()

    yield around(distributed, "distributed_init", through_gloo)
