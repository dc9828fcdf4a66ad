"""Repairs of training on several ranks."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from xentw._compat.torch import ignore_in_ddp
from xentw.repairs.patching import Call, Patch, Patches, around, repair, swapped

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from fairseq.trainer import Trainer

Sample = Mapping[str, object] | None  # A dummy is None or empty.
ENCODER_COPIES = [f"{part}_{kind}" for part in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")]


def _accumulates_on_several_ranks(cfg: "FairseqConfig") -> bool:
    return cfg.distributed_training.distributed_world_size > 1 and max(cfg.optimization.update_freq) > 1


@repair("fairseq.trainer", protects=_accumulates_on_several_ranks)
def dummy_batch(module: ModuleType) -> Patches:
    """Count a rank's real batches when a dummy batch ends its `--update-freq` group.

    A rank that runs out of data gets a dummy. If that comes last in a group, the trainer zeroes the whole group's
    sample size and logs but keeps its gradient, which is then divided by too little.
    """

    def dummies_first(call: Call, self: "Trainer", samples: list[Sample]) -> object:
        if len(samples) > 1 and self.data_parallel_world_size > 1:
            # Only rank 0 logs, and it is never the one that runs out.
            dummy_batch.announce("a rank that runs out of data keeps the count of its last batches")
        real = [sample for sample in samples if sample is not None and len(sample) > 0]
        dummies = [None for sample in samples if sample is None or len(sample) == 0]
        if not (real and dummies):
            return call()
        task_step = self.task.train_step
        steps_taken = 0

        # The dummies still run, since some models communicate in every forward pass.
        def silent_for_dummies(*args: object, **kwargs: object) -> tuple[object, object, dict[str, object]]:
            nonlocal steps_taken
            is_dummy = kwargs.get("ignore_grad", steps_taken < len(dummies))
            steps_taken += 1
            loss, sample_size, log = task_step(*args, **kwargs)
            if is_dummy:
                return loss, _zero_like(sample_size), {key: _zero_like(value) for key, value in log.items()}
            return loss, sample_size, log

        with swapped(self.task, "train_step", silent_for_dummies):
            return call(samples=[*dummies, *real])

    yield around(module.Trainer, "train_step", dummies_first)


def _zero_like(value: object) -> torch.Tensor | int:
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else 0


@repair("fairseq.models.distributed_fairseq_model")
def pytorch_ddp(wrappers: ModuleType) -> Patches:
    """Let `--ddp-backend pytorch_ddp` run on CPU, and train a transformer without `--find-unused-parameters`.

    On CPU, torch refuses the `device_ids` that fairseq always passes. And fairseq 0.12.2 gives each encoder layer a
    second copy of its weights, for whose gradients DDP would wait in vain.
    """
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    class DistributedDataParallel(wrappers.DistributedDataParallel):  # type: ignore[name-defined]
        def __init__(self, module: torch.nn.Module, *args: object, **options: object) -> None:
            if all(parameter.is_cpu for parameter in module.parameters()):
                options.pop("device_ids", None)
                options.pop("output_device", None)
            layers = [name for name, each in module.named_modules() if isinstance(each, TransformerEncoderLayerBase)]
            ignore_in_ddp(module, [f"{layer}.{copy}" for layer in layers for copy in ENCODER_COPIES])
            super().__init__(module, *args, **options)

    yield Patch(wrappers, "DistributedDataParallel", DistributedDataParallel)
