"""Compiling with Numba, and keeping the result. A bad cache costs a compile, never a run.

Numba's own cache raises at a damaged file or a full disk. It also numbers its files through an index without a lock,
so two processes can give one file to two dtypes. Here a kernel's file is named after all that decides its code.
"""

import contextlib
import hashlib
import inspect
import logging
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

logger = logging.getLogger(__name__)

# Importing fairseq from a script leaves the root logger at DEBUG, where compiling a kernel prints 20,000 lines.
if logging.getLogger("numba").level == logging.NOTSET:
    logging.getLogger("numba").setLevel(logging.INFO)

# A kernel holds the helpers and constants of the other files too. They are read now, since an upgrade may replace
# them while this process runs.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
_SEAL_BYTES = hashlib.sha256().digest_size


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. No fastmath, which would break the rules on NaN and -inf; no reference counting.

    The function may use what its own file and `xentw.kernels` define: a change elsewhere would go unnoticed.
    """
    if function.__closure__:
        raise TypeError(f"{function.__qualname__} is a closure, whose variants would share a name and a cache file")
    kernel = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    kernel._cache = _KernelCache(function)
    return kernel


def obstacle() -> str | None:
    """Why no kernel can be compiled in this process, or None."""
    return "NUMBA_DISABLE_JIT turns its compiler off" if numba.config.DISABLE_JIT else None


def cache_state() -> str:
    """Where compiled kernels are kept, or why they cannot be, in words."""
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


class _KernelCache(NullCache):
    """One file for each signature of a function. Numba calls these methods under its compiler's lock."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._source = Path(inspect.getfile(function)).read_bytes()  # which may lie outside the kernels' folder

    def _path(self, signature: Any, context: Any) -> Path:
        config = numba.config
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        settings = config.OPT, config.BOUNDSCHECK, config.LOOP_VECTORIZE, config.SLP_VECTORIZE
        key = repr((_SOURCES, self._source, signature, context.codegen().magic_tuple(), versions, settings))
        return _folder() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            path = self._path(signature, context)
            content = path.read_bytes()
            seal, payload = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
            if seal == _seal(path, payload):
                return CompileResult._rebuild(context, *pickle.loads(payload))
            logger.warning("%s is damaged: compiling that kernel again", path)
        except Exception as error:  # mostly a file that is not there yet; whatever it is, compiling is the remedy
            logger.debug("no cached %s: %r", self._name, error)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold in this process only
            return
        try:
            path, payload = self._path(signature, result.target_context), dumps(result._reduce())
            _write_whole(path, _seal(path, payload) + payload)
        except Exception as error:
            logger.warning("%s will be compiled again in the next run (%s); set NUMBA_CACHE_DIR", self._name, error)


def _write_whole(path: Path, content: bytes) -> None:
    """Another process sees the whole file or none."""
    draft = path.with_name(f"draft-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from error  # a failed write names no file
