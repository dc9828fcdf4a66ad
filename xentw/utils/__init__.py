"""Helpers for samples, alignments, probabilities and perplexity. None of them needs fairseq."""

from xentw.utils.perplexity import median_perplexity, perplexity
from xentw.utils.replicas import reduce_logging_outputs

__all__ = [
    "median_perplexity",
    "perplexity",
    "reduce_logging_outputs",
]
