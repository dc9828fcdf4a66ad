"""The one `forward` of every criterion, and the methods through which a criterion changes it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from fairseq.criterions import FairseqCriterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw import CrossEntropyLoss, LossOutput
from xentw.checkpoints.distribution import raw_scores
from xentw.criterions.batch import Batch, Terms
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import check_choices, loss_options
from xentw.criterions.model_output.running import READ_BY_A_TERM, ModelOutput, Sample
from xentw.criterions.refusing import Refusal
from xentw.criterions.reports.sums import LoggingOutput, log_bits, sum_outputs
from xentw.criterions.weighting import Weighting
from xentw.engine.outcome import Outcome
from xentw.engine.sources import Pairing, Source
from xentw.losses.modules import describe, evaluate_terms

logger = logging.getLogger("xentw")


class Step(NamedTuple):
    """What fairseq expects from a criterion."""

    loss: Tensor  # in nats
    sample_size: int | Tensor  # fairseq divides the gradient by its sum over the update
    logging_output: LoggingOutput


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A batch's loss, with what is known about each position."""

    loss: Tensor  # as `forward` returns it
    target: Tensor  # one row a sentence
    outcome: LossOutput  # laid out as `target`
    terms: Terms


class XentwCriterion(FairseqCriterion):
    """`forward` calls `run`, `targets`, `evaluate`, `count_targets` and `report`, in that order.

    To add a term to the loss, override `evaluate` and name the term in `terms`.
    """

    is_xentw = True
    config_class: type[LossConfig] = LossConfig  # the fields that the constructor reads
    resumes_from: tuple[str, ...] = ()  # stock criterions whose checkpoints resume under this one, optimizer and all
    terms: tuple[str, ...] = ()  # logged in bits, with the divisor of `loss`
    default_metric = "nll_loss"  # picks the best checkpoint, unless --best-checkpoint-metric is given

    sentence_avg = False
    task: FairseqTask

    def __init__(self, cfg: LossConfig, task: FairseqTask, *, labels: bool = False) -> None:
        """With `labels`, the classes are a classifier's, of which none is padding."""
        super().__init__(task)
        check_choices(self.config_class, cfg)
        if registered_class := getattr(self, "__dataclass", None):
            check_choices(registered_class, cfg)
        options = loss_options(self.config_class, cfg)
        if cfg.smoothing_prior is not None and cfg.smoothing_convention != "nonpad":
            raise ValueError(f"--smoothing-prior needs --smoothing-convention nonpad, not {cfg.smoothing_convention}")
        self.cfg = cfg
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
        # The weights follow the flags, not a checkpoint.
        for name, buffer in list(self.cross_entropy.named_buffers(recurse=False)):
            self.cross_entropy.register_buffer(name, buffer, persistent=False)
        self.checkpoint_facts: dict[str, str] = dict(self.weighting.checkpoint_facts)
        self._has_trained = False
        self._logged_lines: set[str] = set()
        self._occasions: set[tuple[str, bool]] = set()

    @property
    def class_weight(self) -> Tensor | None:
        return self.weighting.class_weight

    @property
    def weights_digest(self) -> str:
        return self.weighting.digest

    @property
    def predict(self) -> bool:
        """Whether `report` needs each position's arg-max."""
        return False

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> Step:
        """Run the model on a batch, and give its loss: the sum, or without `reduce` one value a target."""
        with raw_scores(model):  # a model that is loaded for inference would apply the temperature too
            output = self.run(model, sample)
            scored = self.score(model, sample, output, reduce)

        target, outcome = scored.target, scored.outcome
        kept = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        ntargets = self.count_targets(model, sample, kept)
        sample_size: int | Tensor
        if self.normalize_by == "weights":
            sample_size = outcome.weight.sum()
        elif self.sentence_avg:
            sample_size = len(target)
        else:
            sample_size = ntargets

        losses = {"loss": outcome.loss, "nll_loss": outcome.nll, **scored.terms}
        logging_output: LoggingOutput = {
            **{name: _total(values) for name, values in losses.items()},
            "ntokens": self.count_tokens(model, sample, ntargets),
            "ntargets": ntargets,
            "nsentences": len(target),
            "sample_size": sample_size,
            **self.report(sample, output, scored, kept),
            **self.weighting.logging_outputs(sample, outcome.nll, kept),
        }
        self.check_fused(output)  # again, since a term or a report may have read the logits by now
        if output.logits_were_read:
            self.log_once(f"{READ_BY_A_TERM}, so all of them are computed: --fuse-projection off may be faster")
        if isinstance(sample_size, Tensor):
            sample_size = sample_size.clone()  # the trainer zeroes a dummy batch's size in place
        return Step(scored.loss, sample_size, logging_output)

    def run(self, model: BaseFairseqModel, sample: Sample) -> ModelOutput:
        """Call the model."""
        raise NotImplementedError

    def targets(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput) -> Tensor:
        """The classes to learn, one row a sentence."""
        raise NotImplementedError

    def score(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput, reduce: bool) -> Scored:
        """Make the `Batch`, and `evaluate` it."""
        return self.score_targets(model, sample, output, self.targets(model, sample, output), reduce)

    def score_targets(
        self, model: BaseFairseqModel, sample: Sample, output: ModelOutput, target: Tensor, reduce: bool
    ) -> Scored:
        self._prepare(model, output, target.device, reduce)
        weight = self.weighting.position_weight(sample)
        if weight is not None and weight.dim() != target.dim():  # one a sentence, as a row or as a column
            weight = weight.reshape(target.shape[:1] + (1,) * (target.dim() - 1))

        masked = None
        if output.masked_only:
            masked = (sample["target"] != self.ignore_index).nonzero(as_tuple=True)
            weight = None if weight is None else weight.expand_as(target)[masked]
        scored_target = target if masked is None else target[masked]
        batch = Batch(
            model=model, sample=sample, output=output, target=scored_target, position_weight=weight, reduce=reduce
        )
        # Not before training: a checkpoint is still to be validated, whatever flags it has.
        if self.training and not self._has_trained:
            self.check_first_batch(batch)
            self._has_trained = True
        outcome, terms = self.evaluate(batch)
        if masked is not None:
            outcome = _spread(outcome, masked, target.shape)
        loss = outcome.loss if reduce else self.unreduced(outcome.loss)
        return Scored(loss=loss, target=target, outcome=outcome, terms=terms)

    def check_first_batch(self, batch: Batch) -> None:
        """Called once, before the first update. Raise `Refusal` for a flag that this model or data cannot serve."""
        module = self.cross_entropy
        if batch.output.input_kind != "logits" and (module.z_loss or module.softcap):
            name = "--z-loss" if module.z_loss else "--loss-softcap"
            raise Refusal(f"{name} needs logits, but the loss is from {batch.output.path}. Train without the flag.")

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        """The loss to train, and the terms to log. A term named `loss` or `nll_loss` is logged in place of that one.

        An override calls this first, and then adds to the outcome's `loss`. `self.cross_entropy` is ready for the
        batch: on its device, with its reduction and its kind of input.
        """
        outcome = self.outcome_of(batch)
        return LossOutput(loss=outcome.loss, nll=outcome.nll, weight=outcome.weight, prediction=outcome.prediction), {}

    def outcome_of(self, batch: Batch, *, scores: Source | None = None, pairing: Pairing | None = None) -> Outcome:
        """The batch's cross entropy under the flags. The log says once how it is computed.

        Args:
            batch: Gives the targets and their weights.
            scores: Positions x classes, if they are not the model's whole output.
            pairing: A second distribution, whose divergence joins the loss.
        """
        self.check_fused(batch.output)
        module, target = self.cross_entropy, batch.target
        scores = _laid_out_as(batch.output.scores if scores is None else scores, target)
        # The plan may change with a batch's size. The first of training, and of validation, stands for the rest.
        occasion = (batch.output.path, torch.is_grad_enabled())
        if occasion not in self._occasions:
            self._occasions.add(occasion)
            self.log_once(f"loss from {batch.output.path}, {describe(module, scores, target, pairing)}")
        return evaluate_terms(
            module, scores, target, position_weight=batch.position_weight, predict=self.predict, pairing=pairing
        )

    def check_fused(self, output: ModelOutput) -> None:
        """Raise `Refusal` if a flag needs the fused projection, and `output` is not that."""

    def count_targets(self, model: BaseFairseqModel, sample: Sample, kept: Tensor) -> int | Tensor:
        """The divisor of `nll_loss`, and by default of the gradient. `kept` marks the positions that have a target."""
        raise NotImplementedError

    def count_tokens(self, model: BaseFairseqModel, sample: Sample, ntargets: int | Tensor) -> int | Tensor:
        """The tokens that fairseq's words per second count."""
        return sample["ntokens"]

    def report(self, sample: Sample, output: ModelOutput, scored: Scored, kept: Tensor) -> dict[str, Tensor]:
        """More sums for the logging output, which `log_reports` receives."""
        return {}

    def unreduced(self, values: Tensor) -> Tensor:
        """One value a target, in the stock criterion's layout."""
        return values

    def log_once(self, line: str) -> None:
        if line not in self._logged_lines:
            self._logged_lines.add(line)
            logger.info("%s", line)

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[LoggingOutput]) -> None:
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

    def _prepare(self, model: BaseFairseqModel, output: ModelOutput, device: torch.device, reduce: bool) -> None:
        self.weighting.check_model(model)
        # With several ranks, fairseq leaves a criterion that has no parameters on the CPU.
        if any(buffer.device != device for buffer in self.buffers()):
            self.to(device)
        self.cross_entropy.reduction = "sum" if reduce else "none"
        self.cross_entropy.input_kind = output.input_kind


def _laid_out_as(scores: Source, target: Tensor) -> Source:
    """The stock criterion pairs scores and targets by their flat position, whatever their shapes."""
    if not isinstance(scores, Tensor):
        return scores
    positions = scores.shape[:-1]
    if positions == target.shape or positions.numel() != target.numel():
        return scores
    return scores.reshape(*target.shape, scores.shape[-1])


def _total(values: Tensor) -> Tensor:
    return values.detach().sum() if values.dim() else values.detach()


def _spread(outcome: LossOutput, masked: tuple[Tensor, ...], shape: torch.Size) -> LossOutput:
    """Put the values of the masked positions back among all positions."""

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(shape).index_put(masked, values) if values.dim() else values

    return LossOutput(
        loss=spread(outcome.loss),
        nll=spread(outcome.nll),
        weight=spread(outcome.weight),
        prediction=None if outcome.prediction is None else spread(outcome.prediction),
    )
