"""Which trainer is running, so that a run that uses no xentw criterion keeps fairseq's own numbers."""

import logging
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

logger = logging.getLogger("xentw.repairs")

_latest: "weakref.ref[Any] | None" = None
_announced: set[str] = set()


def track_trainers(trainer_module: ModuleType) -> None:
    @around(trainer_module.Trainer, "__init__")
    def remember(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        global _latest
        original(trainer, *args, **kwargs)
        _latest = weakref.ref(trainer)
        _announced.clear()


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
