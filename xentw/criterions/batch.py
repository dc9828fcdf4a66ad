"""What a criterion's `evaluate` is given, and what it returns."""

from dataclasses import dataclass

from fairseq.models import BaseFairseqModel
from torch import Tensor

from xentw.criterions.model_output.running import ModelOutput, NetOutput, Sample

Terms = dict[str, Tensor]
"""Parts of a loss to log, by name, in nats: each is a sum over the batch, or has one value a position."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One batch, after the model has run on it.

    The positions are sentences x time. With RoBERTa, which scores the masked tokens alone, they are one row of those.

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
