"""What the plugin imports of this package: each module that adds something to fairseq."""

from xentw.checkpoints import best_metric, distribution, hosts, loading, progress, resuming, retired_flags  # noqa: F401
