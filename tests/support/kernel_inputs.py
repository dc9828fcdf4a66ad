"""Arguments for the kernels, for the tests that call a backend directly."""

import dataclasses
import math

import torch

from xentw.kernels.interface import RowFormula

IGNORED = -100
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

_PLAIN = RowFormula(
    class_weight=None,
    prior=None,
    ignore_index=IGNORED,
    pad=-1,
    confidence=1.0,
    share=0.0,
    scale=1.0,
    softcap=0.0,
    normalize=True,
    divides_by_mass=False,
    weighs_smoothing=True,
)


def formula_with(**changes):
    """Plain cross entropy, but for these fields."""
    return dataclasses.replace(_PLAIN, **changes)


def padded(scores, device=None):
    """A copy as the engine's buffers hold it: each row padded to 16 bytes, here with NaN."""
    positions, classes = scores.shape
    width = classes + -classes % (16 // scores.dtype.itemsize)
    buffer = torch.full((positions, width), math.nan, dtype=scores.dtype, device=device or scores.device)
    return buffer[:, :classes].copy_(scores)


def exact_log_softmax(scores, softcap, scale):
    """In float64. A cap leaves -inf as it is."""
    scores = scores.double()
    if softcap:
        scores = (softcap * (scores / softcap).tanh()).masked_fill(scores == -math.inf, -math.inf)
    return (scores * scale).log_softmax(-1)
