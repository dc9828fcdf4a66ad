"""The criterion under real `fairseq-train`."""

import pytest

from tests.support.building import LANGUAGE_MODEL, LSTM
from tests.support.training import STOCK, TRANSFORMER, train


@pytest.mark.parametrize("model", [TRANSFORMER, LSTM, LANGUAGE_MODEL], ids=["transformer", "lstm", "language model"])
def test_twenty_updates_log_the_stock_criterions_losses(data, monolingual_data, tmp_path, model):
    data = monolingual_data if model is LANGUAGE_MODEL else data
    flags = ["--max-update", "20", "--label-smoothing", "0.1", "--report-accuracy", "--no-save"]
    stock = train(data, tmp_path, *flags, model=model, criterion=STOCK)
    ours = train(data, tmp_path, *flags, "--smoothing-convention", "fairseq", model=model)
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


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        (None, [], ["weights.txt"]),
        ("t0 1\nt1 heavy\nt2 3\n", [], ["weights.txt", "line 2", "heavy"]),
        ("t0 1\nt1 -2\n", [], ["weights.txt", "line 2", "-2"]),
        ("t0 1\n", ["--label-smoothing", "1.5"], ["--label-smoothing", "1.5"]),
    ],
)
def test_bad_input_stops_before_the_first_update(data, tmp_path, content, flags, expected):
    if content:
        (tmp_path / "weights.txt").write_text(content)
    result = train(
        data, tmp_path / "run", "--max-update", "1", "--class-weights", tmp_path / "weights.txt", *flags, check=False
    )
    assert result.returncode
    assert not result.records("train_inner")
    assert all(part in result.output.splitlines()[-1] for part in expected)
