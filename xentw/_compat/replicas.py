"""Private names of torch's DistributedDataParallel and of torch-xla. Each is looked up only when it is used."""

import sys
from collections.abc import Iterable

import torch


def ignore_in_ddp(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Make DistributedDataParallel leave these parameters of `model` alone, beside those that it already does."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def xla_has_started() -> bool:
    """Whether this process uses XLA. Every public way to ask would start it."""
    torch_xla = sys.modules.get("torch_xla")
    return torch_xla is not None and torch_xla._XLAC._xla_runtime_is_initialized()
