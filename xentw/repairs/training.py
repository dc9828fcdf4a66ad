"""Which criterion a trainer has."""

from typing import TYPE_CHECKING

from xentw.repairs.patching import logger

if TYPE_CHECKING:
    from fairseq.trainer import Trainer


def uses_xentw(trainer: "Trainer") -> bool:
    return getattr(trainer.get_criterion(), "is_xentw", False)


def applies(trainer: "Trainer", change: str) -> bool:
    logger.info("repairing fairseq: %s", change)
    return True
