"""Repairs of training on several ranks."""

import inspect
import os
from typing import Any

import torch

from xentw.repairs.patching import Call, Patch, Patches, around, logger, repair, swapped


@repair("fairseq.trainer")
def dummy_batch(module: Any) -> Patches:
    """Count a rank's real batches when a dummy batch ends its `--update-freq` group.

    A rank that runs out of data gets a dummy. If that comes last in a group, the trainer zeroes the whole group's
    sample size and logs but keeps its gradient, which is then divided by too little.
    """

    def dummies_first(call: Call, self: Any, samples: list[Any]) -> Any:
        real = [sample for sample in samples if sample is not None and len(sample) > 0]
        dummies = len(samples) - len(real)
        if not (real and dummies):
            return call()
        dummy_batch.announce("a dummy batch no longer hides the real ones before it")
        task_step, is_dummy = self.task.train_step, iter([True] * dummies)

        # The dummies still run, since some models communicate in every forward pass.
        def silent_for_dummies(*args: Any, **kwargs: Any) -> Any:
            by_position = next(is_dummy, False)
            loss, sample_size, log = task_step(*args, **kwargs)
            if kwargs.get("ignore_grad", by_position):
                return loss, _zero_like(sample_size), {key: _zero_like(value) for key, value in log.items()}
            return loss, sample_size, log

        with swapped(self.task, "train_step", silent_for_dummies):
            return call(samples=[None] * dummies + real)

    yield around(module.Trainer, "train_step", dummies_first)


def _zero_like(value: Any) -> Any:
    return torch.zeros_like(value) if torch.is_tensor(value) else 0


@repair("fairseq.models.distributed_fairseq_model")
def cpu_ddp(wrappers: Any) -> Patches:
    """Let `--ddp-backend pytorch_ddp` run on CPU, where torch refuses the `device_ids` that fairseq always passes."""

    class DistributedDataParallel(wrappers.DistributedDataParallel):
        def __init__(self, module: torch.nn.Module, *args: Any, **options: Any) -> None:
            if all(parameter.is_cpu for parameter in module.parameters()):
                options = {name: options[name] for name in options.keys() - {"device_ids", "output_device"}}
            super().__init__(module, *args, **options)

    yield Patch(wrappers, "DistributedDataParallel", DistributedDataParallel)


@repair("fairseq.models")
def unused_parameters(models: Any) -> Patches:
    """Let `--ddp-backend pytorch_ddp` train a transformer without `--find-unused-parameters`.

    fairseq 0.12.2 gives each encoder layer a second copy of its weights, for inference. DDP waits for their gradients,
    which never come.
    """
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    copies = [f"{part}_{kind}" for part in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")]

    def ignoring_copies(call: Call, model: Any) -> Any:
        layers = [name for name, layer in model.named_modules() if isinstance(layer, TransformerEncoderLayerBase)]
        ignored = [f"{layer}.{copy}" for layer in layers for copy in copies]
        ignored += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return call()

    if "fc1_weight" in inspect.unwrap(TransformerEncoderLayerBase.__init__).__code__.co_names:
        yield around(models, "DistributedFairseqModel", ignoring_copies)


@repair("fairseq.distributed.utils")
def cpu_torchrun(distributed: Any) -> Patches:
    """Start under torchrun on a machine without GPUs, where some fairseq versions divide by the number of GPUs.

    Those versions also ignore torchrun when `--distributed-world-size` is 1, its default on CPU. That gets a warning.
    """

    def read_environment(call: Call, cfg: Any) -> Any:
        under_torchrun = os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}
        if under_torchrun and cfg.distributed_init_method is None and not cfg.tpu:
            size = int(os.environ["WORLD_SIZE"])
            if cfg.distributed_world_size == 1 and size > 1:
                logger.warning("each of torchrun's processes is running alone: add --distributed-world-size %d", size)
            elif cfg.distributed_world_size > 1 and torch.cuda.device_count() == 0:
                cfg.distributed_init_method = "env://"
                cfg.distributed_world_size = size
                cfg.distributed_rank = int(os.environ["RANK"])
                cfg.distributed_no_spawn = True
        return call()

    if "device_count" in distributed._infer_torch_distributed_launch_init.__code__.co_names:
        yield around(distributed, "infer_init_method", read_environment)
