"""Give a resumed run the batches of the unbroken one.

Some fairseq versions group sentences into batches with a seed that depends on the epoch in which the process started,
and keep those batches for all later epochs.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.tasks.fairseq_task"


def install(tasks: ModuleType) -> bool:
    unpatched = inspect.unwrap(tasks.FairseqTask.get_batch_iterator)
    if "make_batches" not in unpatched.__code__.co_varnames:
        return False

    @around(tasks.FairseqTask, "get_batch_iterator")
    def as_in_the_first_epoch(original: Callable[..., Any], task: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(unpatched).bind(task, *args, **kwargs)
        dataset, epoch = call.arguments["dataset"], call.arguments.get("epoch", 1)
        rebuilt_each_epoch = (
            call.arguments.get("disable_iterator_cache")
            or call.arguments.get("update_epoch_batch_itr")
            or not task.can_reuse_epoch_itr(dataset)
        )
        resuming = epoch > 1 and not rebuilt_each_epoch and dataset not in task.dataset_to_epoch_iter
        if not (resuming and training.applies(training.current_trainer(), "a resumed run keeps its batches")):
            return original(task, *args, **kwargs)
        call.arguments["epoch"] = 1
        batches = original(*call.args, **call.kwargs)
        batches.epoch = epoch
        dataset.set_epoch(epoch)
        return batches

    return True
