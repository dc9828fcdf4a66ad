"""Let `fairseq-validate` gather logging outputs of any size from its ranks.

It sends those of all its batches at once, through a buffer of 16 KiB that exists only on CUDA. A few dozen plain
batches fill that, and two with the histogram of `--report-median-ppl`.
"""

from types import ModuleType

import torch.distributed as dist
from fairseq import utils

from xentw.repairs.patching import Call, Patches, around, repair, swapped


@repair("fairseq_cli.validate", is_feature=True)
def validation_logs(command: ModuleType) -> Patches:
    """Gather logs of any size from the ranks of fairseq-validate, whose own buffer holds 16 KiB."""

    def validate(call: Call) -> object:
        with swapped(command.distributed_utils, "all_gather_list", _gather):
            return call()

    yield around(command, "main", validate)


def _gather(data: object, group: dist.ProcessGroup | None = None, max_size: int | None = None) -> list[object]:
    gathered: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, utils.move_to_cpu(data), group)
    return gathered
