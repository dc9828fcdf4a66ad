"""What the objectives share that compare two sets of scores: the loss in plain torch, and in the kernels' terms."""

from dataclasses import dataclass

from torch import Tensor

from xentw.engine.call import Call, Comparison
from xentw.engine.objectives.objective import Objective
from xentw.engine.terms import make_divergence
from xentw.engine.terms.protocols import KernelShares
from xentw.kernels.arithmetic import weigh
from xentw.kernels.interface import PairFormula, RowFormula, RowStatistics


@dataclass(kw_only=True)
class Losses:
    whole: Tensor
    divergence: Tensor  # weighted, but without `alpha`


class Teaching(Objective):
    """loss = (1 - alpha) * cross entropy + alpha * weight * T ** 2 * divergence"""

    most_axes = 2
    takes_planes = False

    def __init__(self, call: Call, formula: RowFormula) -> None:
        super().__init__(call, formula)
        assert call.comparison is not None
        self.comparison = call.comparison
        self.divergence = make_divergence(call.comparison.divergence, call.comparison.jsd_beta)
        self.pair_scale = 1 / call.comparison.temperature

    def losses(self, rows: RowStatistics, divergence: Tensor) -> Losses:
        weighted = weigh(rows.table.weight, self.comparison.temperature**2 * divergence)
        weighted = weighted.masked_fill(rows.checked_target == self.call.classes, 0)
        whole = weigh(self.comparison.own_share(), rows.table.loss) + weigh(self.comparison.alpha, weighted)
        return Losses(whole=whole, divergence=weighted)

    def divergence_factors(self, rows: RowStatistics) -> Tensor:
        """What multiplies the divergence's gradient along the scaled scores, to give the loss's along the scores."""
        return rows.table.weight * (self.comparison.alpha * self.comparison.temperature)


def kernel_shares(comparison: Comparison) -> KernelShares | None:
    """The comparison's divergence in the kernels' terms, or None if they cannot state it."""
    if comparison.symmetric:
        return KernelShares(forward=0.5, reverse=0.5)
    return make_divergence(comparison.divergence, comparison.jsd_beta).kernel_shares


def is_a_sum_of_kls(comparison: Comparison) -> bool:
    """Whether one pass gives the divergence, on every backend and from shards of the classes too."""
    shares = kernel_shares(comparison)
    return shares is not None and not shares.mixture


def pair_formula(comparison: Comparison) -> PairFormula:
    """Of a comparison that has `kernel_shares`."""
    shares = kernel_shares(comparison)
    assert shares is not None
    gain = 1.0 if comparison.symmetric else comparison.temperature**2
    return PairFormula(
        scale=1 / comparison.temperature,
        forward=gain * shares.forward,
        reverse=gain * shares.reverse,
        mixture=shares.mixture,
        own_share=comparison.own_share(),
        alpha=comparison.alpha,
        symmetric=comparison.symmetric,
        second_softcap=comparison.teacher_softcap or 0.0,
    )
