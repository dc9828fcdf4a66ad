"""Moved to `xentw._compat.torch`."""

from xentw._compat.torch import HOOK_KINDS, hooks_of  # noqa: F401
