"""Importing this module repairs fairseq, and registers xentw's criterions and tasks with it."""

from xentw import repairs

repairs.apply()
