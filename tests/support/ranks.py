"""Real data-parallel ranks, joined by gloo on loopback."""

import multiprocessing
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

from tests.support.commands import Process
from tests.support.training import train_arguments

_SERVER = multiprocessing.get_context("forkserver")  # The one that `commands` has preloaded.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(data, save_dir, *flags, own_flags=((), ()), **choices):
    """Start `fairseq-train` once for each entry of `own_flags`."""
    shared = ["--distributed-backend", "gloo", "--distributed-no-spawn", "--distributed-world-size", len(own_flags)]
    shared += ["--distributed-init-method", f"tcp://127.0.0.1:{free_port()}", *flags]
    return [
        Process("fairseq-train", *train_arguments(data, save_dir, *shared, "--distributed-rank", rank, *own, **choices))
        for rank, own in enumerate(own_flags)
    ]


def train_on_two_ranks(data, save_dir, *flags, **choices):
    """Return rank 0's result."""
    processes = start_ranks(data, save_dir, *flags, **choices)
    try:
        results = [process.finish(check=False) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(result.returncode for result in results), "\n".join(result.output[-4000:] for result in results)
    assert "training on 2 devices" in results[0].output
    return results[0]


def call_in_fork(function, *arguments):
    """Return `function(*arguments)`, run in a process that has imported fairseq and may change it freely."""
    with ProcessPoolExecutor(1, _SERVER) as pool:
        return pool.submit(function, *arguments).result()


def call_on_ranks(function, world_size=2):
    """Return `function(rank)` of each rank of a new process group. A collective that would hang raises."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(world_size, _SERVER) as pool:
        calls = [pool.submit(_join_and_call, function, rank, world_size, folder) for rank in range(world_size)]
        return [call.result() for call in calls]


def _join_and_call(function, rank, world_size, folder):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), world_size, rank)
    try:
        return function(rank)
    finally:
        dist.destroy_process_group()
