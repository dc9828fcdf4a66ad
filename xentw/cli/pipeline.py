"""Moved to `xentw.demo.pipeline`."""

from xentw.demo.pipeline import *  # noqa: F403
