"""Two gloo ranks against one. SGD, because Adam would hide a gradient of the wrong size."""

import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import xentw
from tests.support.commands import Process, run
from tests.support.comparing import assert_same_logs, assert_same_parameters, load_checkpoint, logged
from tests.support.ranks import call_on_ranks, free_port, start_ranks, train_on_two_ranks
from tests.support.training import CRITERION, STOCK, train, train_arguments
from xentw.checkpoints.format import PATIENCE_KEY
from xentw.utils import reduce_logging_outputs

SGD = "--optimizer sgd --lr 0.2 --label-smoothing 0.1 --batch-size-valid 5".split()
OPTIONS = "--class-weight-scheme inverse_sqrt --report-accuracy --report-frequency-bands --report-median-ppl".split()
NORMALISERS = {"tokens": [], "weights": ["--normalize-by", "weights"], "sentences": ["--sentence-avg"]}
AWKWARD = ["--user-dir", Path(__file__).parents[1] / "support/awkward_batches", "--task", "awkward_batches"]
# Each rank's --update-freq, and the flags. Validation has 3 batches, so it ends with a dummy on rank 1.
LAYOUTS = {
    "three batches": (2, ["--batch-size", 24, "--max-epoch", 2]),
    "seven with padding and zero weights": (1, ["--batch-size", 10, "--max-epoch", 1, *AWKWARD]),
}


def validation_scores(result):
    """Less the sizes of an average step: validation accumulates nothing, so two ranks take larger steps."""
    sizes = {"valid_wpb", "valid_bsz", "valid_total", "valid_n_correct"}
    return [{key: row[key] for key in row.keys() - sizes} for row in logged(result, "valid")]


@pytest.mark.parametrize(
    ("layout", "normaliser", "backend"),
    [
        pytest.param("three batches", "weights", "pytorch_ddp", marks=pytest.mark.host),
        pytest.param("three batches", "tokens", "legacy_ddp", marks=pytest.mark.slow),
        pytest.param("seven with padding and zero weights", "weights", "legacy_ddp", marks=pytest.mark.slow),
        pytest.param("seven with padding and zero weights", "sentences", "pytorch_ddp", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_equal_one_with_twice_the_update_freq(data, tmp_path, layout, normaliser, backend):
    update_freq, layout_flags = LAYOUTS[layout]
    flags = [*SGD, *OPTIONS, *NORMALISERS[normaliser], *layout_flags]
    expected = train(data, tmp_path / "one", *flags, "--update-freq", 2 * update_freq)
    actual = train_on_two_ranks(data, tmp_path, *flags, "--update-freq", update_freq, "--ddp-backend", backend)
    assert all(0 < norm < math.inf for norm in actual.series("gnorm")[:2])
    for tag in ("train_inner", "train"):
        assert_same_logs(logged(actual, tag), logged(expected, tag))
    assert_same_logs(validation_scores(actual), validation_scores(expected))
    assert_same_parameters(tmp_path, tmp_path / "one", atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "tied"),
    [("legacy_ddp", []), ("pytorch_ddp --find-unused-parameters", ["--share-decoder-input-output-embed"])],
)
def test_two_fused_ranks_equal_two_unfused(data, tmp_path, backend, tied):
    flags = [*SGD, *OPTIONS, *tied, "--batch-size", 24, "--update-freq", 2, "--max-epoch", 3]
    flags += ["--ddp-backend", *backend.split(), "--validate-interval", 3, "--save-interval", 3]
    fused, unfused = (
        train_on_two_ranks(data, tmp_path / choice, *flags, "--fuse-projection", choice) for choice in ("on", "off")
    )
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(fused, tag), logged(unfused, tag))
    assert_same_parameters(tmp_path / "on", tmp_path / "off", atol=1e-5)


@pytest.mark.slow
def test_a_stock_criterion_counts_the_batches_before_a_dummy_too(data, tmp_path):
    flags = [*SGD, "--batch-size", 24, "--update-freq", 2, "--max-update", 1, "--disable-validation", "--no-save"]
    result = train_on_two_ranks(data, tmp_path, *flags, criterion=STOCK)
    assert result.series("bsz") == [64]
    assert result.output.count("XENTW_SKIP_REPAIRS=dummy_batch") == 1


def _known_values(rank):
    from fairseq import metrics
    from fairseq.criterions import CRITERION_REGISTRY
    from fairseq.trainer import Trainer

    targets = torch.tensor([[0], [3, 3, 3]][rank])
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().requires_grad_()
    total = reduce_logging_outputs({"ntokens": len(targets)})["ntokens"]
    loss = xentw.cross_entropy(logits.expand(len(targets), 4), targets, denominator=total)
    loss.backward()
    sums = reduce_logging_outputs({"loss": loss, "gradient": logits.grad})

    nats, ntokens = [(6.0, 3), (2.0, 5)][rank]
    log = {"loss": torch.tensor(nats), "nll_loss": torch.tensor(nats), "ntokens": ntokens, "sample_size": ntokens}
    log |= {"nsentences": 1, "large": torch.tensor([2**24 + rank, 1])}
    trainer = SimpleNamespace(device=torch.device("cpu"), data_parallel_process_group=None)
    logs, _ = Trainer._fast_stat_sync_sum(trainer, [log])
    with metrics.aggregate(new_root=True) as meters:
        CRITERION_REGISTRY[CRITERION].reduce_metrics(logs)
    return sums["loss"], sums["gradient"].tolist(), float(meters["loss"].avg), logs[0]["large"].tolist()


def test_uneven_ranks_give_the_whole_batchs_mean_gradient_and_bits():
    for mean, gradient, bits, large in call_on_ranks(_known_values):
        assert mean == pytest.approx(1.262864, abs=1e-6)
        assert gradient == pytest.approx([0.1 - 0.25, 0.2, 0.3, 0.4 - 0.75], abs=1e-6)
        assert bits == pytest.approx(1.442695, abs=1e-6)
        assert large == [2**25 + 1, 2]


@pytest.mark.slow
def test_a_job_whose_rank_was_killed_resumes_to_the_unbroken_result(data, tmp_path):
    flags = [*OPTIONS, "--dropout", 0.1, "--batch-size", 5, "--save-interval-updates", 3, "--no-epoch-checkpoints"]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    processes = start_ranks(data, broken, *flags, "--max-update", 10_000)
    try:
        deadline = time.monotonic() + 600
        while not (broken / "checkpoint_last.pt").exists():
            assert time.monotonic() < deadline, processes[0].output
            assert not any("Traceback" in process.output for process in processes), processes[0].output
            time.sleep(0.01)
        processes[1].kill()
        assert processes[0].finish(check=False).returncode != 0
    finally:
        for process in processes:
            process.kill()

    saved_at = load_checkpoint(broken)["optimizer_history"][-1]["num_updates"]
    flags += ["--max-update", saved_at + 6]
    resumed, unbroken = (train_on_two_ranks(data, save_dir, *flags) for save_dir in (broken, whole))
    assert resumed.series("loss") == unbroken.series("loss")[saved_at:]
    assert_same_parameters(broken, whole)


@pytest.mark.host
def test_the_variables_that_torchrun_sets_start_one_job_on_cpu(data, tmp_path):
    arguments = train_arguments(data, tmp_path, "--max-update", 1, "--no-save")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    processes = [Process("fairseq-train", *arguments, env=shared | {"RANK": k, "LOCAL_RANK": k}) for k in range(2)]
    first, second = (process.finish() for process in processes)
    assert first.series("bsz") == [16]
    assert second.series("bsz") == []


@pytest.mark.slow
def test_torchrun_under_tpu_stops(data, tmp_path):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "RANK": 0}
    result = train(data, tmp_path, "--tpu", env=env, check=False)
    assert "under --tpu each would train alone" in result.output
    assert result.returncode != 0


@pytest.mark.slow
def test_the_manuals_torchrun_command_trains_two_ranks(data, tmp_path):
    launcher = ["--nnodes", 1, "--node-rank", 0, "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launcher += ["--master-port", free_port(), "-m", "fairseq_cli.train"]
    flags = ["--max-update", 2, "--patience", 3]
    result = run("torchrun", *launcher, *train_arguments(data, tmp_path, *flags), fresh=True)
    assert result.series("bsz") == [16, 16]
    # A repair of the command's own module stores this, although torchrun runs that module as `__main__`.
    assert PATIENCE_KEY in load_checkpoint(tmp_path)["extra_state"]
