"""Helpers for samples, alignments, probabilities and perplexity. None of them needs fairseq."""

from xentw.utils.perplexity import median_perplexity, perplexity

__all__ = [
    "median_perplexity",
    "perplexity",
]
