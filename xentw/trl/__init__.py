"""xentw's loss in TRL's `SFTTrainer`. It needs the extra `[trl]`."""

from xentw._compat.extras import require

require("trl", extra="trl")

from xentw.trl.trainer import SFTTrainer  # noqa: E402

__all__ = ["SFTTrainer"]
