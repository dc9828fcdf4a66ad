"""What the objectives share that compare a student with a teacher in plain torch."""

from dataclasses import dataclass

from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import Objective
from xentw.engine.terms import make_divergence
from xentw.kernels.arithmetic import weigh
from xentw.kernels.interface import RowFormula, RowStatistics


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
