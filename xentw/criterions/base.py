"""The one `forward` of every criterion, and the methods through which a criterion changes it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from fairseq.criterions import FairseqCriterion
from torch import Tensor

from xentw import CrossEntropyLoss, LossOutput, Projection
from xentw.checks import check_choice
from xentw.criterions.config import NORMALIZERS, LossConfig
from xentw.criterions.flags import loss_options
from xentw.criterions.model_output.running import ModelOutput
from xentw.criterions.reports.sums import log_bits, sum_outputs
from xentw.criterions.weighting import Weighting
from xentw.kernels import choose_backend

logger = logging.getLogger("xentw")

Sample = dict[str, Any]
Step = tuple[Tensor, int | Tensor, dict[str, Any]]  # the loss, the sample size and the logging output
Terms = dict[str, Tensor]  # nats to log by name, summed or one a position


class Batch(NamedTuple):
    """What `evaluate` works on."""

    model: Any
    sample: Sample
    output: ModelOutput
    target: Tensor  # with the pad index wherever a position is left out
    position_weight: Tensor | None  # broadcasts to `target`
    reduce: bool


class XentwCriterion(FairseqCriterion):
    """`forward` calls `run`, `targets`, `evaluate`, `count` and `report`, in that order.

    To add a term to the loss, override `evaluate` and name the term in `terms`.
    """

    is_xentw = True
    resumes_from: tuple[str, ...] = ()  # stock criterions whose checkpoints resume under this one, optimizer and all
    terms: tuple[str, ...] = ()  # logged in bits, with the divisor of `loss`

    sentence_avg = False
    predict = False  # whether `report` needs each position's arg-max
    task: Any

    def __init__(self, cfg: LossConfig, task: Any, *, labels: bool = False) -> None:
        """With `labels`, the classes are a classifier's, of which none is padding."""
        super().__init__(task)
        options = loss_options(LossConfig, cfg)
        check_choice("--normalize-by", cfg.normalize_by, NORMALIZERS)
        if cfg.smoothing_prior is not None and cfg.smoothing_convention != "nonpad":
            raise ValueError(f"--smoothing-prior needs --smoothing-convention nonpad, not {cfg.smoothing_convention}")
        self.normalize_by = cfg.normalize_by
        self.ignore_index = None if labels else self.padding_idx
        self.weighting = Weighting(cfg, task, labels=labels)
        self.cross_entropy = CrossEntropyLoss(
            self.weighting.class_weight,
            smoothing_prior=self.weighting.smoothing_prior,
            ignore_index=self.ignore_index,
            reduction="sum",
            dim=-1,
            **options,
        )
        for name, buffer in list(self.cross_entropy.named_buffers(recurse=False)):
            self.cross_entropy.register_buffer(
                name, buffer, persistent=False
            )  # they follow the flags, not a checkpoint
        self._logged_paths: set[str] = set()

    @property
    def class_weight(self) -> Tensor | None:
        return self.weighting.class_weight

    @property
    def weights_digest(self) -> str:
        return self.weighting.digest

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> Step:
        """Return the loss in nats, the number that fairseq divides its gradient by, and the logging output."""
        output = self.run(model, sample)
        target, outcome, terms = self._score(model, sample, output, reduce)
        nll = outcome.nll.detach()
        kept = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        ntokens, ntargets = self.count(model, sample, kept)
        sample_size = len(target) if self.sentence_avg else ntargets
        if self.normalize_by == "weights":
            sample_size = outcome.weight.detach().sum()
        sums = {"loss": outcome.loss, "nll_loss": nll, **terms}
        logging_output = {
            **{name: value.detach().sum() if value.dim() else value.detach() for name, value in sums.items()},
            "ntokens": ntokens,
            "ntargets": ntargets,
            "nsentences": len(target),
            "sample_size": sample_size,
            **self.report(output, target, kept, outcome),
            **self.weighting.logging_outputs(sample, nll, kept),
        }
        if isinstance(sample_size, Tensor):
            sample_size = sample_size.clone()  # the trainer zeroes a dummy batch's size in place
        return outcome.loss if reduce else self.unreduced(outcome.loss), sample_size, logging_output

    def run(self, model: Any, sample: Sample) -> ModelOutput:
        raise NotImplementedError

    def targets(self, model: Any, sample: Sample, output: ModelOutput) -> Tensor:
        """One row a sentence."""
        raise NotImplementedError

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        """The loss to train, and the terms to log. A term named `loss` or `nll_loss` is logged in place of that one.

        `self.cross_entropy` is ready for the batch: on its device, with its reduction and its kind of input.
        """
        scores, target = batch.output.scores, batch.target
        shape = scores.shape[:-1] if isinstance(scores, Tensor) else target.shape
        if isinstance(scores, Tensor) and shape != target.shape and shape.numel() == target.numel():
            scores = scores.reshape(*target.shape, scores.shape[-1])  # stock pairs the two by flat position
        outcome = self.cross_entropy.evaluate(
            scores, target, position_weight=batch.position_weight, predict=self.predict
        )
        return outcome, {}

    def count(self, model: Any, sample: Sample, kept: Tensor) -> tuple[int | Tensor, int | Tensor]:
        """The tokens for fairseq's words per second, and the targets, which divide `nll_loss`."""
        raise NotImplementedError

    def report(self, output: ModelOutput, target: Tensor, kept: Tensor, outcome: LossOutput) -> dict[str, Tensor]:
        """More sums for the logging output, which `log_reports` receives."""
        return {}

    def unreduced(self, values: Tensor) -> Tensor:
        """One value a target, in the stock criterion's layout."""
        return values

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        totals = sum_outputs(logging_outputs)
        log_bits("loss", totals.get("loss", 0), totals.get("sample_size", 0))
        if "nll_loss" in totals:  # a task that builds its own logging output may have none
            log_bits("nll_loss", totals["nll_loss"], totals.get("ntargets", totals.get("ntokens", 0)))
        for name in cls.terms:
            if name in totals:
                log_bits(name, totals[name], totals["sample_size"])
        cls.log_reports(totals)
        Weighting.log_metrics(totals)

    @classmethod
    def log_reports(cls, totals: Mapping[str, Tensor]) -> None:
        """Log what `report` gave, summed over batches and ranks."""

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True

    def _score(self, model: Any, sample: Sample, output: ModelOutput, reduce: bool) -> tuple[Tensor, LossOutput, Terms]:
        """The targets, and what `evaluate` gives, laid out as they are."""
        target = self.targets(model, sample, output)
        self.weighting.check_model(model)
        self._prepare(output, target.device, reduce)
        weight = self.weighting.position_weight(sample)
        if weight is not None and weight.dim() != target.dim():  # one a sentence, as a row or as a column
            weight = weight.reshape(len(target), *[1] * (target.dim() - 1))
        if not output.masked_only:
            return target, *self.evaluate(Batch(model, sample, output, target, weight, reduce))

        rows = (sample["target"] != self.ignore_index).nonzero(as_tuple=True)
        weight = None if weight is None else weight.expand_as(target)[rows]
        outcome, terms = self.evaluate(Batch(model, sample, output, target[rows], weight, reduce))
        spread: Any = (
            values if values is None or not values.dim() else values.new_zeros(target.shape).index_put(rows, values)
            for values in outcome
        )
        return target, LossOutput(*spread), terms

    def _prepare(self, output: ModelOutput, device: torch.device, reduce: bool) -> None:
        # With several ranks, fairseq leaves a criterion that has no parameters on the CPU.
        if any(buffer.device != device for buffer in self.buffers()):
            self.to(device)
        module = self.cross_entropy
        module.reduction, module.input_kind = "sum" if reduce else "none", output.input_kind
        if output.path not in self._logged_paths:
            self._logged_paths.add(output.path)
            dtype = (output.scores.hidden if isinstance(output.scores, Projection) else output.scores).dtype
            logger.info("loss from %s, on the %s backend", output.path, choose_backend(module.backend, device, dtype))
