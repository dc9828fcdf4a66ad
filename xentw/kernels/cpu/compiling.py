"""Compiling with Numba, and keeping the result. A bad cache costs a compile, never a run.

Numba's own cache raises at a damaged file or a full disk. It also numbers its files through an index without a lock,
so two processes can give one file to two dtypes. Here a kernel's file is named after all that decides its code.
"""

import hashlib
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.extending import register_jitable

from xentw import files
from xentw._compat import numba_internals
from xentw.kernels import tables

Function = TypeVar("Function", bound=Callable[..., object])

logger = logging.getLogger(__name__)

# Importing fairseq from a script leaves the root logger at DEBUG, where compiling a kernel prints 20,000 lines.
if logging.getLogger("numba").level == logging.NOTSET:
    logging.getLogger("numba").setLevel(logging.INFO)

# A kernel holds the helpers and constants of the other files too. They are read now, since an upgrade may replace
# them while this process runs.
_SOURCE_FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(tables.__file__), Path(numba_internals.__file__)]
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).hexdigest()
_SEAL_BYTES = hashlib.sha256().digest_size
# No fastmath, which would break the rules on NaN and -inf.
_OPTIONS = {"error_model": "numpy", **numba_internals.without_reference_counting()}


def compiled(function: Function) -> Function:
    """A kernel that Python calls. It is compiled on first use, and runs without the GIL.

    The function may use what its own file, this folder and `tables` define: a change elsewhere would go unnoticed.
    """
    if function.__closure__:
        raise TypeError(f"{function.__qualname__} is a closure, whose variants would share a name and a cache file")
    kernel = numba.njit(nogil=True, **_OPTIONS)(function)
    numba_internals.keep_code_in(_KernelFiles(function), kernel)
    return cast(Function, kernel)


def called(function: Function) -> Function:
    """A function that kernels call."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A function that becomes part of each kernel that calls it."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def obstacle() -> str | None:
    """Why no kernel can be compiled in this process, or None."""
    return "NUMBA_DISABLE_JIT turns its compiler off" if numba.config.DISABLE_JIT else None


def cache_state() -> str:
    """Where compiled kernels are kept, or why they cannot be, in words."""
    if reason := numba_internals.cache_obstacle():
        return f"kernels are compiled anew in every run ({reason})"
    try:
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(1 << 16))  # a full disk still takes an empty file
    except (OSError, RuntimeError) as error:
        return f"kernels are compiled anew in every run ({error}); set NUMBA_CACHE_DIR to a folder that can be written"
    return f"kernels are kept in {folder}"


def _folder() -> Path:
    """Not inside the package, where an uninstall would leave files behind. Raises RuntimeError if there is no home."""
    return Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xentw"


def _seal(path: Path, payload: bytes) -> bytes:
    """Damaged machine code would crash or miscompute, and so would a sound file under another's name."""
    return hashlib.sha256(path.name.encode() + payload).digest()


class _KernelFiles:
    """One file for each variant of a function."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._source = Path(inspect.getfile(function)).read_bytes()  # which may lie outside the kernels' folder

    def read(self, variant: str) -> bytes | None:
        try:
            path = self._path(variant)
            content = path.read_bytes()
        except (OSError, RuntimeError) as error:  # mostly a file that is not there yet
            logger.debug("no cached %s: %r", self._name, error)
            return None
        seal, code = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
        if seal != _seal(path, code):
            logger.warning("%s is damaged: compiling that kernel again", path)
            return None
        return code

    def write(self, variant: str, code: bytes) -> None:
        try:
            path = self._path(variant)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(path, _seal(path, code) + code)
        except (OSError, RuntimeError) as error:
            logger.warning("%s will be compiled again in the next run (%s); set NUMBA_CACHE_DIR", self._name, error)

    def _path(self, variant: str) -> Path:
        config = numba.config
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        settings = config.OPT, config.BOUNDSCHECK, config.LOOP_VECTORIZE, config.SLP_VECTORIZE
        key = repr((_SOURCES, self._source, variant, versions, settings))
        return _folder() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
