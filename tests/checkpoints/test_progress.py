"""A resumed run goes on as the unbroken one would have."""

import shutil

import pytest
import torch

from tests.support.comparing import assert_same_parameters, load_checkpoint
from tests.support.training import STOCK, train

pytestmark = pytest.mark.host

# No gain is large enough for the schedule, and at this rate validation soon gets worse.
PLATEAU = "--batch-size 32 --lr 0.2 --lr-scheduler reduce_lr_on_plateau --lr-patience 1 --lr-threshold 0.9".split()
PLATEAU += "--lr-shrink 0.5 --max-epoch 6".split()


@pytest.mark.slow
def test_the_plateau_schedule_resumes_from_any_epoch(data, tmp_path):
    whole = train(data, tmp_path / "whole", *PLATEAU, criterion=STOCK)
    assert len(set(whole.series("lr"))) > 1
    for epoch in (2, 3):
        save_dir = tmp_path / str(epoch)
        save_dir.mkdir()
        shutil.copy(tmp_path / f"whole/checkpoint{epoch}.pt", save_dir / "checkpoint_last.pt")
        assert train(data, save_dir, *PLATEAU, criterion=STOCK).series("lr") == whole.series("lr")[2 * epoch :]
        assert_same_parameters(save_dir, tmp_path / "whole")


@pytest.mark.slow
def test_patience_is_counted_through_a_resume_and_stays_spent(data, tmp_path):
    flags = "--batch-size 64 --lr 0 --patience 3".split()  # The first score is never beaten.
    train(data, tmp_path, *flags, "--max-epoch", 2)
    assert train(data, tmp_path, *flags, "--max-epoch", 9).series("num_updates") == [3, 4]
    again = train(data, tmp_path, *flags, "--max-epoch", 9)
    assert again.series("num_updates") == []
    assert "already reached its --patience" in again.output


def test_a_run_without_its_optimizer_keeps_its_count_gains_an_average_and_ends_once(data, tmp_path):
    flags = "--no-save-optimizer-state --lr-scheduler inverse_sqrt --warmup-updates 10 --warmup-init-lr 0".split()
    train(data, tmp_path, *flags, "--max-update", 2)
    start = load_checkpoint(tmp_path)["model"]["decoder.embed_tokens.weight"]

    flags += "--max-update 4 --store-ema --ema-decay 1 --ema-fp32".split()
    resumed = train(data, tmp_path, *flags)
    assert resumed.series("num_updates") == [3, 4]
    assert resumed.series("lr") == [0.003, 0.004]
    assert torch.equal(load_checkpoint(tmp_path)["extra_state"]["ema"]["decoder.embed_tokens.weight"], start)

    finished = (tmp_path / "checkpoint_last.pt").read_bytes()
    assert train(data, tmp_path, *flags).series("num_updates") == []
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == finished
