"""What Numba does not publish: its option against reference counting, and the hooks of a dispatcher's cache.

If Numba renames one of them, kernels are compiled in every run, or count references. They still run.
"""

import logging
import pickle
from typing import Any, Protocol

logger = logging.getLogger(__name__)


class CodeStore(Protocol):
    """Where compiled code is kept. `variant` tells apart the signatures of one function, and the processors."""

    def read(self, variant: str) -> bytes | None: ...

    def write(self, variant: str, code: bytes) -> None: ...


def without_reference_counting() -> dict[str, bool]:
    """The options of `numba.njit` for a function that allocates nothing."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {"_nrt": False} if hasattr(CPUTargetOptions, "_nrt") else {}


def cache_obstacle() -> str | None:
    """Why `keep_code_in` cannot work with this Numba, or None."""
    try:
        _cache_class()
    except (ImportError, AttributeError) as error:
        return f"this version of Numba has other hooks for its cache: {error}"
    return None


def keep_code_in(store: CodeStore, dispatcher: Any) -> None:
    """Make a function that `numba.njit` returned look in `store` before it compiles, and write there afterwards."""
    if cache_obstacle() is None:
        dispatcher._cache = _cache_class()(store)


def _cache_class() -> type:
    from numba.core.caching import NullCache
    from numba.core.compiler import CompileResult
    from numba.core.serialize import dumps

    rebuild, reduce = CompileResult._rebuild, CompileResult._reduce

    def variant_of(signature: Any, context: Any) -> str:
        return repr((signature, context.codegen().magic_tuple()))

    class Cache(NullCache):
        """Numba calls these methods under its compiler's lock. Whatever fails in them, compiling is the remedy."""

        def __init__(self, store: CodeStore) -> None:
            self._store = store

        def load_overload(self, signature: Any, context: Any, *_: Any) -> Any:
            try:
                context.refresh()
                code = self._store.read(variant_of(signature, context))
                return None if code is None else rebuild(context, *pickle.loads(code))
            except Exception as error:
                logger.debug("a cached kernel cannot be loaded: %r", error)
                return None

        def save_overload(self, signature: Any, result: Any, *_: Any) -> None:
            try:
                if not result.library.has_dynamic_globals:  # addresses that hold in this process only
                    self._store.write(variant_of(signature, result.target_context), dumps(reduce(result)))
            except Exception as error:
                logger.warning("a kernel will be compiled again in the next run (%r)", error)

    return Cache
