"""The criterion `label_smoothed_xent_w`."""

import logging
from typing import Any

import torch
from fairseq.criterions import register_criterion
from torch import Tensor

from xentw import LossOutput, Projection
from xentw.criterions.base import Sample, Step, XentwCriterion, for_trainer
from xentw.criterions.config import FUSE_MODES, LabelSmoothedXentWConfig
from xentw.criterions.metrics import band_outputs, log_token_metrics, sum_outputs
from xentw.criterions.model_output import ModelOutput, run_model
from xentw.criterions.weighting import Weighting
from xentw.kernels import choose_backend
from xentw.losses.options import check_choice, check_number
from xentw.utils.perplexity import perplexity_histogram

logger = logging.getLogger("xentw")

_YAML_BOOLEANS = {"True": "on", "False": "off"}  # what a config file's bare `on` and `off` turn into


@register_criterion("label_smoothed_xent_w", dataclass=LabelSmoothedXentWConfig)
class LabelSmoothedXentWCriterion(XentwCriterion):
    """Label-smoothed cross entropy with class weights, for any task that `label_smoothed_cross_entropy` serves."""

    resumes_from: tuple[str, ...] = ("LabelSmoothedCrossEntropyCriterion",)

    def __init__(self, cfg: LabelSmoothedXentWConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self.fuse_projection = _YAML_BOOLEANS.get(str(cfg.fuse_projection), cfg.fuse_projection)
        self.ignore_prefix_size = cfg.ignore_prefix_size
        self.sentence_avg = cfg.sentence_avg is True  # a config built by hand holds an unresolved reference
        self.report_accuracy = cfg.report_accuracy
        self.report_median_ppl = cfg.report_median_ppl
        check_choice("--fuse-projection", self.fuse_projection, FUSE_MODES)
        check_number("--ignore-prefix-size", self.ignore_prefix_size)
        if self.sentence_avg and self.normalize_by == "weights":
            raise ValueError("--normalize-by weights and --sentence-avg each set the divisor: choose one")
        self._logged_paths: set[str] = set()

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> Step:
        """Return the summed loss in nats, the number that fairseq divides its gradient by, and the logging output.

        With `reduce=False` the loss is a column with one row for each position after the prefix, as stock's is.
        """
        return self.score(model, self.run(model, sample), sample, reduce)

    def run(self, model: Any, sample: Sample) -> ModelOutput:
        self.weighting.check_model(model)
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        return run_model(model, sample["net_input"], self.fuse_projection, device, self.cross_entropy.backend)

    def score(self, model: Any, output: ModelOutput, sample: Sample, reduce: bool) -> Step:
        target, prefix = model.get_targets(sample, output.net_output), self.ignore_prefix_size
        if prefix:  # masked, because slicing the scores would copy them
            in_prefix = torch.arange(target.shape[1], device=target.device) < prefix
            target = target.masked_fill(in_prefix, self.padding_idx)
        outcome = self._evaluate(output, target, sample, reduce)
        kept = target != self.padding_idx

        ntokens = kept.sum() if prefix else sample["ntokens"]
        sample_size = target.shape[0] if self.sentence_avg else ntokens
        if self.normalize_by == "weights":
            sample_size = outcome.weight.detach().sum()
        logging_output = {
            "loss": outcome.loss.detach().sum(),
            "nll_loss": outcome.nll.detach().sum(),
            "ntokens": ntokens,
            "nsentences": target.shape[0],
            "sample_size": sample_size,
            **self._reports(outcome, target, kept),
            **self.weighting.logging_outputs(sample, outcome.nll.detach(), kept),
        }
        loss = outcome.loss if reduce else (outcome.loss[:, prefix:] if prefix else outcome.loss).reshape(-1, 1)
        return loss, for_trainer(sample_size), logging_output

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        totals = sum_outputs(logging_outputs)
        log_token_metrics(totals)
        Weighting.log_metrics(totals)

    def _evaluate(self, output: ModelOutput, target: Tensor, sample: Sample, reduce: bool) -> LossOutput:
        loss = self.loss_module(target.device, reduce, output.input_kind)
        position_weight = self.weighting.position_weight(sample)
        if position_weight is not None and position_weight.dim() < target.dim():
            position_weight = position_weight.unsqueeze(-1)  # one weight a sentence
        scores, predict = output.scores, self.report_accuracy or self.weighting.bands is not None
        if output.path not in self._logged_paths:
            self._logged_paths.add(output.path)
            dtype = (scores.hidden if isinstance(scores, Projection) else scores).dtype
            logger.info(
                "loss from %s, on the %s backend", output.path, choose_backend(loss.backend, target.device, dtype)
            )
        if (
            isinstance(scores, Tensor)
            and scores.shape[:-1] != target.shape
            and scores.shape[:-1].numel() == target.numel()
        ):
            scores = scores.reshape(*target.shape, scores.shape[-1])  # stock pairs the two by flat position
        return loss.evaluate(scores, target, position_weight=position_weight, predict=predict)

    def _reports(self, outcome: LossOutput, target: Tensor, kept: Tensor) -> dict[str, Tensor]:
        reports: dict[str, Tensor] = {}
        nll = outcome.nll.detach()
        if outcome.prediction is not None:
            correct = (outcome.prediction == target) & kept
            if self.report_accuracy:
                reports |= {"n_correct": correct.sum(), "total": kept.sum()}
            if self.weighting.bands is not None:
                band = self.weighting.bands.index_select(0, target.reshape(-1).clamp(0, len(self.weighting.bands) - 1))
                reports |= band_outputs(band, kept, nll, correct)
        if self.report_median_ppl:
            sentences = (len(target), target.shape[1:].numel())
            reports["ppl_histogram"] = perplexity_histogram(nll.reshape(sentences), kept.reshape(sentences))
        return reports
