"""Helpers for samples, alignments, probabilities and perplexity. None of them needs fairseq."""

from xentw.utils.alignment import (
    extract_hard_alignment,
    extract_hard_alignments,
    extract_soft_alignment,
    get_token_to_word_mapping,
)
from xentw.utils.links import alignment_error_rate, format_links, parse_links, read_links, write_links
from xentw.utils.probabilities import log_softmax, median_perplexity, perplexity, softmax
from xentw.utils.replicas import reduce_logging_outputs
from xentw.utils.samples import apply_to_sample, move_to_device, strip_pad
from xentw.utils.subwords import merge_subword_links, merge_subwords

__all__ = [
    "alignment_error_rate",
    "apply_to_sample",
    "extract_hard_alignment",
    "extract_hard_alignments",
    "extract_soft_alignment",
    "format_links",
    "get_token_to_word_mapping",
    "log_softmax",
    "median_perplexity",
    "merge_subword_links",
    "merge_subwords",
    "move_to_device",
    "parse_links",
    "perplexity",
    "read_links",
    "reduce_logging_outputs",
    "softmax",
    "strip_pad",
    "write_links",
]
