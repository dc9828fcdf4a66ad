"""Which criterion a trainer has."""

from typing import TYPE_CHECKING

from xentw.repairs.patching import logger

if TYPE_CHECKING:
    from fairseq.trainer import Trainer


def applies(trainer: "Trainer", change: str) -> bool:
    logger.info("repairing fairseq: %s", change)
    return True
