"""Logging outputs, summed by XLA's own collectives over two CPU devices: two threads of one process."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.support.ranks import call_in_fork
from xentw.utils import reduce_logging_outputs

pytestmark = pytest.mark.xla


def _fence_collectives():
    """On CPU a collective aborts unless the threads reach it together and then launch it one at a time."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    barrier, lock, all_reduce = threading.Barrier(2, timeout=300), threading.Lock(), xm.all_reduce

    def fenced(*args, **kwargs):
        torch_xla.sync(wait=True)
        barrier.wait()
        result = all_reduce(*args, **kwargs)
        with lock:
            torch_xla.sync()
        barrier.wait()
        xm.wait_device_ops()
        return result

    xm.all_reduce = fenced


def _on_one_device():
    import torch_xla
    from fairseq.distributed import utils as distributed
    from fairseq.trainer import Trainer

    device, rank = torch_xla.device(), torch_xla.runtime.global_ordinal()
    loss, ntokens = [(6.0, 3), (2.0, 5)][rank]
    log = {
        "loss": torch.tensor(loss).to(device),
        "ntokens": ntokens,
        "counts": torch.tensor([2**24 + rank, 1, 2**40 + rank]).to(device),
    }
    outcomes = {"ours": reduce_logging_outputs([log, log]), "alone": reduce_logging_outputs(log, [[0], [1]])}
    try:
        reduce_logging_outputs({f"name {rank}": 1})
    except ValueError as error:
        outcomes["error"] = str(error)

    trainer = SimpleNamespace(device=device, data_parallel_process_group=distributed.get_data_parallel_group())
    (sums,), (sample_size,) = Trainer._fast_stat_sync_sum(trainer, [log, log], torch.tensor(0.25 + rank).to(device))
    outcomes["fairseq"] = Trainer._xla_markstep_and_send_to_cpu(trainer, sums | {"sample_size": sample_size})
    return outcomes


def _on_two_devices():
    os.environ["CPU_NUM_DEVICES"] = "2"
    from fairseq.distributed import utils as distributed
    from torch_xla._internal import pjrt

    distributed._USE_XLA = True
    _fence_collectives()
    results = pjrt._run_thread_per_device(0, 1, _on_one_device, pjrt.initialize_multiprocess)
    return [{name: _plain(outcome) for name, outcome in results[rank].items()} for rank in range(2)]


def _plain(outcome):
    if isinstance(outcome, dict):
        return {name: _plain(value) for name, value in outcome.items()}
    return outcome.tolist() if torch.is_tensor(outcome) else outcome


SUMS = {"loss": 16.0, "ntokens": 16, "counts": [2**26 + 2, 4, 2**42 + 2]}


@pytest.fixture(scope="module")
def devices():
    return call_in_fork(_on_two_devices)


def test_reduce_logging_outputs_sums_over_devices(devices):
    assert [outcomes["ours"] for outcomes in devices] == [SUMS] * 2


def test_fairseqs_trainer_sums_vectors_counts_and_a_tensor_sample_size(devices):
    assert [outcomes["fairseq"] for outcomes in devices] == [SUMS | {"sample_size": 1.5}] * 2


def test_replica_groups_are_summed_apart(devices):
    assert [outcomes["alone"]["loss"] for outcomes in devices] == [6.0, 2.0]


def test_devices_that_differ_both_get_an_error(devices):
    assert all("differ in name or shape" in outcomes["error"] for outcomes in devices)


def _imports_and_runtime():
    import torch_xla

    return reduce_logging_outputs({"n": 1}), torch_xla._XLAC._xla_runtime_is_initialized()


def test_a_process_that_only_imported_xla_does_not_start_it():
    assert call_in_fork(_imports_and_runtime) == ({"n": 1}, False)
