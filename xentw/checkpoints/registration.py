"""What the plugin imports of this package: each module that adds something to fairseq."""

from xentw.checkpoints import distribution, hosts, loading, progress, resuming  # noqa: F401
