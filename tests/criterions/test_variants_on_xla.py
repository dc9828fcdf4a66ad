"""Data weights, guided alignment and classification under `--tpu`, on XLA's CPU device."""

import pytest

from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, logged
from tests.support.training import binarise, train_arguments, write_corpus

pytestmark = pytest.mark.xla


def assert_xla_logs_what_the_cpu_logs(data, tmp_path, *flags, **options):
    short = ["--optimizer", "sgd", "--lr", "0.5", "--max-update", "2", "--no-save", "--label-smoothing", "0.1"]
    on_cpu = train_arguments(data, tmp_path, *short, "--class-weight-scheme", "inverse_sqrt", *flags, **options)
    on_xla = ["--tpu" if argument == "--cpu" else argument for argument in on_cpu]
    expected = run("fairseq-train", *on_cpu)
    actual = run("fairseq-train", *on_xla)
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(actual, tag), logged(expected, tag))


def test_guided_alignment_with_token_weights(tmp_path):
    text = write_corpus(tmp_path / "text", (("train", 16), ("valid", 8), ("test", 1)))
    weights = {}
    for split in ("train", "valid", "test"):
        lines = (text / f"{split}.tgt").read_text().splitlines()
        (text / f"{split}.links").write_text("0-0 1-0 1-1\n" * len(lines))
        weights[split] = "".join(line.replace("t", "1.") + "\n" for line in lines)
    data = binarise(text, tmp_path / "data", "--align-suffix", "links")
    for split, lines in weights.items():
        (data / f"{split}.weights").write_text(lines)
    task = ["--task", "translation_w", "--data-weights", "weights", "--data-weights-type", "token"]
    guided = ["--arch", "transformer_align", "--alignment-layer", "0", "--load-alignments"]
    assert_xla_logs_what_the_cpu_logs(data, tmp_path, *task, *guided, criterion="label_smoothed_xent_w_with_alignment")


def test_classification(tmp_path):
    data = write_classification(tmp_path / "data", sizes=(("train", 40), ("valid", 20)))
    options = {"criterion": "sentence_prediction_xent_w", "model": CLASSIFIER}
    assert_xla_logs_what_the_cpu_logs(data, tmp_path, "--batch-size", "20", **options)
