"""What a criterion's `evaluate` is given, and what it returns."""

from dataclasses import dataclass

from fairseq.models import BaseFairseqModel
from torch import Tensor

from xentw import LossOutput, Projection
from xentw.criterions.model_output.running import ModelOutput, NetOutput, Sample, with_rows
from xentw.engine.sources import rows_of

Terms = dict[str, Tensor]
"""Parts of a loss to log, by name, in nats: each is a sum over the batch, or has one value a position."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One batch, after the model has run on it.

    The positions are sentences x time. With RoBERTa, which scores the masked tokens alone, they are one row of those.
    While R-Drop trains, each sentence is there twice in a row, in the sample too.

    Attributes:
        model: The model, inside its data-parallel wrapper if it has one.
        sample: The batch as the task made it.
        output: The model's output, in the form that the cross entropy takes.
        target: A class for each position, or the pad index where the position is left out.
        position_weight: The data and corpus weights, which broadcast to `target`, or None if there are none.
            Multiply a term by them if they should apply to it.
        reduce: Whether the loss is to be one sum, as in training, or to have the shape of `target`.
    """

    model: BaseFairseqModel
    sample: Sample
    output: ModelOutput
    target: Tensor
    position_weight: Tensor | None
    reduce: bool

    @property
    def net_output(self) -> NetOutput:
        """What `model(...)` returned. If the projection is fused, reading item 0 computes the logits."""
        return self.output.net_output

    @property
    def scores(self) -> Tensor | Projection:
        """The output's scores in the shape of `target`. The stock criterion pairs the two in flat order."""
        scores = self.output.scores
        rows = rows_of(scores)
        if rows.shape[:-1] == self.target.shape or rows.shape[:-1].numel() != self.target.numel():
            return scores
        return with_rows(scores, rows.reshape(*self.target.shape, rows.shape[-1]))

    def reduced(self, values: Tensor) -> Tensor:
        """`values`, which has one a position, in the form that the loss is to have."""
        return values.sum() if self.reduce else values


@dataclass(frozen=True, kw_only=True)
class Scored:
    """What `evaluate` found, laid out with one row a sentence.

    Attributes:
        batch: What it was given.
        target: A class for each position, or the pad index.
        outcome: Its `loss` is a sum or the stock criterion's column. The rest have the shape of `target`.
        terms: What else to log.
    """

    batch: Batch
    target: Tensor
    outcome: LossOutput
    terms: Terms
