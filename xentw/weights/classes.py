"""The two vectors over the classes that a loss takes: class weights, and the smoothing prior."""

from pathlib import Path

import torch

from xentw.weights.schemes import scheme_arguments, scheme_weights
from xentw.weights.vocabulary import Vocabulary


def check_scheme(scheme: str | None, param: float | None) -> None:
    if scheme is not None:
        scheme_arguments(scheme, param)
    elif param is not None:
        raise ValueError(f"the class weight parameter {param} was given without a class weight scheme")


def class_weights(
    vocabulary: Vocabulary, *, file: str | Path | None = None, scheme: str | None = None, param: float | None = None
) -> torch.Tensor | None:
    """One float64 weight a class, or None when neither a file nor a scheme is given.

    A token that the file lists has the file's weight. Any other has the scheme's, or 1 when there is no scheme.
    """
    check_scheme(scheme, param)
    if scheme is None and file is None:
        return None
    weights = torch.ones(len(vocabulary), dtype=torch.float64)
    if scheme is not None:
        remedy = f"Or write weights with `xentw weights DATA --scheme {scheme} -o FILE`, and use --class-weights FILE."
        weights = scheme_weights(vocabulary.target_counts(f"the class weight scheme {scheme}", remedy), scheme, param)
    if file is not None:
        values, listed = _read(Path(file), vocabulary)
        words = _words(vocabulary)
        if scheme is not None and listed[words].all():
            raise ValueError(f"{file} lists every token, which leaves none to the scheme {scheme}; give one of the two")
        weights = torch.where(listed, values, weights)
        if not (weights[words] if words else weights).any():
            raise ValueError(f"{file}: all weights are zero, so nothing would be learned")
    return weights


def smoothing_prior(vocabulary: Vocabulary, source: str | Path) -> torch.Tensor:
    """A float64 distribution over the classes, from their counts ("unigram") or from a class weights file.

    Pad has no mass, nor has a token without a count, or one that the file does not list.
    """
    if source == "unigram":
        mass = vocabulary.target_counts("the unigram smoothing prior", "Or give a file of `token count` lines.")
    else:
        mass, _ = _read(Path(source), vocabulary, prior=True)
        if vocabulary.pad is not None:
            mass[vocabulary.pad] = 0
        if not mass.any():
            raise ValueError(f"{source}: all weights are zero, so there is nothing to smooth toward")
    return mass / mass.sum()


def _read(path: Path, vocabulary: Vocabulary, **options: bool) -> tuple[torch.Tensor, torch.Tensor]:
    from xentw.weights.class_file import read_class_file  # here, since it needs NumPy and `import xentw` does not

    values, listed = read_class_file(path, vocabulary, **options)
    return torch.from_numpy(values), torch.from_numpy(listed)


def _words(vocabulary: Vocabulary) -> list[int]:
    return [index for index in range(len(vocabulary)) if index != vocabulary.pad and index not in vocabulary.reserved]
