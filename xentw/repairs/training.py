"""Which trainer is running, so that a run that uses no xentw criterion keeps fairseq's own numbers."""

import weakref
from typing import Any

from xentw.repairs.patching import Call, Patches, around, logger, repair

_latest: "weakref.ref[Any] | None" = None
_announced: set[str] = set()


@repair("fairseq.trainer", is_feature=True)
def trainer_tracking(module: Any) -> Patches:
    """Note which trainer is running, for the repairs that act only under xentw's criterions."""

    def remember(call: Call, self: Any) -> None:
        global _latest
        call()
        _latest = weakref.ref(self)
        _announced.clear()

    yield around(module.Trainer, "__init__", remember)


def current_trainer() -> Any:
    """The trainer built last, while it lives. None in commands that do not train."""
    return _latest and _latest()


def uses_xentw(trainer: Any) -> bool:
    return trainer is not None and getattr(trainer.get_criterion(), "is_xentw", False)


def applies(trainer: Any, change: str) -> bool:
    """Whether a repair that changes numbers may act on `trainer`. If so, log `change`, once a run."""
    if not uses_xentw(trainer):
        return False
    if change not in _announced:
        _announced.add(change)
        logger.info("repairing fairseq: %s", change)
    return True
