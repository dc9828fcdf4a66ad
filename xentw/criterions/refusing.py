"""Stopping a run from inside its first step, for what only a batch or the model's output can show."""

import dataclasses
import logging

from fairseq.dataclass import FairseqDataclass

from xentw.checkpoints.resumed import resumed_run
from xentw.corpora.settings import Flags, run_config

logger = logging.getLogger("xentw")


class Refusal(RuntimeError):
    """For any error but a RuntimeError, fairseq's trainer writes a crash checkpoint."""


class IdleFlags:
    """A flag that does nothing stops a new run. A stored run that has trained with it so far can still be resumed."""

    def __init__(self, cfg: Flags, config_class: type[FairseqDataclass]) -> None:
        self._cfg = cfg
        self._config_class = config_class
        self._excused: set[str] = set()

    def refuse(self, complaint: str) -> None:
        """`complaint` names the flag and the remedy."""
        if complaint in self._excused:
            return
        if not self._began_so():
            raise Refusal(complaint)
        self._excused.add(complaint)
        logger.warning("going on as this run began, though a new run would stop here: %s", complaint)

    def _began_so(self) -> bool:
        """Whether a run of this criterion is being resumed, with no flag added or changed."""
        root = run_config(self._cfg)
        earlier = None if root is None else resumed_run(root)
        if earlier is None or not earlier.is_xentw:
            return False
        stored = earlier.criterion
        for field in dataclasses.fields(self._config_class):  # `_name` is one
            if getattr(self._cfg, field.name) not in (field.default, stored.get(field.name)):
                return False
        return True
