"""Class, sentence and token weights, from files and from counts."""

from xentw.weights.bands import BANDS, frequency_bands
from xentw.weights.classes import class_weights, smoothing_prior
from xentw.weights.schemes import SCHEMES
from xentw.weights.vocabulary import Vocabulary

__all__ = ["BANDS", "SCHEMES", "Vocabulary", "class_weights", "frequency_bands", "smoothing_prior"]
