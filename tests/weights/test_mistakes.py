"""Files that can be read, and would train with other weights than were meant."""

import io
import json
import logging

import numpy as np
import pytest
from fairseq.data import Dictionary

from xentw.weights import Vocabulary, class_weights, smoothing_prior

DICTIONARY = "".join(f"w{rank} {1000 // rank}\n" for rank in range(1, 41))


def labels(**counts):
    dictionary = Dictionary.load(io.StringIO("".join(f"{label} {count}\n" for label, count in counts.items())))
    return Vocabulary.from_labels(dictionary, [0, 0, 0, 0, *counts.values()])


def tokens(lines=DICTIONARY):
    dictionary = Dictionary.load(io.StringIO(lines))
    return Vocabulary.from_dictionary(dictionary, [0] * len(dictionary))


@pytest.fixture
def file(tmp_path):
    def write(contents, name="weights.txt"):
        (tmp_path / name).write_text(contents)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["weights.npy", "weights.json", "savetxt"])
def test_a_vector_that_two_orders_read_differently_stops(tmp_path, file, name):
    np.save(tmp_path / "weights.npy", [5, 0.56])
    np.savetxt(tmp_path / "savetxt", [5, 0.56])
    file("[5, 0.56]", "weights.json")
    spam_first = labels(spam=900, ham=100)
    with pytest.raises(ValueError, match=r"scikit-learn.*\nham 5\nspam 0.56\n.*\nspam 5\nham 0.56$") as error:
        class_weights(spam_first, file=tmp_path / name)
    printed = "\n".join(str(error.value).splitlines()[1:3])
    assert class_weights(spam_first, file=file(printed)).tolist() == [0.56, 5]
    with pytest.raises(ValueError, match="scikit-learn"):
        smoothing_prior(spam_first, tmp_path / name)


@pytest.mark.parametrize(
    ("counts", "vector"),
    [
        ({"ham": 900, "spam": 100}, [0.56, 5]),
        ({"2": 900, "10": 100}, [0.56, 5]),
        ({"c": 5, "b": 4, "a": 3}, [1, 7, 1]),
        ({"spam": 900, "ham": 100}, [5 / 9, 5]),  # the scheme `inverse`, in fairseq's order
    ],
)
def test_a_vector_with_one_reading_is_taken(file, counts, vector):
    assert class_weights(labels(**counts), file=file(json.dumps(vector))).tolist() == vector


def test_labels_that_are_numbers_are_sorted_by_value(file):
    with pytest.raises(ValueError, match="lines:\n2 5\n10 1\n"):
        class_weights(labels(**{"10": 9, "2": 1}), file=file("[5, 1]"))


@pytest.mark.parametrize("contents", ["Spam 19\nham 1", "Spam 19"])
def test_a_misspelt_label_stops(file, contents):
    with pytest.raises(ValueError, match=r"spelled 'Spam'.*\nspam 19\nham 1$"):
        class_weights(labels(spam=900, ham=100), file=file(contents))


def test_a_file_may_be_for_more_labels_than_the_data_has(file, caplog):
    assert class_weights(labels(spam=900, ham=100), file=file("spam 19\nham 1\neggs 3")).tolist() == [19, 1]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("vocabulary", "name", "contents"),
    [
        (tokens(), "weights.txt", DICTIONARY),
        (tokens(), "weights.csv", "token,weight\nw1,1000.0\nw7,142.0\n"),
        (tokens(), "weights.json", json.dumps([1, 1, 1, 1, *(1000 // rank for rank in range(1, 41))])),
        (tokens(), "other_text.txt", "".join(f"w{rank} {7777 // rank + rank % 3}\n" for rank in range(1, 41))),
        (tokens(), "dict.de.txt", "w2 19\nw1 7\n"),
        (tokens(), "weights.csv", "token,frequency\nw1,0.7\nw2,0.3\n"),
        (labels(spam=900, ham=100), "weights.txt", "spam 900\nham 100\n"),
    ],
    ids=["copy", "part", "vector", "other text", "name", "heading", "labels"],
)
def test_counts_are_no_weights_but_are_a_prior(file, vocabulary, name, contents):
    with pytest.raises(ValueError, match=r"counts.*use --class-weight-scheme"):
        class_weights(vocabulary, file=file(contents, name))
    assert smoothing_prior(vocabulary, file(contents, name)).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "line"),
    [("weights.txt", "w{rank} {rank}"), ("dict.txt", "w{rank} 0.5"), ("weights.txt", "w{rank} {fall}.0")],
)
def test_weights_that_only_resemble_counts_are_taken(file, name, line):
    lines = [line.format(rank=rank, fall=500 // rank) for rank in range(1, 41)]
    found = class_weights(tokens(), file=file("\n".join(lines), name))
    assert found[4:].tolist() == [float(line.split()[1]) for line in lines]


def test_unknown_tokens_stop(file):
    path = file("w1 2\nW2 3\nW3 4\nw4 5\n")
    for read in (lambda: class_weights(tokens(), file=path), lambda: smoothing_prior(tokens(), path)):
        with pytest.raises(ValueError, match=r"2 of 4 tokens are not in the dictionary: 'W2', 'W3'.*`xentw weights`"):
            read()
