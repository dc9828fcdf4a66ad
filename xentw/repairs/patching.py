"""The one way in which repairs replace a function."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator: replace the function or method `owner.name` by `replacement(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    def decorate(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return decorate
