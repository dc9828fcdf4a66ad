"""The one mechanism by which xentw changes fairseq.

A repair is a generator. It gets its target module, and yields patches, or none where the fault is absent. The patches
are all checked before any is made, so a repair that does not fit a user's own fairseq is skipped whole.
"""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

logger = logging.getLogger("xentw.repairs")

_SIGNS_OF_A_MISFIT = (AttributeError, ImportError, LookupError, TypeError)


class Patch(NamedTuple):
    owner: Any
    name: str
    value: Any
    is_wrapper: bool = False


Patches = Iterator[Patch]


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Send calls of `owner.name` to `wrapper(call, ...)`, whose other parameters name the arguments that it reads."""
    return Patch(owner, name, wrapper, is_wrapper=True)


class Call:
    """A call of the original function, to be made with every argument as given, but for the named changes."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.started = self.finished = False

    def __call__(self, /, **changes: Any) -> Any:
        args, kwargs = self.args, self.kwargs
        if changes:
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.arguments.update(changes)
            args, kwargs = bound.args, bound.kwargs
        self.started = True
        self.result = self.function(*args, **kwargs)
        self.finished = True
        return self.result


@dataclass
class Repair:
    target: str  # the module to wait for
    patches: Callable[[Any], Patches]
    is_feature: bool  # part of the plugin, and so kept by XENTW_SKIP_REPAIRS=all
    parts: tuple[str, ...]  # further names for XENTW_SKIP_REPAIRS, which the repair looks for itself
    state: str = ""

    def install(self, module: Any) -> None:
        try:
            checked = [(p.owner, p.name, self._wrap(p) if p.is_wrapper else p.value) for p in self.patches(module)]
        except Exception as error:
            self._give_up(error)
            return
        for owner, name, value in checked:
            setattr(owner, name, value)
        self.state = "active" if checked else "not needed"

    def _wrap(self, patch: Patch) -> Any:
        stored = inspect.getattr_static(patch.owner, patch.name)
        original = stored.__func__ if isinstance(stored, staticmethod | classmethod) else stored
        signature = inspect.signature(original)
        wanted = list(inspect.signature(patch.value).parameters)[1:]
        if missing := [name for name in wanted if name not in signature.parameters]:
            raise TypeError(f"{patch.name}{signature} has no parameter {missing[0]!r}")

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = Call(original, args, kwargs)
            if self.state == "active":
                try:
                    bound = signature.bind(*args, **kwargs)
                    bound.apply_defaults()
                    return patch.value(call, *(bound.arguments[name] for name in wanted))
                except _SIGNS_OF_A_MISFIT as error:  # A signature does not show what has changed inside.
                    if call.started and not call.finished:
                        raise
                    self._give_up(error)
            return call.result if call.finished else call()

        return patched if original is stored else type(stored)(patched)

    def _give_up(self, error: Exception) -> None:
        self.state = f"skipped: does not fit: {error!r}"
        logger.warning("xentw skips its repair %s, which does not fit this fairseq: %r", self.patches.__name__, error)


REPAIRS: dict[str, Repair] = {}


def repair(target: str, *, is_feature: bool = False, parts: tuple[str, ...] = ()) -> Callable[[Any], Repair]:
    """Decorator: list a repair under its function's name. `xentw doctor` prints the first line of the docstring."""
    return lambda patches: REPAIRS.setdefault(patches.__name__, Repair(target, patches, is_feature, parts))


def skipped_names() -> set[str]:
    return set(os.environ.get("XENTW_SKIP_REPAIRS", "").lower().replace("-", "_").replace(",", " ").split())


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or an object for the length of a block."""
    previous, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)
