"""What a call gives back."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from xentw.engine.call import Call
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import poison, weigh


@dataclass(kw_only=True)
class Outcome:
    """A loss, and for each position what the same pass learned. All are 0 at ignored positions."""

    loss: Tensor
    nll: Tensor  # neither weighted nor smoothed
    weight: Tensor  # position_weight * weight[y]
    prediction: Tensor | None = None
    entropy: Tensor | None = None
    cross_entropy: Tensor | None = None  # of a pair: the sources' own weighted losses, without `1 - alpha`
    divergence: Tensor | None = None  # of a pair: its weighted term, without `alpha`
    second_nll: Tensor | None = None  # of R-Drop

    def changed(self, loss: Tensor, change: Callable[[Tensor], Tensor]) -> "Outcome":
        """With another loss, and `change` applied to each of the rest."""
        return Outcome(
            loss=loss,
            nll=change(self.nll),
            weight=change(self.weight),
            prediction=_if_present(change, self.prediction),
            entropy=_if_present(change, self.entropy),
            cross_entropy=_if_present(change, self.cross_entropy),
            divergence=_if_present(change, self.divergence),
            second_nll=_if_present(change, self.second_nll),
        )


def _if_present(change: Callable[[Tensor], Tensor], values: Tensor | None) -> Tensor | None:
    return None if values is None else change(values)


def weighted_and_reduced(outcome: Outcome, call: Call, ignored: Tensor) -> Outcome:
    """Apply the position weights and the reduction to an outcome that has neither, in torch that autograd follows."""
    result = outcome.changed(outcome.loss, lambda values: values)
    if call.position_weight is not None:
        factor = call.position_weight.masked_fill(ignored, 0)
        sound = poison(factor < 0, factor.dtype)
        result.loss = weigh(factor, outcome.loss) * sound
        result.weight = factor * outcome.weight
        if outcome.cross_entropy is not None and outcome.divergence is not None:
            result.cross_entropy = weigh(factor, outcome.cross_entropy)
            result.divergence = weigh(factor, outcome.divergence)
    if call.options.reduction == "mean":
        divisors = result.weight if call.denominator is None else call.denominator
        result.loss = arithmetic.mean(result.loss, divisors).value
    elif call.options.reduction == "sum":
        result.loss = result.loss.sum()
    return result
