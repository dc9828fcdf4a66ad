"""Count a rank's real batches when a dummy batch ends its `--update-freq` group.

A rank that runs out of data gets a dummy. If that comes last in a group, the trainer zeroes the whole group's sample
size and logs but keeps its gradient, which is then divided by too little.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.trainer"


def install(trainer_module: ModuleType) -> bool:
    @around(trainer_module.Trainer, "train_step")
    def dummies_first(original: Callable[..., Any], trainer: Any, samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        real = [sample for sample in samples if sample is not None and len(sample) > 0]
        dummies = len(samples) - len(real)
        if not (
            real and dummies and training.applies(trainer, "a dummy batch no longer hides the real ones before it")
        ):
            return original(trainer, samples, *args, **kwargs)
        # The dummies still run, since some models communicate in every forward pass.
        with mock.patch.object(trainer.task, "train_step", _with_silent_dummies(trainer.task.train_step)):
            return original(trainer, [None] * dummies + real, *args, **kwargs)

    return True


def _with_silent_dummies(task_step: Callable[..., Any]) -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        loss, sample_size, log = task_step(*args, **kwargs)
        if kwargs.get("ignore_grad"):
            return loss, _zero_like(sample_size), {key: _zero_like(value) for key, value in log.items()}
        return loss, sample_size, log

    return step


def _zero_like(value: Any) -> Any:
    return torch.zeros_like(value) if torch.is_tensor(value) else 0
