"""Launch `--tpu` on several devices: torch-xla now starts a rank on each one, and refuses fairseq's count."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "torch_xla.distributed.xla_multiprocessing"


def install(multiprocessing: ModuleType) -> bool:
    from fairseq.distributed import utils as distributed

    @around(multiprocessing, "spawn")
    def on_every_device(original: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if fn is distributed.distributed_main:
            return original(_run_rank, *args, **{**kwargs, "nprocs": None})
        return original(fn, *args, **kwargs)

    return True


def _run_rank(index: int, main: Callable[..., Any], cfg: Any, kwargs: dict[str, Any]) -> None:
    """A rank's entry point. Unpickling it imports xentw, which `--user-dir` would do only after the ranks have met."""
    from fairseq.distributed import utils as distributed
    from torch_xla import runtime

    if (threads := runtime.addressable_device_count()) > 1:
        raise ValueError(
            f"torch-xla runs {threads} devices as threads of one process here, as on TPU v2 and v3, but fairseq keeps "
            "its rank and its meters in globals: use one device, or hardware with one device a process (TPU v4 on)"
        )
    if (asked := cfg.distributed_training.distributed_world_size) != (found := runtime.world_size()):
        raise ValueError(f"--distributed-world-size is {asked}, but torch-xla uses every device, and found {found}")
    distributed.distributed_main(index, main, cfg, kwargs)
