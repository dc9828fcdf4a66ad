"""The one way in which repairs replace a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator: replace the function, class or method `owner.name` by `replacement(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    def decorate(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original, updated=() if inspect.isclass(original) else ("__dict__",))
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(patched) if is_static else patched)

    return decorate
