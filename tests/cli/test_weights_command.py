import collections
import re
import resource
import shutil

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary

from tests.support.classification import write_classification
from tests.support.commands import run
from tests.support.training import binarise
from xentw.cli.main import main
from xentw.weights import Vocabulary, class_weights, smoothing_prior


def weights_command(data, output, *flags):
    return main(["weights", str(data), "--scheme", "inverse", "-o", str(output), *map(str, flags)])


def assert_inverse_counts(output, dictionary_file, *text_files):
    """The oracle counts the text, not the binarised data."""
    dictionary = Dictionary.load(str(dictionary_file))
    words = [word for file in text_files for word in file.read_text().replace("\n", " </s> ").split()]
    counts = collections.Counter(map(dictionary.index, words))
    expected = [len(words) / len(counts) / counts[index] if counts[index] else 1 for index in range(len(dictionary))]
    weights = class_weights(Vocabulary.from_dictionary(dictionary), file=output)
    torch.testing.assert_close(weights, torch.tensor(expected, dtype=torch.float64), rtol=1e-14, atol=0)


def test_what_it_writes_reads_back(text, data, tmp_path, capsys):
    assert weights_command(data, tmp_path / "weights.csv") == 0
    assert_inverse_counts(tmp_path / "weights.csv", data / "dict.tgt.txt", text / "train.tgt")
    printed = capsys.readouterr().out
    assert "the mean target weighs 1," in printed
    assert re.search(r"heaviest: t\d+ [\d.]+ \(n=1\)", printed)
    assert re.search("lightest: (t0|</s>) ", printed)


def test_shards_and_parts_are_all_counted(text, data, tmp_path):
    shard = shutil.copytree(data, tmp_path / "shard")
    for file in data.glob("valid.*"):
        shutil.copy(file, shard / file.name.replace("valid", "train1"))
    assert weights_command(f"{data}:{shard}", tmp_path / "weights") == 0
    texts = (text / "train.tgt", text / "train.tgt", text / "valid.tgt")
    assert_inverse_counts(tmp_path / "weights", data / "dict.tgt.txt", *texts)


@pytest.mark.parametrize("implementation", ["raw", pytest.param("lazy", marks=pytest.mark.slow)])
def test_other_storage_the_other_language_and_a_joined_dictionary(text, tmp_path, implementation):
    data = binarise(text, tmp_path / "data", "--joined-dictionary", "--dataset-impl", implementation)
    assert weights_command(data, tmp_path / "weights", "--target-lang", "src") == 0
    assert_inverse_counts(tmp_path / "weights", data / "dict.src.txt", text / "train.src")


def test_language_model_data_with_dummy_counts_and_unknown_words(text, tmp_path):
    (tmp_path / "pieces").write_text("".join(f"t{index} 1\n" for index in range(12)))
    flags = ["--only-source", "--trainpref", text / "train.tgt", "--srcdict", tmp_path / "pieces"]
    run("fairseq-preprocess", *flags, "--destdir", tmp_path / "data")
    assert weights_command(tmp_path / "data", tmp_path / "weights") == 0
    assert_inverse_counts(tmp_path / "weights", tmp_path / "pieces", text / "train.tgt")


def test_a_prefix_is_left_out_of_each_sentence_of_a_language_model(tmp_path):
    (tmp_path / "dict.txt").write_text("a 1\nb 1\n")
    (tmp_path / "train").write_text("a b\na b b\na a\n")
    assert weights_command(tmp_path, tmp_path / "weights.npy", "--ignore-prefix-size", 1) == 0
    assert np.load(tmp_path / "weights.npy")[[2, 4, 5]].tolist() == pytest.approx([7 / 9, 7 / 3, 7 / 9])


def test_classification_data(tmp_path):
    assert weights_command(write_classification(tmp_path / "data"), tmp_path / "weights") == 0
    weights = class_weights(Vocabulary(("ham", "spam"), (0, 0)), file=tmp_path / "weights")
    assert weights.tolist() == pytest.approx([0.5 / 0.95, 0.5 / 0.05])


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(("extension", "size"), [("bin", -2), ("idx", -8), ("idx", 0)])
def test_damaged_data_is_named(data, tmp_path, capsys, extension, size):
    damaged = shutil.copytree(data, tmp_path / "data") / f"train.src-tgt.tgt.{extension}"
    _cut(damaged, size)
    assert weights_command(damaged.parent, tmp_path / "weights") == 1
    assert str(damaged) in capsys.readouterr().err
    assert not (tmp_path / "weights").exists()


def test_data_of_another_dictionary_is_named(data, tmp_path, capsys):
    folder = shutil.copytree(data, tmp_path / "data")
    (folder / "dict.tgt.txt").write_text("t0 1\n")
    assert weights_command(folder, tmp_path / "weights") == 1
    assert re.search(r"tgt\.bin holds the index .* another dictionary", capsys.readouterr().err)


def test_a_dictionary_that_repeats_the_specials(tmp_path):
    (tmp_path / "dict.txt").write_text("</s> 1 #fairseq:overwrite\na 1\n")
    (tmp_path / "train").write_text("a a a\n")
    assert weights_command(tmp_path, tmp_path / "weights") == 0
    assert "</s> 2.0\n" in (tmp_path / "weights").read_text()  # 1 of 4 targets; the unused index would weigh 1
    (tmp_path / "prior").write_text("</s> 5\na 2\n")
    vocabulary = Vocabulary.from_dictionary(Dictionary.load(str(tmp_path / "dict.txt")))
    assert smoothing_prior(vocabulary, tmp_path / "prior").tolist() == pytest.approx([0, 0, 5 / 7, 0, 0, 2 / 7])


@pytest.mark.slow
def test_the_real_command_plots_beside_its_file_and_logs_nothing(data, tmp_path):
    result = run("xentw", "weights", data, "--scheme", "inverse", "-o", tmp_path / "weights.txt", "--plot", fresh=True)
    assert "DEBUG" not in result.output
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_plot(data, tmp_path):
    assert weights_command(data, tmp_path / "other.txt", "--plot", tmp_path / "plot.svg") == 0
    assert "count in the training targets" in (tmp_path / "plot.svg").read_text()


def test_edits_are_not_overwritten(data, tmp_path, capsys):
    output = tmp_path / "weights"
    output.write_text("t0 5\n")
    assert weights_command(data, output) == 1
    assert "--force" in capsys.readouterr().err
    assert output.read_text() == "t0 5\n"
    assert weights_command(data, output, "--force") == 0
    assert output.read_text().startswith("<s> 1.0\n")


def test_a_full_disk_leaves_the_old_file(data, tmp_path, capsys):
    output = tmp_path / "weights"
    output.write_text("t0 5\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    _, hard = limits
    assert weights_command(data, tmp_path / "whole") == 0  # so that nothing is left to import, and to cache
    (tmp_path / "whole").unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, hard))
    try:
        assert weights_command(data, output, "--force") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"File too large: '{output}'" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "t0 5\n"


def test_options_for_labels_are_used_or_refused(tmp_path, capsys):
    (tmp_path / "label").mkdir()
    (tmp_path / "label/dict.txt").write_text("spam 3\nham 1\n")
    (tmp_path / "label/train").write_text("spam\nspam\nspam\nham\n")
    output = tmp_path / "weights.npy"
    for flags, message in (
        (["--ignore-prefix-size", 1], "holds labels, so drop"),
        (["--scheme", "exponential", "--param", 0.5], "write a .txt or .csv file"),
    ):
        assert weights_command(tmp_path, output, *flags) == 1
        assert message in capsys.readouterr().err
    assert weights_command(tmp_path, output, "--task", "sentence_prediction", "--num-classes", 3) == 0
    assert np.load(output).tolist() == pytest.approx([2 / 3, 2, 1])


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("missing", [], "no such folder"),
        ("text", [], "found no binarised data"),
        ("data", ["-t", "de"], "found train.src-tgt.src, train.src-tgt.tgt"),
        ("data", ["--param", "2"], "takes no parameter"),
        pytest.param("data", ["--plot", "plot.doc"], "'doc' is not supported", marks=pytest.mark.slow),
    ],
)
def test_bad_input_writes_nothing(text, data, tmp_path, capsys, folder, flags, message):
    assert weights_command({"text": text, "data": data}.get(folder, folder), tmp_path / "weights", *flags) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
