"""The sums of the logs under `--tpu`, on one XLA device that plays three equal replicas."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.ranks import call_in_fork

pytestmark = pytest.mark.xla

LARGE = 2**24 + 1  # the first count that float32 rounds


def _sum_logs():
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics
    from fairseq.distributed import utils
    from fairseq.trainer import Trainer

    sent = []

    def all_reduce(kind, tensors, groups):
        sent.append((tensors[0].dtype, len(tensors[0])))
        return [tensors[0].mul_(3)]

    xm.all_reduce, utils.xm, utils._USE_XLA = all_reduce, xm, True
    device = torch_xla.device()

    def step(is_xentw, ntokens, sample_size, ignore=False):
        sent.clear()
        trainer = SimpleNamespace(tpu=True, device=device, data_parallel_process_group=("tpu", None))
        trainer.get_criterion = lambda: SimpleNamespace(is_xentw=is_xentw)
        tensors = {"loss": torch.tensor(1.5), "counts": torch.tensor([[LARGE, 2]])}
        log = {"ntokens": ntokens, "share": 0.25} | {key: value.to(device) for key, value in tensors.items()}
        (sums,), extras = Trainer._fast_stat_sync_sum(trainer, [log, {"ntokens": 2}], sample_size, 0, ignore=ignore)
        torch_xla.sync()
        compiles = metrics.metric_data("CompileTime")[0]
        values = {key: value.cpu().tolist() for key, value in sums.items()}
        return SimpleNamespace(
            sent=list(sent),
            sums=values,
            extras=[extra.item() for extra in extras],
            count_dtype=sums["ntokens"].dtype,
            compiles=compiles,
        )

    return step(True, LARGE, 7), step(True, 1, 1), step(True, 5, 0.0, ignore=True), step(False, 5, 7)


def test_counts_stay_exact_in_32_bits():
    large, small, dummy, stock = call_in_fork(_sum_logs)
    assert large.sent == dummy.sent == [(torch.float32, 4), (torch.int32, 3)]
    assert large.sums == {"ntokens": 3 * (LARGE + 2), "share": 0.75, "loss": 4.5, "counts": [[3 * LARGE, 6]]}
    assert large.extras == [21, 0]
    assert large.count_dtype == torch.int64  # an epoch may have over 2 ** 31 tokens
    assert small.compiles == large.compiles
    assert dummy.sums == {"ntokens": 0, "share": 0, "loss": 0, "counts": [[0, 0]]}
    assert {dtype for dtype, _ in stock.sent} == {torch.float64}
