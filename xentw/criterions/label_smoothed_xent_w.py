"""The criterion `label_smoothed_xent_w`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.criterions import register_criterion
from torch import Tensor

from xentw import LossOutput
from xentw.checks import check_choice, check_number
from xentw.criterions.base import Sample, XentwCriterion
from xentw.criterions.config import FUSE_MODES, LabelSmoothedXentWConfig
from xentw.criterions.model_output.running import ModelOutput, read_output, run_model
from xentw.criterions.reports.tokens import TokenReports, log_token_reports

logger = logging.getLogger("xentw")

_YAML_BOOLEANS = {"True": "on", "False": "off"}  # what a config file's bare `on` and `off` turn into


@register_criterion("label_smoothed_xent_w", dataclass=LabelSmoothedXentWConfig)
class LabelSmoothedXentWCriterion(XentwCriterion):
    """Label-smoothed cross entropy with class weights, for any task whose targets are tokens."""

    resumes_from: tuple[str, ...] = ("LabelSmoothedCrossEntropyCriterion",)

    def __init__(self, cfg: LabelSmoothedXentWConfig, task: Any) -> None:
        self.fuse_projection = _YAML_BOOLEANS.get(str(cfg.fuse_projection), cfg.fuse_projection)
        self.ignore_prefix_size = cfg.ignore_prefix_size
        self.sentence_avg = cfg.sentence_avg is True  # a config built by hand holds an unresolved reference
        check_choice("--fuse-projection", self.fuse_projection, FUSE_MODES)
        check_number("--ignore-prefix-size", self.ignore_prefix_size)
        if self.sentence_avg and cfg.normalize_by == "weights":
            raise ValueError("--normalize-by weights and --sentence-avg each set the divisor: choose one")
        super().__init__(cfg, task)
        self.reports = TokenReports(cfg, self.weighting.bands, self.padding_idx)
        self.predict = cfg.report_accuracy or cfg.report_frequency_bands
        self._in_forward_only = [
            *["--normalize-by weights"] * (cfg.normalize_by == "weights"),
            *["--fuse-projection on"] * (self.fuse_projection == "on"),
        ]

    def compute_loss(self, model: Any, net_output: Any, sample: Sample, reduce: bool = True) -> tuple[Tensor, Tensor]:
        """The loss and the nll, as the stock criterion gives them, for a task that runs the model itself."""
        while self._in_forward_only:
            logger.warning("%s has no effect: this task runs the model itself", self._in_forward_only.pop())
        _, outcome, _ = self._score(model, sample, read_output(model, net_output), reduce)
        if reduce:
            return outcome.loss, outcome.nll.sum()
        return self.unreduced(outcome.loss), self.unreduced(outcome.nll)

    def run(self, model: Any, sample: Sample) -> ModelOutput:
        backend = self.cross_entropy.backend
        return run_model(model, sample, fuse=self.fuse_projection, backend=backend, pad=self.padding_idx)

    def targets(self, model: Any, sample: Sample, output: ModelOutput) -> Tensor:
        target = model.get_targets(sample, output.net_output)
        if self.ignore_prefix_size:  # masked, because slicing the scores would copy them
            in_prefix = torch.arange(target.shape[1], device=target.device) < self.ignore_prefix_size
            target = target.masked_fill(in_prefix, self.padding_idx)
        return target

    def count(self, model: Any, sample: Sample, kept: Tensor) -> tuple[int | Tensor, int | Tensor]:
        # A count made on the device makes the trainer wait for it, so the task's is taken wherever it is right.
        if hasattr(model, "encoder") and not hasattr(model, "decoder"):
            return sample["ntokens"], kept.sum()  # a masked language model's task counts the input
        ntargets = kept.sum() if self.ignore_prefix_size else sample["ntokens"]
        return ntargets, ntargets

    def report(self, output: ModelOutput, target: Tensor, kept: Tensor, outcome: LossOutput) -> dict[str, Tensor]:
        return self.reports(target, kept, outcome)

    def unreduced(self, values: Tensor) -> Tensor:
        """A column, with a row for each position after the prefix."""
        return (values[:, self.ignore_prefix_size :] if self.ignore_prefix_size else values).reshape(-1, 1)

    @classmethod
    def log_reports(cls, totals: Mapping[str, Tensor]) -> None:
        log_token_reports(totals)
