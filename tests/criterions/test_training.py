"""The criterion under real `fairseq-train`."""

import mmap
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import Process
from tests.support.training import STOCK, binarise, train, train_arguments, write_corpus


@pytest.mark.host
def test_twenty_updates_log_the_stock_criterions_losses(data, tmp_path):
    flags = ["--max-update", "20", "--label-smoothing", "0.1", "--report-accuracy", "--no-save"]
    stock = train(data, tmp_path, *flags, criterion=STOCK)
    ours = train(data, tmp_path, *flags, "--smoothing-convention", "fairseq")
    assert len(ours.series("loss")) == 20
    for key in ("loss", "nll_loss", "gnorm", "accuracy"):  # one unit of the last logged digit
        assert ours.series(key) == pytest.approx(stock.series(key), abs=0.0011)
    assert ours.series("valid_loss", "valid") == pytest.approx(stock.series("valid_loss", "valid"), abs=0.0011)


def test_float16_follows_float32(data, tmp_path):
    flags = ["--max-update", "6", "--class-weight-scheme", "inverse_sqrt", "--label-smoothing", "0.1", "--no-save"]
    flags += ["--fp16-init-scale", "16", "--fp16-no-flatten-grads"]  # fairseq flattens them on CUDA only
    full, half = train(data, tmp_path, *flags), train(data, tmp_path, *flags, "--fp16")
    assert "fused projection" in half.output
    for key in ("loss", "gnorm"):
        assert half.series(key) == pytest.approx(full.series(key), rel=0.03)


def test_bad_input_stops_before_the_first_update(data, tmp_path):
    (tmp_path / "weights.txt").write_text("t0 1\nt1 heavy\nt2 3\n")
    result = train(data, tmp_path / "run", "--max-update", 1, "--class-weights", tmp_path / "weights.txt", check=False)
    assert result.returncode
    assert not result.records("train_inner")
    assert all(part in result.output.splitlines()[-1] for part in ("weights.txt", "line 2", "heavy"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_batches_of_changing_shape(tmp_path):
    text = write_corpus(tmp_path / "text", sizes=(("train", 4000), ("valid", 8), ("test", 8)))
    data = binarise(text, tmp_path / "data", "--padding-factor", "2048")  # a leaked gradient would be 128 KiB an update
    flags = "--max-update 2100 --max-tokens 56 --batch-size 64 --no-save --disable-validation --log-interval 100"
    flags += " --class-weight-scheme inverse_sqrt --report-accuracy --report-frequency-bands --report-median-ppl"
    job = Process("fairseq-train", *train_arguments(data, tmp_path, *flags.split()))
    resident_mib = {}
    while (updates := 100 * job.output.count("| train_inner |")) < 2000 and "Traceback" not in job.output:
        time.sleep(0.2)
        resident_mib[updates] = int(Path(f"/proc/{job.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    assert len(set(job.finish().series("bsz"))) > 5
    settled = [size for updates, size in resident_mib.items() if updates >= 400]
    print(f"resident MiB from update 400 on: {min(settled):.1f} to {max(settled):.1f}")
    assert len(settled) > 10
    assert max(settled) - settled[0] < 8
