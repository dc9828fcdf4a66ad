"""Finding a private name that a library may have renamed."""

import importlib
from typing import TypeVar

Found = TypeVar("Found")

missing: list[str] = []  # a test keeps this empty on the versions that we support


def private(module: str, path: str, otherwise: Found) -> Found:
    """`module.path`, or `otherwise` if it is gone. A stand-in may cost speed or a feature, but never a result."""
    try:
        found = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{path}")
        return otherwise
    return found  # type: ignore[return-value]
