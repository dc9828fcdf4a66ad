"""The two vectors over the classes that a loss takes: class weights, and the smoothing prior."""

from pathlib import Path

import numpy as np
import torch

from xentw.weights.class_file import read_class_file
from xentw.weights.schemes import scheme_weights
from xentw.weights.vocabulary import Vocabulary


def class_weights(
    vocabulary: Vocabulary, *, file: str | Path | None = None, scheme: str | None = None, param: float | None = None
) -> torch.Tensor | None:
    """One float64 weight a class, or None when neither a file nor a scheme is given.

    A token that the file lists has the file's weight. Any other has the scheme's, or 1 when there is no scheme.
    """
    if scheme is None and param is not None:
        raise ValueError(f"the class weight parameter {param} was given without a class weight scheme")
    if scheme is None and file is None:
        return None
    weights = np.ones(len(vocabulary)) if scheme is None else scheme_weights(vocabulary, scheme, param)
    if file is not None:
        values, listed = read_class_file(Path(file), vocabulary)
        words = _words(vocabulary)
        if scheme is not None and listed[words].all():
            raise ValueError(f"{file} lists every token, which leaves none to the scheme {scheme}; give one of the two")
        weights = np.where(listed, values, weights)
        if not (weights[words] if words else weights).any():
            raise ValueError(f"{file}: all weights are zero, so nothing would be learned")
    return torch.from_numpy(weights)


def smoothing_prior(vocabulary: Vocabulary, source: str | Path) -> torch.Tensor:
    """A float64 distribution over the classes, from their counts ("unigram") or from a class weights file.

    Pad has no mass, nor has a token without a count, or one that the file does not list.
    """
    if source == "unigram":
        mass = vocabulary.target_counts("the unigram smoothing prior", "Give a file of `token count` lines instead.")
    else:
        mass, _ = read_class_file(Path(source), vocabulary)
        if vocabulary.pad is not None:
            mass[vocabulary.pad] = 0
        if not mass.any():
            raise ValueError(f"{source}: all weights are zero, so there is nothing to smooth toward")
    return torch.from_numpy(mass / mass.sum())


def _words(vocabulary: Vocabulary) -> list[int]:
    return [index for index in range(len(vocabulary)) if index != vocabulary.pad and index not in vocabulary.reserved]
