"""`fairseq-train`, on a stand-in for a TPU VM with two chips.

torch-xla's own launcher starts two processes, each with one XLA CPU device. Those cannot reach one another, so gloo
carries their collectives, through the file that `XLA_GLOO_STORE` names. Each process imports this module first.
"""

import os
from types import SimpleNamespace

from fairseq_cli.train import cli_main  # First, because whatever is imported first sets the format of the log.

# isort: split
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt

CHIPS = 2


def join(rank, world_size):
    # A bare backend, because fairseq takes other paths once torch.distributed is initialised.
    gloo = dist.ProcessGroupGloo(dist.FileStore(os.environ["XLA_GLOO_STORE"], world_size), rank, world_size)

    def all_reduce(reduce_type, inputs, scale=1.0, groups=None):
        assert reduce_type == "sum"
        tensors = [inputs] if torch.is_tensor(inputs) else inputs
        torch_xla.sync()
        for tensor in tensors:
            host = tensor.cpu()
            gloo.allreduce([host]).wait()
            tensor.copy_((host if scale == 1 else host * scale).to(tensor.device))
        return inputs

    xm.all_reduce = all_reduce
    xm.rendezvous = lambda tag: gloo.barrier().wait()
    torch_xla.runtime.world_size = lambda: world_size
    torch_xla.runtime.global_ordinal = lambda: rank


def merge(results):
    """Each process calls its only device 0, which torch-xla's check of the results would refuse."""
    return dict(results)


pjrt.plugins = SimpleNamespace(
    using_dynamic_plugins=lambda: True,
    default=lambda: SimpleNamespace(physical_chip_count=lambda: CHIPS, configure_multiprocess=join),
)
pjrt._merge_replica_results = merge

if __name__ == "__main__":
    cli_main()
