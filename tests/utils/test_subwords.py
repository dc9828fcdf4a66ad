import random

import pytest
from fairseq.data.data_utils import post_process

from xentw.utils import merge_subword_links, merge_subwords


@pytest.mark.parametrize(("style", "symbol"), [("bpe", "@@ "), ("sentencepiece", "sentencepiece")])
def test_words_match_fairseq(style, symbol):
    generator = random.Random(0)
    for length in range(30):
        words = [generator.choices(["a", "bc", "ü", ","], k=generator.randint(1, 3)) for _ in range(length)]
        if style == "bpe":
            pieces = " ".join("@@ ".join(word) for word in words).split()
        else:
            pieces = " ".join("▁" + " ".join(word) for word in words).split()
        merged, indices = merge_subwords(pieces, style)
        assert merged == post_process(" ".join(pieces), symbol).split()
        assert indices == [index for index, word in enumerate(words) for _ in word]


def test_marks_at_the_edges():
    assert merge_subwords(["a", "b@@"], "bpe") == (["a", "b"], [0, 1])
    assert merge_subwords(["a", "▁", ",", "▁b"], "sentencepiece") == (["a", ",", "b"], [0, 1, 1, 2])


def test_links():
    source, target = ["▁un", "tie", "▁it"], ["▁es", "▁lö", "sen"]
    assert merge_subword_links([(2, 0), (0, 1), (1, 2)], source, target, "sentencepiece") == [(0, 1), (1, 0)]
    for link in [(3, 0), (0, -1)]:
        with pytest.raises(ValueError, match="outside 3 source and 3 target pieces"):
            merge_subword_links([link], source, target, "sentencepiece")


def test_bad_arguments():
    with pytest.raises(ValueError, match="'wordpiece'"):
        merge_subwords([], "wordpiece")
    with pytest.raises(TypeError, match="split it"):
        merge_subwords("un@@ tie", "bpe")
