from collections import Counter

from xentw.demo import synthetic


def test_the_synthetic_vocabulary_is_long_tailed(tmp_path):
    synthetic.write_corpus(tmp_path / "text")
    counts = sorted(Counter((tmp_path / "text/train.tgt").read_text().split()).values())
    assert counts[-1] > 100 * counts[len(counts) // 2]
