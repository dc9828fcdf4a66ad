"""What the plugin imports of this package: each module that adds something to fairseq."""

import xentw.checkpoints.resuming  # noqa: F401
