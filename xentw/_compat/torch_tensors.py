"""Moved to `xentw._compat.torch`."""

from xentw._compat.torch import ExactBuffers, version_of  # noqa: F401
