"""The vectors over the classes that a criterion takes: class weights, the smoothing prior, and frequency bands."""

from pathlib import Path

import torch

from xentw.weights.schemes import scheme_arguments, scheme_weights
from xentw.weights.vocabulary import Vocabulary

BANDS = ("rare", "middle", "frequent")
NO_BAND = len(BANDS)
_RARE_SHARE = 0.1
_FREQUENT_SHARE = 0.5


def check_scheme(scheme: str | None, param: float | None) -> None:
    """Raise unless the scheme exists and takes that parameter, or neither is given."""
    if scheme is not None:
        scheme_arguments(scheme, param)
    elif param is not None:
        raise ValueError(
            f"the class weight parameter {param} was given without a class weight scheme;"
            " add --class-weight-scheme, or drop --class-weight-param"
        )


def class_weights(
    vocabulary: Vocabulary,
    *,
    file: str | Path | None = None,
    scheme: str | None = None,
    param: float | None = None,
) -> torch.Tensor | None:
    """One float64 weight a class, or None when neither a file nor a scheme is given.

    Args:
        vocabulary: the classes, and their counts if there is a scheme.
        file: a class weights file. A token that it lists has its weight; any other has the scheme's, or 1.
        scheme: one of `SCHEMES`.
        param: the scheme's parameter, if it is not to be the default.

    >>> class_weights(Vocabulary(["ham", "spam"], counts=[4, 1]), scheme="inverse").tolist()
    [0.625, 2.5]
    """
    check_scheme(scheme, param)
    if scheme is None and file is None:
        return None
    weights = torch.ones(len(vocabulary), dtype=torch.float64)
    if scheme is not None:
        remedy = f"Or write weights with `xentw weights DATA --scheme {scheme} -o FILE`, and use --class-weights FILE."
        counts = vocabulary.target_counts(f"the class weight scheme {scheme}", remedy)
        weights = scheme_weights(counts, scheme, param)
    if file is None:
        return weights

    from xentw.weights.class_file import read_class_file  # here, since it needs NumPy and `import xentw` does not

    listed = read_class_file(Path(file), vocabulary)
    if scheme is not None and all(index in listed for index in vocabulary.words):
        raise ValueError(f"{file} lists every token, which leaves none to the scheme {scheme}; give one of the two")
    weights[list(listed)] = torch.tensor(list(listed.values()), dtype=torch.float64)
    of_words = weights[vocabulary.words] if vocabulary.words else weights
    if not of_words.any():
        raise ValueError(f"{file}: all weights are zero, so nothing would be learned")
    return weights


def smoothing_prior(vocabulary: Vocabulary, source: str | Path) -> torch.Tensor:
    """A float64 distribution over the classes.

    Pad has no mass, nor has a token without a count, or one that the file does not list.

    Args:
        vocabulary: the classes, and their counts for "unigram".
        source: "unigram", or a class weights file, whose values are scaled to sum to 1. A dictionary file will do.

    >>> smoothing_prior(Vocabulary(["ham", "spam"], counts=[3, 1]), "unigram").tolist()
    [0.75, 0.25]
    """
    if source == "unigram":
        counts = vocabulary.target_counts("the unigram smoothing prior", "Or give a file of `token count` lines.")
        return counts / counts.sum()

    from xentw.weights.class_file import read_class_file  # as above

    listed = read_class_file(Path(source), vocabulary, is_prior=True)
    mass = torch.tensor([listed.get(index, 0.0) for index in range(len(vocabulary))], dtype=torch.float64)
    if vocabulary.pad is not None:
        mass[vocabulary.pad] = 0
    if not mass.any():
        raise ValueError(f"{source}: all weights are zero, so there is nothing to smooth toward")
    return mass / mass.sum()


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
