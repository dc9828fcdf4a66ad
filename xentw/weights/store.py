"""Data weights in temporary files, which loader workers map in place of each getting a pickled copy."""

import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import IO, Protocol

import numpy as np


class DataWeights(Protocol):
    """The float64 weights of each sentence: a vector of one, or of one for each token."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> np.ndarray: ...


class SentenceWeights:
    def __init__(self, values: np.ndarray) -> None:
        self._values = _share(values)

    def __len__(self) -> int:
        return len(self._values.array)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._values.array[index : index + 1]


class TokenWeights:
    """`values` holds every sentence's weights end to end, and `counts` how many each has.

    A sentence that has one fewer than its entry in `lengths` gets the weight 1 for its `</s>`.
    """

    def __init__(self, values: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> None:
        self._values = _share(values)
        self._starts = _share(np.concatenate([[0], np.cumsum(counts)]))
        self._lengths = _share(lengths)

    def __len__(self) -> int:
        return len(self._lengths.array)

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self._starts.array[index : index + 2]
        listed = self._values.array[start:stop]
        if len(listed) < self._lengths.array[index]:
            return np.append(listed, 1.0)
        return listed


class _Descriptor(Protocol):
    def detach(self) -> int: ...


class _SharedArray:
    """The file has no name, so that a killed run leaves nothing behind. Pickling passes its descriptor on."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, length: int) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        # An empty file cannot be mapped, and a plain view is faster to slice than a memmap.
        self.array = np.asarray(np.memmap(file, dtype, "r", shape=length)) if length else np.empty(0, dtype)

    def __reduce__(self) -> tuple[Callable[..., "_SharedArray"], tuple[object, ...]]:
        if not hasattr(reduction, "DupFd"):  # Windows
            return _share, (self.array,)
        return _adopt, (reduction.DupFd(self._file.fileno()), self.array.dtype, len(self.array))


def _share(values: np.ndarray) -> _SharedArray:
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the array)
        file.write(np.ascontiguousarray(values).data)
        file.flush()
    except OSError as error:
        remedy = "set TMPDIR to a disk with 8 bytes free for each weight"
        raise OSError(f"no room for the data weights in {tempfile.gettempdir()} ({error}); {remedy}") from None
    return _SharedArray(file, values.dtype, len(values))


def _adopt(descriptor: _Descriptor, dtype: np.dtype, length: int) -> _SharedArray:
    return _SharedArray(os.fdopen(descriptor.detach(), "rb"), dtype, length)
