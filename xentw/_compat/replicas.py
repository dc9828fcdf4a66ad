"""Moved to `xentw._compat.torch`."""

from xentw._compat.torch import ignore_in_ddp, xla_has_started  # noqa: F401
