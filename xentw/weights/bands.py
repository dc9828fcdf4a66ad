"""Rare, middle and frequent classes."""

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
        "reporting frequency bands", "Or write the real counts into the dictionary, keeping the order of its lines."
    )
    distinct, group, members = counts.unique(return_inverse=True, return_counts=True)
    tokens = distinct * members  # of each distinct count, rarest first
    rarer = tokens.cumsum(0) - tokens
    commoner = tokens.sum() - tokens.cumsum(0)
    bands = torch.where(rarer < _RARE_SHARE * tokens.sum(), BANDS.index("rare"), BANDS.index("middle"))
    return bands.masked_fill(commoner < _FREQUENT_SHARE * tokens.sum(), BANDS.index("frequent"))[group]
