"""Label-smoothed cross entropy with class weights: `--criterion label_smoothed_xent_w`.

**The formula.** With smoothing `e`, class weights `w` and `nll = -log_softmax(logits)`, a target token `y` costs

    w[y] * ((1 - e) * nll[y] + e * mean(nll))

The mean leaves out `<pad>`, and padded positions cost nothing. `forward` returns the sum over the batch, and the number
of targets, by which fairseq divides the gradient. `terms/` has what may be added to that.

**The flags**, by what they change. They are declared in `config.py`, `weighting.py` and `terms/`.

    e, and the mean   --label-smoothing, --smoothing-convention, --smoothing-prior
    w                 --class-weights, --class-weight-scheme, --class-weight-param, --class-counts
    the logits        --loss-temperature, --loss-softcap
    a token's cost    --focal-gamma, --z-loss, --corpus-weights, --ignore-prefix-size
    more terms        --teacher, --rdrop-alpha, --ctc-weight, --alignment-lambda
    the divisor       --normalize-by, --sentence-avg
    the log           --report-accuracy, --report-frequency-bands, --report-median-ppl
    time and memory   --fuse-projection, --recompute-logits, --gradient-samples, --loss-backend
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw import LossOutput
from xentw.checkpoints.distribution import raw_scores
from xentw.checks import check_number
from xentw.corpora.settings import Flags
from xentw.criterions import ported
from xentw.criterions.base import BatchLoss, XentwCriterion, batch_loss, total
from xentw.criterions.batch import Batch, Scored, Terms
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.corpus_weighting import log_corpus_reports
from xentw.criterions.flags import check_choices
from xentw.criterions.model_output.running import READ_BY_A_TERM, ModelOutput, NetOutput, Sample, run_model
from xentw.criterions.reports.sums import LoggingOutput, log_losses, sum_outputs
from xentw.criterions.reports.tokens import log_token_reports
from xentw.criterions.teachers import FACT
from xentw.criterions.terms import rdrop
from xentw.criterions.token_loss import TERMS, LabelSmoothedXentWWithTermsConfig, TokenLoss


@register_criterion("label_smoothed_xent_w", dataclass=LabelSmoothedXentWWithTermsConfig)
class LabelSmoothedXentWCriterion(XentwCriterion, LabelSmoothedCrossEntropyCriterion):
    """The criterion for any task whose targets are tokens, and the base class for one of your own.

    A subclass overrides `evaluate`, and names what it logs in `terms`. One that was written for fairseq's
    `LabelSmoothedCrossEntropyCriterion` works too, with its constructor, `forward` or `compute_loss`.

    To pick the best checkpoint by another metric, set the class attribute `default_metric`. If the loss depends on more
    than its flags, add to `checkpoint_facts`, as in `{"lexicon": digest}`. Those are compared on a resume and between
    ranks.

    Args:
        cfg: The flags, which stay at hand as `self.cfg`.
        task: The task, whose target dictionary gives the classes.

    Example:
        >>> from xentw.criterions import LabelSmoothedXentWCriterion
        >>> class WithConfidencePenalty(LabelSmoothedXentWCriterion):
        ...     terms = ("entropy",)
        ...
        ...     def evaluate(self, batch):
        ...         outcome, terms = super().evaluate(batch)
        ...         log_probs = batch.model.get_normalized_probs(batch.net_output, log_probs=True)
        ...         entropy = -(log_probs.exp() * log_probs).sum(-1) * (batch.target != self.padding_idx)
        ...         loss = outcome.loss - 0.1 * (entropy.sum() if batch.reduce else entropy)
        ...         return outcome._replace(loss=loss), terms | {"entropy": entropy}
    """

    resumes_from: tuple[str, ...] = (
        "LabelSmoothedCrossEntropyCriterion",
        "LabelSmoothedCrossEntropyCriterionWithAlignment",
        "LabelSmoothedCrossEntropyWithCtcCriterion",
        "RdropLabelSmoothedCrossEntropyCriterion",
    )
    xentw: TokenLoss
    xentw_term: type | None = None  # the term that a `_with_` criterion keeps when its flag is off

    @ported.takes_stock_arguments
    def __init__(self, cfg: LabelSmoothedXentWConfig, task: FairseqTask) -> None:
        FairseqCriterion.__init__(self, task)
        config_class = ported.config_class_of(type(self), cfg)
        check_choices(config_class, cfg)
        flags = ported.our_flags(cfg, config_class)
        self.cfg = cfg
        # The stock criterion's attributes, which a subclass may set between updates.
        self.eps = flags.label_smoothing
        self.sentence_avg = flags.sentence_avg is True  # a config built by hand holds an unresolved reference
        self.ignore_prefix_size = flags.ignore_prefix_size
        self.report_accuracy = flags.report_accuracy
        check_number("--ignore-prefix-size", self.ignore_prefix_size)
        if self.sentence_avg and flags.normalize_by == "weights":
            raise ValueError("--normalize-by weights and --sentence-avg each set the divisor: choose one")

        self.xentw = TokenLoss(flags, config_class, task, pad=self.padding_idx, named_term=self.xentw_term)
        self.xentw_port = ported.Port(self, LabelSmoothedXentWCriterion, flags, config_class)
        if not hasattr(self, "cross_entropy"):  # A subclass may use the name. This is an alias, and no submodule.
            object.__setattr__(self, "cross_entropy", self.xentw.cross_entropy)
        self.checkpoint_facts = {}
        if self.xentw.corpora is not None:
            self.checkpoint_facts["corpus weights"] = self.xentw.corpora.digest
        if self.xentw.distillation is not None:
            self.xentw_teacher = self.xentw.distillation.teacher
            self.checkpoint_facts[FACT] = self.xentw_teacher.digest

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> BatchLoss:
        """Run the model on a batch, and give its loss: the sum, or without `reduce` a column with a row a target."""
        ours, port, pad = self.xentw, self.xentw_port, self.padding_idx
        port.forward_has_run = True
        makes_two_passes = ours.rdrop is not None and model.training
        seen = rdrop.doubled(sample) if makes_two_passes else sample

        with raw_scores(model):  # a model that is loaded for inference would apply the temperature too
            # Run the model. Where it can, it leaves its last linear layer to the loss, which is called fusing.
            with contextlib.nullcontext() if ours.ctc is None else ours.ctc.showing_head(model):
                output = run_model(model, seen, fuse=ours.fuse, pad=pad, every_position=port.reads_every_position)

            # Score its output. Either way leads to `evaluate`, which holds the formula.
            if port.has_own_loss:
                scored = port.score(self, seen, output, reduce)
            else:
                scored = self.xentw_score(seen, output, reduce)
        if ours.rdrop is not None:
            scored = rdrop.folded(scored) if makes_two_passes else rdrop.repeated(scored)
        outcome, kept = scored.outcome, scored.target != pad

        # Count. A count that is made on the device makes the trainer wait, so the task's is taken where it is right.
        counts = {"ntokens": sample["ntokens"], "nsentences": len(sample["target"])}
        if not ours.counts_as_stock:
            if hasattr(model, "encoder") and not hasattr(model, "decoder"):  # A masked LM's task counts the input.
                counts["ntargets"] = kept.sum()
            elif self.ignore_prefix_size:
                counts["ntokens"] = kept.sum()
        if ours.divides_by_weights:
            sample_size = outcome.weight.sum()
        elif self.sentence_avg:
            sample_size = counts["nsentences"]
        else:
            sample_size = counts.get("ntargets", counts["ntokens"])

        # Log.
        losses = {"loss": outcome.loss, "nll_loss": outcome.nll, **scored.terms}
        log: LoggingOutput = {name: total(values) for name, values in losses.items()}
        if ours.alignment is not None and "alignment_loss" in log:  # The stock criterion's `loss` leaves it out.
            log["loss"] = log["loss"] - ours.alignment.weight * log["alignment_loss"]
        log |= counts
        log["sample_size"] = sample_size
        if self.report_accuracy or ours.has_reports:
            log |= ours.reports(scored.target, kept, outcome, accuracy=self.report_accuracy)
        if ours.corpora is not None:
            log |= ours.corpora.logging_outputs(sample, outcome.nll, kept)
        if self.report_accuracy and port.has_own_accuracy:
            log["n_correct"], log["total"] = self.compute_accuracy(model, output.net_output, seen)
        if output.why_not_fused == READ_BY_A_TERM:
            if ours.needs_fusing and self.training:
                output.check_fused(ours.needs_fusing)
            ours.log_once(f"{READ_BY_A_TERM}, so all of them are computed: --fuse-projection off may be faster")
        return batch_loss(outcome.loss, sample_size, log)

    def xentw_score(self, sample: Sample, output: ModelOutput, reduce: bool, target: Tensor | None = None) -> Scored:
        """Make the `Batch`, and `evaluate` it. `target` replaces the model's own targets."""
        ours, model, prefix = self.xentw, output.model, self.ignore_prefix_size
        if target is None:
            target = model.get_targets(sample, output.net_output)
            if prefix:  # masked, because slicing the scores would copy them
                in_prefix = torch.arange(target.shape[1], device=target.device) < prefix
                target = target.masked_fill(in_prefix, self.padding_idx)

        ours.prepare(self, target.device, reduce=reduce, predict=self.report_accuracy or ours.has_bands)
        ours.cross_entropy.label_smoothing = self.eps
        ours.cross_entropy.input_kind = output.input_kind
        if ours.gradient_samples is not None:  # Validation, and fairseq's search for a NaN, may not be fused.
            ours.cross_entropy.gradient_samples = ours.gradient_samples if output.why_not_fused is None else None

        weight = sample.get("position_weight") if ours.corpora is None else ours.corpora.position_weight(sample)
        if weight is not None and weight.dim() != target.dim():  # one a sentence, as a row or as a column
            weight = weight.reshape(target.shape[:1] + (1,) * (target.dim() - 1))
        masked = None if output.masked is None else output.masked.nonzero(as_tuple=True)
        if masked is not None and weight is not None:
            weight = weight.expand_as(target)[masked]
        scored_target = target if masked is None else target[masked]
        batch = Batch(
            model=model, sample=sample, output=output, target=scored_target, position_weight=weight, reduce=reduce
        )
        if model not in ours.checked[ours.training]:
            ours.check_first_batch(batch)

        outcome, terms = self.evaluate(batch)
        if masked is not None:
            outcome = LossOutput(*(_spread(values, masked, target.shape) for values in outcome))
        if not reduce:
            outcome = outcome._replace(loss=ported.as_column(outcome.loss, prefix))
        return Scored(batch=batch, target=target, outcome=outcome, terms=terms)

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        """The loss to train, and the terms to log. A term named `loss` or `nll_loss` is logged in place of that one.

        An override calls this first, and then adds to the outcome's `loss`. `self.cross_entropy` is ready for the
        batch: on its device, with its reduction and its kind of input.
        """
        ours = self.xentw
        if ours.needs_fusing and self.training:
            batch.output.check_fused(ours.needs_fusing)
        scores, path = batch.scores, batch.output.path
        terms: Terms = {}
        if ours.rdrop is not None and batch.model.training:
            outcome, terms = ours.rdrop.evaluate(batch, ours, ours.distillation, must_fuse=bool(ours.needs_fusing))
        elif ours.distillation and (teacher := ours.distillation.scores(batch, batch.sample, scores)) is not None:
            outcome = ours(scores, batch.target, batch.position_weight, path, teacher, ours.distillation.comparison)
            terms = {"xent_loss": outcome.cross_entropy, "distillation_loss": outcome.divergence}
        else:
            outcome = ours(scores, batch.target, batch.position_weight, path)
            if ours.rdrop is not None:
                terms["xent_loss"] = outcome.loss

        if ours.ctc is not None:
            terms["ctc_loss"] = ours.ctc.losses(batch, batch.target != self.padding_idx)
            outcome = outcome._replace(loss=outcome.loss + terms["ctc_loss"])
        if ours.alignment is not None:
            terms["alignment_loss"] = ours.alignment.losses(batch, batch.target != self.padding_idx, outcome.loss.dtype)
            outcome = outcome._replace(loss=outcome.loss + ours.alignment.weight * terms["alignment_loss"])
        return outcome, terms

    def compute_loss(
        self, model: BaseFairseqModel, net_output: NetOutput, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The loss and the nll, as the stock criterion gives them: two sums, or without `reduce` two columns.

        This is for a subclass of the stock criterion, and for a task that runs the model itself.
        """
        return self.xentw_port.compute_loss(self, model, net_output, sample, reduce)

    @classmethod
    def build_criterion(cls, cfg: Flags, task: FairseqTask) -> "LabelSmoothedXentWCriterion":
        with ported.building_from(cfg):
            return super().build_criterion(cfg, task)

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[LoggingOutput]) -> None:
        totals = sum_outputs(logging_outputs)
        # A subclass that does not offer one of our terms may log a term of its own under that name.
        config_class = getattr(cls, "__dataclass", None) or object
        of_our_terms = [name for term in TERMS if issubclass(config_class, term.config) for name in term.logged]
        log_losses(totals, [*of_our_terms, *cls.terms])
        log_token_reports(totals)
        log_corpus_reports(totals)


def _spread(values: Tensor | None, masked: tuple[Tensor, ...], shape: torch.Size) -> Any:
    """Put the values of the masked positions back among all positions. A sum stays as it is."""
    if values is None or not values.dim():
        return values
    return values.new_zeros(shape).index_put(masked, values)
