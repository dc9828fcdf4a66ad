"""What a job's score is."""

import math
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xentw import metrics
from xentw.repairs.hydra_jobs import inputs

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig


@dataclass(frozen=True)
class JobObjective:
    """A validation metric, and which way is better."""

    metric: str
    maximize: bool

    @classmethod
    def of(cls, cfg: "FairseqConfig") -> "JobObjective":
        """The objective of a job with `cfg`. Raises a ValueError for a loss that is to be maximised."""
        metric = cfg.checkpoint.best_checkpoint_metric
        if metric == metrics.UNNAMED:
            metric = _default_metric(cfg)
        return cls(metric, metrics.is_maximized(metric, cfg.checkpoint.maximize_best_checkpoint_metric))

    def __str__(self) -> str:
        return f"{self.direction} {self.metric}"

    @property
    def direction(self) -> str:
        """As Optuna names it."""
        return "maximize" if self.maximize else "minimize"

    @property
    def worst(self) -> float:
        """The score of a job that has none."""
        return -math.inf if self.maximize else math.inf

    def best(self, scores: Iterable[float]) -> float:
        """The best of the finite `scores`.

        >>> JobObjective("bleu", maximize=True).best([20.0, math.nan, 30.0])
        30.0
        """
        choose = max if self.maximize else min
        return choose(filter(math.isfinite, scores), default=self.worst)

    def write_into(self, cfg: "FairseqConfig") -> None:
        cfg.checkpoint.best_checkpoint_metric = self.metric
        cfg.checkpoint.maximize_best_checkpoint_metric = self.maximize


def _default_metric(cfg: "FairseqConfig") -> str:
    """The criterion's own. It may be a user's, which training would import only later."""
    from fairseq.criterions import CRITERION_REGISTRY
    from fairseq.utils import import_user_module
    from omegaconf import OmegaConf

    name = OmegaConf.select(cfg, "criterion._name") or ""
    if name not in CRITERION_REGISTRY:
        for folder in inputs.find(cfg, "common.user_dir"):
            import_user_module(Namespace(user_dir=folder))
    if name.startswith("label_smoothed_cross_entropy"):  # By `loss`, the least smoothing would always win.
        return "nll_loss"
    return getattr(CRITERION_REGISTRY.get(name), "default_metric", "loss")
