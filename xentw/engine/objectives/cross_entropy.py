"""The smoothed cross entropy of one source, with its row terms. The other losses build on it."""

import torch
from torch import Tensor

from xentw.engine.objectives.objective import Block, Objective
from xentw.engine.sharded.classes import statistics_over_ranks
from xentw.engine.statistics import Statistics
from xentw.engine.terms import row_terms
from xentw.engine.terms.protocols import Coefficients, Row
from xentw.kernels.interface import Gradients, GradOutput, RowStatistics
from xentw.kernels.tables import RowTable


class CrossEntropy(Objective):
    most_axes = 3
    takes_planes = True

    def measure(self, block: Block) -> Statistics:
        if self.call.spread_classes() is None:
            rows = self.row_statistics(block, block.first, predict=self.call.predict)
        else:
            rows = statistics_over_ranks(self, block, None).rows
        rows.table = self.with_row_terms(rows.table)
        return Statistics(rows=rows, entropy=self.entropy(block, rows))

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> Gradients:
        formula, rows = self.as_seen_by(block, statistics.rows)
        gradient = self.kernels.row_gradient(block.first, rows, formula, grad_output, overwrite=block.is_ours)
        return Gradients(first=gradient)

    def row_statistics(self, block: Block, scores: Tensor, *, predict: bool) -> RowStatistics:
        weight = None if self.call.position_weight is None else block.own(self.call.position_weight)
        return self.kernels.row_statistics(scores, block.own(self.call.target), weight, self.formula, predict=predict)

    def with_row_terms(self, table: RowTable) -> RowTable:
        terms = row_terms(self.call.options)
        if not terms:
            return table
        logsumexp = table.maximum / self.call.options.temperature + table.log_sum
        row = Row(loss=table.loss, nll=table.nll, logsumexp=logsumexp, weight=table.weight)
        coefficients = Coefficients(a=table.a, b=table.b, k=table.k)
        for term in terms:
            coefficients = term.coefficients(row, coefficients)
            row.loss = term.loss(row)
        return table.replace(loss=row.loss, a=coefficients.a, b=coefficients.b, k=coefficients.k)

    def entropy(self, block: Block, rows: RowStatistics) -> Tensor | None:
        """Of the distribution that `nll` is of, if the call asks for it."""
        if not self.call.entropy:
            return None
        softmax = self.kernels.softmax_statistics(
            block.first, rows.checked_target, softcap=self.formula.softcap, scale=self.formula.scale
        )
        return torch.clone(softmax.entropy)
