"""Seeds that follow torch's CPU generator without moving its stream.

A seed must differ from call to call, start over with `torch.manual_seed`, and be saved with the generator's state. So
the count of calls lives in that state. A Mersenne Twister has 624 words, but never again reads the low 31 bits of the
first once it is seeded, and the count is added there.
"""

import ctypes
import functools
import hashlib

import torch
from torch import Tensor

_FIRST_WORD = slice(24, 28)  # the bytes of the state that hold it
_UNREAD_BITS = 2**31 - 1


def next_seed(rank: int) -> int:
    """63 bits, from the generator's state, the number of calls so far, and the rank."""
    if _has_unread_bits():
        state = _counted(torch.get_rng_state())
        torch.set_rng_state(state)
    else:  # Another generator than the one that we know: move its stream, so that draws stay independent.
        torch.rand((), device="cpu")
        state = torch.get_rng_state()
    digest = hashlib.sha256(ctypes.string_at(state.data_ptr(), state.nbytes))
    digest.update(str(rank).encode())
    return int.from_bytes(digest.digest()[:8], "little") >> 1


def _counted(state: Tensor) -> Tensor:
    word = state[_FIRST_WORD].view(torch.int32)
    before = int(word)
    word.fill_((before & ~_UNREAD_BITS) | ((before + 1) & _UNREAD_BITS))
    return state


@functools.cache
def _has_unread_bits() -> bool:
    """Try it on generators of our own, both freshly seeded and part-way through their words."""
    plain = torch.Generator().manual_seed(1)
    counting = torch.Generator().manual_seed(1)
    for _ in range(2):
        counting.set_state(_counted(counting.get_state()))
        if torch.equal(counting.get_state(), plain.get_state()):
            return False
        streams = [torch.rand(1500, generator=generator, device="cpu") for generator in (plain, counting)]
        if not torch.equal(*streams):
            return False
    return True
