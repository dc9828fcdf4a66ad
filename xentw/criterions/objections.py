"""Objections to weights stop a new run, but not one that began with those weights under an earlier release."""

import logging
from collections.abc import Callable
from functools import cached_property

from xentw.checkpoints.resumed import resumed_run
from xentw.checkpoints.runs import Run
from xentw.corpora.settings import Flags, run_config

logger = logging.getLogger("xentw")


class Objections:
    """Pass `add` to the readers of weights, and call `settle` once the weights are known.

    `cfg` is the criterion's or the task's part of the run's config.
    """

    def __init__(self, cfg: Flags) -> None:
        self._root = run_config(cfg)
        self._held: list[str] = []

    @cached_property
    def _earlier(self) -> Run | None:
        """The run that is being resumed or validated."""
        return None if self._root is None else resumed_run(self._root)

    def add(self, objection: str) -> None:
        if self._earlier is None:
            raise ValueError(objection)
        self._held.append(objection)

    def settle(self, began_so: Callable[[Run], bool]) -> None:
        """Raise the first objection, unless the earlier run `began_so`: with the weights that were objected to."""
        for objection in self._held:
            if self._earlier is None or not began_so(self._earlier):
                raise ValueError(objection)
            logger.warning("going on as this run began, though a new run would stop here: %s", objection)
