"""Feed `--tpu` every batch, and record the true position in a mid-epoch checkpoint.

fairseq counts the batches that torch-xla's thread has prefetched as consumed: it drops those fetched before it first
looks, and a checkpoint skips the rest. Here a batch is taken only when it is used. fairseq's own workers and buffer
still prepare batches ahead, on the host.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.utils"


def install(utils: ModuleType) -> bool:
    if utils.xm is None:
        return False
    from fairseq.data.iterators import CountingIterator

    @around(utils, "tpu_data_loader")
    def without_prefetch(original: Callable[[Any], Any], itr: Any) -> Any:
        trainer = training.current_trainer()
        if not training.applies(trainer, "--tpu takes each batch only when it is used, so that none is skipped"):
            return original(itr)
        return CountingIterator(_on_device(itr, trainer.device), start=itr.n, total=len(itr))

    return True


def _on_device(batches: Iterator[Any], device: Any) -> Iterator[Any]:
    import torch_xla
    from torch_xla.core.xla_model import send_cpu_data_to_device

    for batch in batches:
        torch_xla.sync()  # Ends the previous step's graph, as torch-xla's own loader does.
        yield send_cpu_data_to_device([batch], device)[0]
