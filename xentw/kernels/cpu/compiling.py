"""Compiling with Numba, and where the result is kept."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Importing fairseq from a script leaves the root logger at DEBUG, where compiling a kernel prints 20,000 lines.
if logging.getLogger("numba").level == logging.NOTSET:
    logging.getLogger("numba").setLevel(logging.INFO)

# Numba notices a change to a kernel's own file, but not to the files that it calls into.
_SOURCES_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. No fastmath, which would break the rules on NaN and -inf; no reference counting.

    Numba would cache inside the package, where an uninstall leaves the files behind. It reads its two settings while
    it decorates, so they are changed for that moment only.
    """
    options = {"nogil": True, "error_model": "numpy", "_nrt": False}
    config = numba.config
    settings = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    try:
        caches = Path(config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        config.CACHE_DIR = str(caches / "xentw" / _SOURCES_DIGEST[:16])
        config.CACHE_LOCATOR_CLASSES = "UserProvidedCacheLocator"
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is no home folder, or it is not writable
        return numba.njit(**options)(function)
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = settings
