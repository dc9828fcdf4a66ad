"""Repairs of `--tpu`."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from xentw.repairs.patching import Call, Patch, Patches, around, for_new_process, repair

if TYPE_CHECKING:
    from fairseq.data.iterators import CountingIterator
    from fairseq.dataclass.configs import FairseqConfig


def _is_on_xla(cfg: "FairseqConfig") -> bool:
    return cfg.common.tpu


def _is_on_several_xla_devices(cfg: "FairseqConfig") -> bool:
    return cfg.common.tpu and cfg.distributed_training.distributed_world_size > 1


@repair("torch_xla.core.xla_model")
def xla_names(xla_model: ModuleType) -> Patches:
    """Supply what `--tpu` expects of an older torch-xla: `xrt_world_size`, `get_ordinal` and memory in kilobytes."""

    def in_kilobytes(call: Call) -> dict[str, float]:
        try:
            memory = call()
        except RuntimeError:  # Not every device reports its memory, and the trainer only logs it.
            return {"kb_free": math.nan, "kb_total": math.nan}
        total = memory["bytes_limit"]
        free = total - memory["bytes_used"]
        return {**memory, "kb_free": free / 1024, "kb_total": total / 1024}

    if not hasattr(xla_model, "xrt_world_size"):
        yield Patch(xla_model, "xrt_world_size", lambda: xla_model.runtime.world_size())
        yield Patch(xla_model, "get_ordinal", lambda: xla_model.runtime.global_ordinal())
        yield around(xla_model, "get_memory_info", in_kilobytes)


@repair("torch_xla.distributed.xla_multiprocessing")
def xla_launch(multiprocessing: ModuleType) -> Patches:
    """Launch `--tpu` on several devices: torch-xla now starts a rank on each one, and refuses fairseq's count."""
    from fairseq.distributed import utils as distributed

    def on_every_device(call: Call, fn: Callable[..., None], nprocs: int | None) -> object:
        if fn is distributed.distributed_main:
            return call(fn=for_new_process(_run_rank), nprocs=None)
        return call()

    yield around(multiprocessing, "spawn", on_every_device)


def _run_rank(index: int, main: Callable[..., None], cfg: "FairseqConfig", *others: object) -> None:
    from fairseq.distributed import utils as distributed
    from torch_xla import runtime

    threads = runtime.addressable_device_count()
    if threads > 1:
        raise ValueError(
            f"torch-xla runs {threads} devices as threads of one process here, as on TPU v2 and v3, but fairseq keeps "
            "its rank and its meters in globals: use one device, or hardware with one device a process (TPU v4 on)"
        )
    asked = cfg.distributed_training.distributed_world_size
    found = runtime.world_size()
    if asked != found:
        raise ValueError(f"--distributed-world-size is {asked}, but torch-xla uses every device, and found {found}")
    distributed.distributed_main(index, main, cfg, *others)


@repair("fairseq.utils", protects=_is_on_xla)
def xla_loader(utils: ModuleType) -> Patches:
    """Feed `--tpu` every batch, and record the true position in a mid-epoch checkpoint.

    fairseq counts the batches that torch-xla's thread has prefetched as consumed: it drops those fetched before it
    first looks, and a checkpoint skips the rest. Here a batch is taken only when it is used. fairseq's own workers and
    buffer still prepare batches ahead, on the host.
    """
    from fairseq.data import iterators

    def without_prefetch(call: Call, itr: "CountingIterator") -> "CountingIterator":
        xla_loader.announce("--tpu takes each batch only when it is used, so that none is skipped")
        return iterators.CountingIterator(_on_device(itr), start=itr.n, total=len(itr))

    if utils.xm is not None:
        yield around(utils, "tpu_data_loader", without_prefetch)


def _on_device(batches: Iterator[object]) -> Iterator[object]:
    import torch_xla
    from torch_xla.core.xla_model import send_cpu_data_to_device

    for batch in batches:
        torch_xla.sync()  # Ends the previous step's graph, as torch-xla's own loader does.
        (moved,) = send_cpu_data_to_device([batch], torch_xla.device())
        yield moved


@repair("fairseq.trainer", protects=_is_on_several_xla_devices)
def xla_tied_weights(module: ModuleType) -> Patches:
    """Keep shared embeddings shared under `--tpu` on several devices.

    Moving a model to XLA gives each use of a shared parameter its own copy. The trainer ties them again, but with
    several devices it does so before the move.
    """
    if module.utils.xm is None:
        return
    find_shared = module._catalog_shared_params
    set_by_path = module._set_module_by_path

    def move_then_tie(call: Call, args: Namespace, model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
        shared = find_shared(model) if args.tpu else []
        if shared:
            xla_tied_weights.announce("shared parameters stay shared on the XLA device")
            model.to(device)
        for first, *others in shared:
            for path in others:
                set_by_path(model, path, model.get_parameter(first))
        return call()

    yield around(module.models, "DistributedFairseqModel", move_then_tie)
