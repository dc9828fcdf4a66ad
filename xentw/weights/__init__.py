"""Class, sentence and token weights, from files and from counts."""

from xentw.weights.classes import BANDS, class_weights, frequency_bands, smoothing_prior
from xentw.weights.schemes import SCHEMES
from xentw.weights.vocabulary import Vocabulary

__all__ = ["BANDS", "SCHEMES", "Vocabulary", "class_weights", "frequency_bands", "smoothing_prior"]
