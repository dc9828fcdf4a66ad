"""Data weights in temporary files, which loader workers map in place of each getting a pickled copy."""

import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import IO, Any

import numpy as np


class DataWeights:
    """The float64 weights of each sentence: a vector of one, or with `lengths` of one for each token.

    `values` holds them end to end.
    """

    def __init__(self, values: np.ndarray, lengths: np.ndarray | None = None) -> None:
        self._values = _share(values)
        self._starts = None if lengths is None else _share(np.insert(lengths.cumsum(dtype=np.int64), 0, 0))

    def __len__(self) -> int:
        return len(self._values.array) if self._starts is None else len(self._starts.array) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = (index, index + 1) if self._starts is None else self._starts.array[index : index + 2]
        return self._values.array[start:stop]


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


def _adopt(descriptor: Any, dtype: np.dtype, length: int) -> _SharedArray:
    return _SharedArray(os.fdopen(descriptor.detach(), "rb"), dtype, length)
