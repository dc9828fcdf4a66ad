"""Sum the logging outputs of our criterions over XLA devices in 32 bits: counts as int32, and the rest as float32.

fairseq all-reduces them in float64, and a TPU's compiler rejects that step. Counts are exact up to 2 ** 31 an update.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from fairseq.distributed import utils as distributed_utils
from torch import Tensor

from xentw.criterions.reports.sums import LoggingOutput
from xentw.repairs.patching import Call, Patches, around, repair

if TYPE_CHECKING:
    from fairseq.trainer import Trainer


@repair("fairseq.trainer", is_feature=True)
def xla_logs(trainer_module: ModuleType) -> Patches:
    """Sum the logs of xentw's criterions over XLA devices in 32 bits, since a TPU's compiler rejects float64."""

    def sum_in_32_bits(
        call: Call,
        self: "Trainer",
        logging_outputs: list[LoggingOutput],
        extra_stats_to_sum: Sequence[Tensor | float],
        ignore: bool,
    ) -> tuple[list[LoggingOutput], list[Tensor]]:
        if not (getattr(self, "tpu", False) and getattr(self.get_criterion(), "is_xentw", False)):
            return call()
        keys = list(logging_outputs[0]) if logging_outputs else []
        values = [torch.as_tensor(sum(log[key] for log in logging_outputs if key in log)) for key in keys]
        if ignore:
            values = [torch.zeros_like(value) for value in values]
        # Always floats, because the trainer turns a dummy batch's sample size into one, on that rank alone.
        values += [torch.as_tensor(extra).float() for extra in extra_stats_to_sum]
        sums = _all_reduce(values, self.device, self.data_parallel_process_group)
        summed_output: LoggingOutput = dict(zip(keys, sums, strict=False))
        summed_extras = sums[len(keys) :]
        return [summed_output] if logging_outputs else [], summed_extras

    yield around(trainer_module.Trainer, "_fast_stat_sync_sum", sum_in_32_bits)


def _all_reduce(values: Sequence[Tensor], device: torch.device, group: object) -> list[Tensor]:
    sums = list(values)
    # Counts widen again afterwards, because fairseq's meters add them up over an epoch in their own dtype.
    for sent, returned in ((torch.float32, torch.float32), (torch.int32, torch.int64)):
        alike = [index for index, value in enumerate(values) if value.is_floating_point() == sent.is_floating_point]
        if not alike:
            continue
        on_host = [index for index in alike if values[index].device.type == "cpu"]
        on_device = [index for index in alike if index not in on_host]
        # The host's numbers move as one vector: moved singly, a 0 or a 1 would become a constant, and so a new graph.
        vectors = []
        for indices in (on_host, on_device):
            if indices:
                vectors.append(torch.cat([values[index].to(sent).reshape(-1) for index in indices]).to(device))
        buffer = distributed_utils.all_reduce(torch.cat(vectors), group)
        order = on_host + on_device
        totals = buffer.split([values[index].numel() for index in order])
        for index, total in zip(order, totals, strict=True):
            sums[index] = total.reshape(values[index].shape).to(returned, copy=True)
    return sums
