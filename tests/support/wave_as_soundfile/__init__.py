"""A `--user-dir` that lets fairseq's speech tasks read 16-bit WAV files without the package soundfile."""

import sys
import wave
from types import SimpleNamespace

import numpy as np


def _read(path, dtype):
    with wave.open(path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return (samples / 2**15).astype(dtype), file.getframerate()


sys.modules["soundfile"] = SimpleNamespace(read=_read)
