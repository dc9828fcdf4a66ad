"""Rare, middle and frequent classes."""

import torch

from xentw.weights.vocabulary import Vocabulary

BANDS = ("rare", "middle", "frequent")
NO_BAND = len(BANDS)
_RARE_SHARE = 0.1
_FREQUENT_SHARE = 0.5


def frequency_bands(vocabulary: Vocabulary) -> torch.Tensor:
    """Each class's index into `BANDS`, as int64.

    The rarest classes that make up a tenth of the training tokens are rare, and the commonest that make up half are
    frequent. Shares of the text, unlike fixed counts, mean the same on a corpus of any size. Classes with equal counts
    share a band, and a class without a count is rare.

    `<unk>` gets `NO_BAND`, and is no part of those shares. It stands for many words, and is far commoner in held-out
    text than in the text that the dictionary was made from, so it would swamp the band that its count puts it in.

    >>> frequency_bands(Vocabulary(["the", "cat", "yak", "<unk>"], counts=[60, 30, 10, 2], unk=3))
    tensor([2, 1, 0, 3])
    """
    counts = vocabulary.target_counts(
        "reporting frequency bands", "Or write the real counts into the dictionary, keeping the order of its lines."
    )
    if vocabulary.unk is not None:
        counts[vocabulary.unk] = 0
    distinct, group, members = counts.unique(return_inverse=True, return_counts=True)
    tokens = distinct * members  # of each distinct count, rarest first
    rarer = tokens.cumsum(0) - tokens
    commoner = tokens.sum() - tokens.cumsum(0)

    band_of_group = torch.full_like(members, BANDS.index("middle"))
    band_of_group[rarer < _RARE_SHARE * tokens.sum()] = BANDS.index("rare")
    band_of_group[commoner < _FREQUENT_SHARE * tokens.sum()] = BANDS.index("frequent")
    bands = band_of_group[group]
    if vocabulary.unk is not None:
        bands[vocabulary.unk] = NO_BAND
    return bands
