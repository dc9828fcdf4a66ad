"""Rare, middle and frequent classes."""

import numpy as np
import torch

from xentw.weights.vocabulary import Vocabulary

BANDS = ("rare", "middle", "frequent")
_RARE_SHARE = 0.1
_FREQUENT_SHARE = 0.5


def frequency_bands(vocabulary: Vocabulary) -> torch.Tensor:
    """Each class's index into `BANDS`, as int64.

    The rarest classes that make up a tenth of the training tokens are rare, and the commonest that make up half are
    frequent. Shares of the text, unlike fixed counts, mean the same on a corpus of any size. Classes with equal counts
    share a band, and a class without a count is rare.
    """
    counts = vocabulary.target_counts(
        "reporting frequency bands", "Write the real counts into the dictionary file, keeping the order of its lines."
    )
    _, group = np.unique(counts, return_inverse=True)
    tokens = np.bincount(group, weights=counts)  # of each distinct count, rarest first
    rarer = np.cumsum(tokens) - tokens
    commoner = tokens.sum() - np.cumsum(tokens)
    bands = np.select(
        [commoner < _FREQUENT_SHARE * tokens.sum(), rarer < _RARE_SHARE * tokens.sum()],
        [BANDS.index("frequent"), BANDS.index("rare")],
        default=BANDS.index("middle"),
    )
    return torch.from_numpy(bands[group]).long()
