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

import torch
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw.checks import check_number
from xentw.criterions.base import Refusal, Scored
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import chosen
from xentw.criterions.model_output.fusing import is_being_diagnosed
from xentw.criterions.model_output.running import READ_BY_A_TERM, ModelOutput, Sample, run_model
from xentw.criterions.reports.tokens import TokenReports, log_token_reports
from xentw.criterions.stock_interface import StockInterface, takes_stock_arguments


@register_criterion("label_smoothed_xent_w", dataclass=LabelSmoothedXentWConfig)
class LabelSmoothedXentWCriterion(StockInterface):
    """The criterion for any task whose targets are tokens, and the base class for one of your own.

    A subclass overrides `evaluate`, and names what it logs in `terms`. One that was written for fairseq's
    `LabelSmoothedCrossEntropyCriterion` works too, with its constructor, `forward` or `compute_loss`.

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
        check_number("--ignore-prefix-size", self.ignore_prefix_size)
        if self.sentence_avg and cfg.normalize_by == "weights":
            raise ValueError("--normalize-by weights and --sentence-avg each set the divisor: choose one")
        super().__init__(cfg, task)
        self.reports = TokenReports(self.weighting.bands, median_ppl=cfg.report_median_ppl, pad=self.padding_idx)

    @property
    def predict(self) -> bool:
        return self.report_accuracy or self.weighting.bands is not None

    def run(self, model: BaseFairseqModel, sample: Sample) -> ModelOutput:
        has_stock_code = self.overrides("compute_loss", "get_lprobs_and_target", "compute_accuracy")
        output = run_model(
            model, sample, fuse=self.fuse_projection, pad=self.padding_idx, every_position=has_stock_code
        )
        self.check_fused(output)
        return output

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
        if output.logits_were_read:
            self.check_fused(output)
            self.log_once(f"{READ_BY_A_TERM}, so all of them are computed")
        return sums

    def check_fused(self, output: ModelOutput) -> None:
        obstacle = output.obstacle or (READ_BY_A_TERM if output.logits_were_read else None)
        if obstacle and self.fuse_projection == "on" and self.training and not is_being_diagnosed(output.model):
            raise Refusal(f"--fuse-projection on is not possible: {obstacle}. Use auto or off.")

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
