import collections
import io
import math

import pytest
import torch
from fairseq.data import Dictionary

import xentw
from xentw.weights import BANDS, SCHEMES, Vocabulary, class_weights, frequency_bands, smoothing_prior

COUNTS = (1000, 40, 10, 2, 1)
PLAIN = Vocabulary(tuple("abcde"), COUNTS)


def loaded(lines):
    return Dictionary.load(io.StringIO(lines))


@pytest.mark.parametrize(
    ("scheme", "param", "formula"),
    [
        ("inverse", None, lambda count: 1 / count),
        ("inverse_sqrt", None, lambda count: count**-0.5),
        ("effective_number", None, lambda count: 1 / sum(0.999**power for power in range(count))),
        ("effective_number", 0.9, lambda count: 1 / sum(0.9**power for power in range(count))),
        ("effective_number", 0.0, lambda count: 1),
    ],
)
def test_an_average_token_weighs_one(scheme, param, formula):
    scale = sum(COUNTS) / sum(count * formula(count) for count in COUNTS)
    weights = class_weights(PLAIN, scheme=scheme, param=param)
    assert weights.dtype == torch.float64
    assert weights.tolist() == pytest.approx([scale * formula(count) for count in COUNTS], rel=1e-12)


@pytest.mark.parametrize(("scheme", "power"), [("exponential", 0), ("chi_square", 2)])
@pytest.mark.parametrize("param", [None, 0.35])
def test_schemes_of_gu_et_al(scheme, power, param):
    gains = [(count / 10) ** power * math.exp(-(param or 1.75) * count / 10) for count in COUNTS]
    expected = [1 + (math.e - 1) * gain / max(gains) for gain in gains]
    assert class_weights(PLAIN, scheme=scheme, param=param).tolist() == pytest.approx(expected, rel=1e-12)
    assert class_weights(PLAIN, scheme=scheme, param=1e5).tolist() == pytest.approx([1, 1, 1, 1, math.e])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_counts_that_a_dictionary_makes_up_are_not_believed(scheme):
    dictionary = loaded("the 1000\ncat 40\nsat 10\nyak 1\nunseen 0\nmadeupword0000 0\n")
    weights = class_weights(Vocabulary.from_dictionary(dictionary), scheme=scheme)
    weight = dict(zip(dictionary.symbols, weights.tolist(), strict=True))
    assert weight["</s>"] == weight["the"] < weight["yak"]
    assert [weight[token] for token in ("<s>", "<pad>", "<unk>", "unseen", "madeupword0000")] == [1] * 5


@pytest.mark.parametrize("count", ["1", "100", "0", "-{}"])
def test_dummy_counts_are_refused_but_a_file_still_works(count, tmp_path):
    dictionary = loaded("".join(f"piece{index} {count.format(index)}\n" for index in range(50)))
    dictionary.add_symbol("<mask>")
    vocabulary = Vocabulary.from_dictionary(dictionary)
    with pytest.raises(ValueError, match=r"dummy.*xentw weights DATA --scheme inverse"):
        class_weights(vocabulary, scheme="inverse")
    with pytest.raises(ValueError, match=r"unigram.*dummy"):
        smoothing_prior(vocabulary, "unigram")
    with pytest.raises(ValueError, match=r"bands.*dummy"):
        frequency_bands(vocabulary)
    (tmp_path / "weights").write_text("piece0 3\n")
    assert class_weights(vocabulary, file=tmp_path / "weights")[3:6].tolist() == [1, 3, 1]


def test_a_file_overrides_the_scheme_for_the_tokens_that_it_lists(tmp_path):
    path = tmp_path / "weights"
    path.write_text("b 7\n")
    expected = class_weights(PLAIN, scheme="inverse")
    expected[1] = 7
    assert torch.equal(class_weights(PLAIN, file=path, scheme="inverse"), expected)
    assert class_weights(PLAIN) is None
    path.write_text("a 1\nb 1\nc 1\nd 1\ne 2\n")
    with pytest.raises(ValueError, match="lists every token"):
        class_weights(PLAIN, file=path, scheme="inverse")


@pytest.mark.parametrize(
    ("scheme", "param", "message"),
    [
        ("inverted", None, "'inverted'; expected one of inverse, "),
        ("inverse_sqrt", 0.5, "takes no parameter, got 0.5"),
        (None, 0.5, "without a class weight scheme"),
        ("effective_number", 1.0, "below 1; got 1.0"),
        ("exponential", 0.0, "above 0; got 0.0"),
        ("chi_square", math.nan, "got nan"),
    ],
)
def test_bad_options(scheme, param, message):
    with pytest.raises(ValueError, match=message):
        class_weights(PLAIN, scheme=scheme, param=param)


@pytest.mark.parametrize("given", [list, tuple, torch.tensor, lambda counts: torch.tensor(counts).half()])
def test_the_public_function(given):
    weights = xentw.class_weights(given([6, 0, 2]), "inverse")
    assert weights.dtype == torch.float32
    assert weights.tolist() == pytest.approx([2 / 3, 1, 2])
    # The median of an even number of counts lies between two of them.
    expected = [1 + (math.e - 1) / math.e, 1, math.e]
    assert xentw.class_weights(given([6, 0, 2]), "exponential", 1).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, -2], "-2.0 for class 1"),
        ([math.nan], "nan for class 0"),
        ([0, 0], "above 0"),
        ([], "above 0"),
        ([1e-50, 1], "fp32 cannot hold"),
        ([[1, 2]], r"shape \(1, 2\)"),
        (collections.Counter([0, 0, 5]), "index order"),
    ],
)
def test_bad_counts(counts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xentw.class_weights(counts, "inverse")


def test_priors(tmp_path):
    vocabulary = Vocabulary.from_dictionary(loaded("a 4\nb 2\n"))
    assert smoothing_prior(vocabulary, "unigram").tolist() == [0, 0, 0.4, 0, 0.4, 0.2]
    path = tmp_path / "prior"
    path.write_text("<pad> 9\n</s> 1\nb 3\n")
    assert smoothing_prior(vocabulary, path).tolist() == [0, 0, 0.25, 0, 0, 0.75]
    path.write_text("<pad> 9\nb 0\n")
    with pytest.raises(ValueError, match="all weights are zero"):
        smoothing_prior(vocabulary, path)


def test_bands_split_the_text_at_a_tenth_and_a_half():
    counts = (30, 25, 20, 15, 4, 4, 2, 0)
    bands = frequency_bands(Vocabulary(tuple("abcdefgh"), counts))
    assert bands.dtype == torch.int64
    assert [BANDS[band] for band in bands] == ["frequent"] * 2 + ["middle"] * 2 + ["rare"] * 4


@pytest.mark.parametrize("unknown", [0, 3, 500])
def test_unk_is_in_no_band_and_moves_no_other(unknown):
    vocabulary = Vocabulary.from_dictionary(loaded("the 60\ncat 30\nyak 10\n"), [0, 0, 0, unknown, 60, 30, 10])
    unk, *words = frequency_bands(vocabulary)[3:].tolist()
    assert unk not in range(len(BANDS))
    assert [BANDS[band] for band in words] == ["frequent", "middle", "rare"]
