"""What the criterion for tokens and the classifier share: the cross entropy under their flags, and their log."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from fairseq.criterions import FairseqCriterion
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from xentw import CrossEntropyLoss, LossOutput, TopK
from xentw.corpora.settings import Flags
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import check_choices, loss_options
from xentw.criterions.reports.sums import LoggingOutput
from xentw.criterions.weighting import Weighting
from xentw.engine.call import Comparison
from xentw.engine.sources import Ensemble, Source
from xentw.losses.modules import describe, evaluate_terms

logger = logging.getLogger("xentw")


class BatchLoss(NamedTuple):
    """What fairseq expects from a criterion."""

    loss: Tensor  # in nats
    sample_size: int | Tensor  # fairseq divides the gradient by its sum over the update
    logging_output: LoggingOutput


class WeightedLoss(nn.Module):
    """The cross entropy, with the weights and options that the flags give it.

    Args:
        cfg: The flags.
        config_class: Declares the fields of `cfg` to read.
        task: Gives the classes, and their counts.
        pad: The class that marks a position without a target, or None for a classifier's labels.
    """

    def __init__(self, cfg: Flags, config_class: type[LossConfig], task: FairseqTask, *, pad: int | None) -> None:
        super().__init__()
        check_choices(config_class, cfg)
        options = loss_options(config_class, cfg)
        if cfg.smoothing_prior is not None and cfg.smoothing_convention != "nonpad":
            raise ValueError(f"--smoothing-prior needs --smoothing-convention nonpad, not {cfg.smoothing_convention}")
        self.divides_by_weights = cfg.normalize_by == "weights"
        self.weighting = Weighting(cfg, task, labels=pad is None)
        self.cross_entropy = CrossEntropyLoss(
            self.weighting.class_weight,
            smoothing_prior=self.weighting.smoothing_prior,
            ignore_index=pad,
            reduction="sum",
            dim=-1,
            **options,
        )
        # The weights follow the flags, not a checkpoint.
        for name, buffer in list(self.cross_entropy.named_buffers(recurse=False)):
            self.cross_entropy.register_buffer(name, buffer, persistent=False)
        self.predict = False  # whether to find each position's arg-max too
        self._device: torch.device | None = None
        self._logged_lines: set[str] = set()
        self._occasions: set[tuple[str, bool]] = set()

    def forward(
        self,
        scores: Source,
        target: Tensor,
        weight: Tensor | None,
        path: str,
        second: Source | Ensemble | TopK | None = None,
        comparison: Comparison | None = None,
    ) -> LossOutput:
        """The loss of `scores`, which `path` describes for the log. `comparison` adds a divergence from `second`."""
        module = self.cross_entropy
        # The plan may change with a batch's size. The first of training, and of validation, stands for the rest.
        occasion = (path, torch.is_grad_enabled())
        if occasion not in self._occasions:
            self._occasions.add(occasion)
            self.log_once(f"loss from {path}, {describe(module, scores, target, second=second, comparison=comparison)}")
        return evaluate_terms(
            module, scores, target, position_weight=weight, predict=self.predict, second=second, comparison=comparison
        )

    def prepare(self, criterion: nn.Module, device: torch.device, *, reduce: bool, predict: bool) -> None:
        """Get ready for a batch of `criterion`, which this module belongs to."""
        if device != self._device:  # With several ranks, fairseq leaves a criterion without parameters on the CPU.
            criterion.to(device)
            self._device = device
        self.cross_entropy.reduction = "sum" if reduce else "none"
        self.predict = predict

    def log_once(self, line: str) -> None:
        if line not in self._logged_lines:
            self._logged_lines.add(line)
            logger.info("%s", line)


class XentwCriterion(FairseqCriterion):
    """What checkpoints and the log ask of a criterion. Its state is in `xentw`, so other names are a subclass's."""

    is_xentw = True
    resumes_from: tuple[str, ...] = ()  # stock criterions whose checkpoints resume under this one, optimizer and all
    terms: Sequence[str] = ()  # logged in bits, with the divisor of `loss`
    default_metric = "nll_loss"  # picks the best checkpoint, unless --best-checkpoint-metric is given

    xentw: WeightedLoss
    checkpoint_facts: dict[str, str]

    @property
    def weights_digest(self) -> str:
        return self.xentw.weighting.digest

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def batch_loss(loss: Tensor, sample_size: int | Tensor, logging_output: LoggingOutput) -> BatchLoss:
    """With a copy of the sample size, since the trainer zeroes a dummy batch's in place."""
    return BatchLoss(loss, sample_size.clone() if isinstance(sample_size, Tensor) else sample_size, logging_output)


def total(values: Tensor) -> Tensor:
    """The sum of a loss that may have one value a position, without its gradient."""
    return values.detach().sum() if values.dim() else values.detach()
