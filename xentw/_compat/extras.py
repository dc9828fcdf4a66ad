"""The lowest versions of the Hugging Face libraries that xentw works with. pyproject.toml says the same."""

import importlib
import re
from importlib.util import find_spec

LOWEST = {"transformers": "5.0", "accelerate": "1.12", "trl": "1.20"}


def require(package: str, *, extra: str) -> None:
    """Raise ImportError unless the package is there, and recent enough. xentw's `extra` installs it."""
    needed = f"xentw.{extra} needs {package} {LOWEST[package]} or later"
    remedy = f"install xentw with the extra [{extra}], or run pip install '{package}>={LOWEST[package]}'"
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{needed}, which is not installed: {remedy}", name=package)
    version = importlib.import_module(package).__version__
    if _release(version) < _release(LOWEST[package]):
        raise ImportError(f"{needed}, not {version}: {remedy}", name=package)


def _release(version: str) -> list[int]:
    """The major and the minor number."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
