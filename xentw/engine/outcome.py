"""What a call gives back."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from xentw.engine.call import Call
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import poison, weigh


class _LossFields(NamedTuple):
    loss: Tensor
    nll: Tensor
    weight: Tensor
    prediction: Tensor | None


class LossOutput(_LossFields):
    """A loss. The rest have the target's shape, no gradient, and 0 where it is ignored. It unpacks into the first four.

    Args:
        loss: reduced as the options say.
        nll: neither weighted nor smoothed.
        weight: `position_weight * weight[y]`, whose sum is the mean's divisor.
        prediction: the first class with the highest score, if it was asked for.
        entropy: if it was asked for.
        cross_entropy: beside a teacher or under R-Drop, the weighted cross entropy without `1 - alpha`.
        divergence: there too, the weighted divergence without `alpha`.
        second_nll: that of R-Drop's second pass.
    """

    entropy: Tensor | None = None
    cross_entropy: Tensor | None = None
    divergence: Tensor | None = None
    second_nll: Tensor | None = None

    def __new__(
        cls,
        loss: Tensor,
        nll: Tensor,
        weight: Tensor,
        prediction: Tensor | None = None,
        entropy: Tensor | None = None,
        cross_entropy: Tensor | None = None,
        divergence: Tensor | None = None,
        second_nll: Tensor | None = None,
    ) -> "LossOutput":
        output = super().__new__(cls, loss, nll, weight, prediction)
        output.entropy = entropy
        output.cross_entropy = cross_entropy
        output.divergence = divergence
        output.second_nll = second_nll
        return output

    def _replace(self, **changes: Tensor | None) -> "LossOutput":
        """A copy with some other fields. The tuple's own method would drop all but four."""
        return LossOutput(**{**self._asdict(), **vars(self), **changes})


def with_details(output: LossOutput, loss: Tensor, change: Callable[[Tensor], Tensor]) -> LossOutput:
    """With another loss, and `change` applied to each of the rest."""
    optional = (output.prediction, output.entropy, output.cross_entropy, output.divergence, output.second_nll)
    changed = [None if values is None else change(values) for values in optional]
    return LossOutput(loss, change(output.nll), change(output.weight), *changed)


def weighted_and_reduced(output: LossOutput, call: Call, ignored: Tensor) -> LossOutput:
    """Apply the position weights and the reduction to an output that has neither, in torch that autograd follows."""
    loss, weight, cross_entropy, divergence = output.loss, output.weight, output.cross_entropy, output.divergence
    if call.position_weight is not None:
        factor = call.position_weight.masked_fill(ignored, 0)
        loss = weigh(factor, loss) * poison(factor < 0, factor.dtype)
        weight = factor * weight
        if cross_entropy is not None and divergence is not None:
            cross_entropy = weigh(factor, cross_entropy)
            divergence = weigh(factor, divergence)
    if call.reduction == "mean":
        loss = arithmetic.mean(loss, weight if call.divisor is None else call.divisor).value
    elif call.reduction == "sum":
        loss = loss.sum()
    return LossOutput(
        loss, output.nll, weight, output.prediction, output.entropy, cross_entropy, divergence, output.second_nll
    )
