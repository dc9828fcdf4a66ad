"""Data weights in a temporary file, which loader workers map in place of each getting a pickled copy."""

import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import IO, Any

import numpy as np


class DataWeights:
    """The weights of each sentence: a vector of one, or one for each token.

    `values` holds every sentence's weights end to end, and `counts` how many each has. With `lengths` they belong to
    tokens, and a sentence that has one too few gets the weight 1 for its `</s>`.
    """

    def __init__(self, values: np.ndarray, counts: np.ndarray, lengths: np.ndarray | None = None) -> None:
        arrays = [values] if lengths is None else [values, np.concatenate([[0], np.cumsum(counts)]), lengths]
        self._parts = list(map(_SharedArray, arrays))

    def __len__(self) -> int:
        return len(self._parts[-1].array)

    def __getitem__(self, index: int) -> np.ndarray:
        if len(self._parts) == 1:
            return self._parts[0].array[index : index + 1]
        values, starts, lengths = (part.array for part in self._parts)
        listed = values[starts[index] : starts[index + 1]]
        return listed if len(listed) == lengths[index] else np.append(listed, 1.0)


class _SharedArray:
    """The file has no name, so that a killed run leaves nothing behind. Pickling passes its descriptor on."""

    def __init__(self, values: np.ndarray) -> None:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the array)
            file.write(np.ascontiguousarray(values).data)
            file.flush()
        except OSError as error:
            raise OSError(f"no room for the data weights in {tempfile.gettempdir()} ({error}); set TMPDIR") from None
        self._map(file, values.dtype, len(values))

    def _map(self, file: IO[bytes], dtype: np.dtype, length: int) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        # An empty file cannot be mapped, and a plain view is faster to slice than a memmap.
        self.array = np.asarray(np.memmap(file, dtype, "r", shape=length)) if length else np.empty(0, dtype)

    def __getstate__(self) -> tuple[Any, ...]:
        if not hasattr(reduction, "DupFd"):  # Windows
            return (self.array,)
        return reduction.DupFd(self._file.fileno()), self.array.dtype, len(self.array)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if len(state) == 1:
            _SharedArray.__init__(self, *state)
        else:
            self._map(os.fdopen(state[0].detach(), "rb"), *state[1:])
