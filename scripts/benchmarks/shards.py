"""Class-sharded logits on gloo ranks of one thread each, beside torch's `loss_parallel`. Memory is one rank's.

`loss_parallel` has no smoothing or weights, so only xentw is given them.
"""

import argparse
import os
import statistics
import tempfile

from results import Row, save, use_huge_pages

use_huge_pages()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from measuring import Observation, observe, touch_memory  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import DTensor, Shard  # noqa: E402
from torch.distributed.tensor.parallel import loss_parallel  # noqa: E402

import xentw  # noqa: E402


def row_of(name: str, observations: list[Observation]) -> Row:
    seconds = min(observation.seconds for observation in observations)
    mib = statistics.median(observation.mib for observation in observations)
    return {"name": name, "seconds": float(f"{seconds:.4g}"), "mib": round(mib)}


def on_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", world_size=options.ranks, rank=rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    target, weight = torch.randint(options.classes, (options.rows,)), torch.rand(options.classes)
    target[::10] = -100
    torch.manual_seed(1 + rank)
    local = torch.randn(options.rows, options.classes // options.ranks)
    logits = DTensor.from_local(local, init_device_mesh("cpu", (options.ranks,)), [Shard(1)]).requires_grad_()

    def peer() -> None:
        with loss_parallel():
            torch.autograd.grad(F.cross_entropy(logits, target), logits)

    def ours(logits: torch.Tensor = logits) -> None:
        torch.autograd.grad(xentw.cross_entropy(logits, target, weight=weight, label_smoothing=0.1), logits)

    steps = {"`loss_parallel`": peer, "xentw": ours}
    samples: dict[str, list[Observation]] = {name: [] for name in steps}
    for _ in range(1 + options.rounds):  # every rank makes the same calls; the first round warms up
        for name, step in steps.items():
            touch_memory(6 * local.nbytes / 2**20)
            dist.barrier()
            samples[name].append(observe(step, local.device))
    dist.destroy_process_group()
    if rank == 0:
        unsharded, name = local.repeat(1, options.ranks).requires_grad_(), "xentw, unsharded on one rank"
        samples[name] = [observe(lambda: ours(unsharded), local.device) for _ in range(1 + options.rounds)]
        rows = [row_of(name, found[1:]) for name, found in samples.items()]
        save(options.output, "classes", rows, shape=[options.rows, options.classes], ranks=options.ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4096, "classes": 65536, "ranks": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--output", help="a JSON file to keep the table in")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (options, f"{folder}/store"), options.ranks)


if __name__ == "__main__":
    main()
