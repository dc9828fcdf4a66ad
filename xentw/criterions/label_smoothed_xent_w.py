"""Label-smoothed cross entropy with class weights: `--criterion label_smoothed_xent_w`.

**The formula.** With smoothing `e`, class weights `w` and `nll = -log_softmax(logits)`, a target token `y` costs

    w[y] * ((1 - e) * nll[y] + e * mean(nll))

The mean leaves out `<pad>`, and padded positions cost nothing. `forward` returns the sum over the batch, and the number
of targets, by which fairseq divides the gradient.

**The flags**, by what they change. Those that the classifier shares are declared in `config.py` and `weighting.py`.

    e, and the mean   --label-smoothing, --smoothing-convention, --smoothing-prior
    w                 --class-weights, --class-weight-scheme, --class-weight-param, --class-counts
    the logits        --loss-temperature, --loss-softcap
    a token's cost    --focal-gamma, --z-loss, --corpus-weights, --ignore-prefix-size
    the divisor       --normalize-by, --sentence-avg
    the log           --report-accuracy, --report-frequency-bands, --report-median-ppl
    time and memory   --fuse-projection, --recompute-logits, --gradient-samples, --loss-backend

**The step** is `XentwCriterion.forward`, which calls these methods in turn:

1. `run` calls the model. Where it can, it leaves the last linear layer to the loss, which is called fusing it.
2. `targets` takes the batch's targets, and turns an ignored prefix into padding.
3. `evaluate` gives both to `xentw.CrossEntropyLoss`, which holds the formula. Override it to add a term.
4. `count_targets` gives the divisor.
5. `report` adds the sums behind the `--report-*` flags to the log.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Optional

import torch
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from xentw.checks import check_number
from xentw.criterions.base import Scored
from xentw.criterions.batch import Batch
from xentw.criterions.config import LossConfig
from xentw.criterions.flags import chosen, flag
from xentw.criterions.model_output.fusing import is_being_diagnosed
from xentw.criterions.model_output.running import ModelOutput, Sample, run_model
from xentw.criterions.refusing import Refusal
from xentw.criterions.reports.tokens import TokenReports, log_token_reports
from xentw.criterions.stock_interface import StockInterface, takes_stock_arguments
from xentw.criterions.weighting import WeightingConfig


@dataclass
class LabelSmoothedXentWConfig(LossConfig, WeightingConfig):
    """The flags of `label_smoothed_xent_w`. A criterion of one's own extends it with fields made by `flag`."""

    ignore_prefix_size: int = flag(
        0, "leave the first N tokens of each target, such as a language tag, out of the loss"
    )
    report_accuracy: bool = flag(False, "log accuracy, the percentage of targets that have the highest score")
    report_frequency_bands: bool = flag(
        False, "log nll_rare and accuracy_rare, and the same for the middle and the frequent targets"
    )
    report_median_ppl: bool = flag(False, "log median_ppl, the median of the sentences' perplexities")
    fuse_projection: str = flag(
        "auto",
        "compute the model's last linear layer inside the loss, which saves time and memory. auto does so whenever"
        " it can, except on a TPU; on stops if it cannot",
        ("auto", "on", "off"),
    )
    recompute_logits: bool = flag(
        False, "use the least memory, by computing the logits again in the backward pass", option="recompute"
    )
    gradient_samples: Optional[int] = flag(
        None,
        "train faster on an unbiased estimate of the gradient, from at most this many classes a position. The loss and"
        " validation stay exact",
        option="gradient_samples",
    )
    sentence_avg: bool = II("optimization.sentence_avg")


@register_criterion("label_smoothed_xent_w", dataclass=LabelSmoothedXentWConfig)
class LabelSmoothedXentWCriterion(StockInterface):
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

    config_class = LabelSmoothedXentWConfig
    resumes_from: tuple[str, ...] = ("LabelSmoothedCrossEntropyCriterion",)

    @takes_stock_arguments
    def __init__(self, cfg: LabelSmoothedXentWConfig, task: FairseqTask) -> None:
        self.sentence_avg = cfg.sentence_avg is True  # a config built by hand holds an unresolved reference
        self.ignore_prefix_size = cfg.ignore_prefix_size
        self.report_accuracy = cfg.report_accuracy
        self.fuse_projection = chosen(cfg.fuse_projection)
        if cfg.recompute_logits and self.fuse_projection == "auto":
            self.fuse_projection = "on"  # on a TPU too
        self.gradient_samples = cfg.gradient_samples
        check_number("--ignore-prefix-size", self.ignore_prefix_size)
        if self.sentence_avg and cfg.normalize_by == "weights":
            raise ValueError("--normalize-by weights and --sentence-avg each set the divisor: choose one")
        super().__init__(cfg, task)
        self.reports = TokenReports(self.weighting.bands, median_ppl=cfg.report_median_ppl, pad=self.padding_idx)

    @property
    def predict(self) -> bool:
        return self.report_accuracy or self.weighting.bands is not None

    def run(self, model: BaseFairseqModel, sample: Sample) -> ModelOutput:
        # After a NaN, fairseq runs the batch again to watch every layer. That run is neither fused nor sampled.
        if self.gradient_samples is not None:
            self.cross_entropy.gradient_samples = None if is_being_diagnosed(model) else self.gradient_samples
        has_stock_code = self.overrides("compute_loss", "get_lprobs_and_target", "compute_accuracy")
        return run_model(model, sample, fuse=self.fuse_projection, pad=self.padding_idx, every_position=has_stock_code)

    def targets(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput) -> Tensor:
        target = model.get_targets(sample, output.net_output)
        if self.ignore_prefix_size:  # masked, because slicing the scores would copy them
            in_prefix = torch.arange(target.shape[1], device=target.device) < self.ignore_prefix_size
            target = target.masked_fill(in_prefix, self.padding_idx)
        return target

    def count_targets(self, model: BaseFairseqModel, sample: Sample, kept: Tensor) -> int | Tensor:
        # A count made on the device makes the trainer wait for it, so the task's is taken wherever it is right.
        if self.ignore_prefix_size or _is_masked_lm(model):
            return kept.sum()
        return sample["ntokens"]

    def count_tokens(self, model: BaseFairseqModel, sample: Sample, ntargets: int | Tensor) -> int | Tensor:
        return sample["ntokens"] if _is_masked_lm(model) else ntargets

    def report(self, sample: Sample, output: ModelOutput, scored: Scored, kept: Tensor) -> dict[str, Tensor]:
        sums = self.reports(scored.target, kept, scored.outcome, accuracy=self.report_accuracy)
        if self.report_accuracy and self.overrides("compute_accuracy"):
            sums["n_correct"], sums["total"] = self.compute_accuracy(output.model, output.net_output, sample)
        return sums

    def check_first_batch(self, batch: Batch) -> None:
        super().check_first_batch(batch)
        if self.gradient_samples is not None and batch.target.device.type == "xla":
            raise Refusal("--gradient-samples is not possible with --tpu, since XLA has no sparse product. Drop one.")

    def check_fused(self, output: ModelOutput) -> None:
        reason = output.why_not_fused
        if reason is None or not self.training or is_being_diagnosed(output.model):
            return
        if self.gradient_samples is not None:
            raise Refusal(f"--gradient-samples needs the fused projection, but {reason}. Train without the flag.")
        if self.cross_entropy.recompute:
            raise Refusal(f"--recompute-logits needs the fused projection, but {reason}. Train without the flag.")
        if self.fuse_projection == "on":
            raise Refusal(f"--fuse-projection on is not possible: {reason}. Use auto or off.")

    def unreduced(self, values: Tensor) -> Tensor:
        """A column, with a row for each position after the prefix."""
        if self.ignore_prefix_size:
            values = values[:, self.ignore_prefix_size :]
        return values.reshape(-1, 1)

    @classmethod
    def log_reports(cls, totals: Mapping[str, Tensor]) -> None:
        log_token_reports(totals)


def _is_masked_lm(model: BaseFairseqModel) -> bool:
    """Its task's `ntokens` counts the input, of which few tokens are targets."""
    return hasattr(model, "encoder") and not hasattr(model, "decoder")
