"""A teacher's likeliest classes in five bytes each, without spoiling the probability that is left for the others.

If each probability were rounded by itself, a small rest would drown in their errors, and might be negative. So an entry
holds its log-odds against everything that comes after it, the rest included. However those are rounded, the
probabilities and the rest add up to 1, and each keeps its relative precision.

An entry is a little-endian number of 40 bits: the class in as many high bits as the vocabulary needs, and the log-odds
in the others, in equal steps from -64 to 64. With 32,768 classes a step is 4e-6, and with 262,144 it is 3e-5.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from xentw import TopK

ENTRY_BYTES = 5
MOST_CLASSES = 2**22
_LARGEST_LOG_ODDS = 64.0


def pack(top: TopK, class_count: int) -> NDArray[np.uint8]:
    """Turn `top`, positions x K of `class_count` classes in all, into bytes, positions x K x 5.

    >>> top = TopK(torch.tensor([[70_000, 3]]), torch.tensor([[0.9, 0.099]]).log(), torch.tensor([0.001]).log())
    >>> again = unpack(pack(top, 100_000), 100_000)
    >>> again.classes.tolist(), round(again.log_rest.exp().item(), 6)
    ([[70000, 3]], 0.001)
    """
    assert top.log_rest is not None
    log_probs, order = top.log_probs.double().sort(dim=-1, descending=True)
    classes = top.classes.long().gather(-1, order)
    probs = log_probs.exp()
    rest = top.log_rest.double().exp().unsqueeze(-1)
    later = torch.cat([probs[..., 1:], rest], dim=-1).flip(-1).cumsum(-1).flip(-1)
    log_odds = (log_probs - later.log()).nan_to_num(nan=0.0)  # NaN where nothing is left, and any odds will do
    log_odds = log_odds.clamp(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)

    bits = _log_odds_bits(class_count)
    steps = ((log_odds + _LARGEST_LOG_ODDS) / _step(bits)).round().long()
    entries = ((classes << bits) | steps).cpu().numpy().astype("<i8")
    return np.ascontiguousarray(entries[..., None].view(np.uint8)[..., :ENTRY_BYTES])


def unpack(packed: NDArray[np.uint8], class_count: int) -> TopK:
    """The inverse of `pack`, on the CPU. The classes are int32, and the log-probabilities float64."""
    wide = np.zeros((*packed.shape[:-1], 8), np.uint8)
    wide[..., :ENTRY_BYTES] = packed
    entries = torch.from_numpy(wide.view("<i8")[..., 0])
    bits = _log_odds_bits(class_count)
    log_odds = (entries & (2**bits - 1)).double() * _step(bits) - _LARGEST_LOG_ODDS
    log_later = F.logsigmoid(-log_odds).cumsum(-1)
    return TopK((entries >> bits).int(), log_later + log_odds, log_later[..., -1])


def _log_odds_bits(class_count: int) -> int:
    return 8 * ENTRY_BYTES - (class_count - 1).bit_length()


def _step(bits: int) -> float:
    return 2 * _LARGEST_LOG_ODDS / (2**bits - 1)
