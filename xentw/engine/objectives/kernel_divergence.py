"""A divergence between two live sources that the pair kernels compute: distillation's, and R-Drop's."""

from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import Block, Objective, Shapes, Statistics, row_terms
from xentw.engine.objectives.teaching import pair_formula
from xentw.engine.sharded.classes import statistics_over_ranks
from xentw.kernels import arithmetic
from xentw.kernels.interface import GradOutput, Pair
from xentw.kernels.tables import PairTable


class KernelDivergence(Objective):
    takes_planes = False

    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        assert call.comparison is not None
        return Shapes(second_rows=call.comparison.symmetric, term=PairTable.height)

    def measure(self, block: Block) -> Statistics:
        pair = self._pair(block)
        partial = None
        if not self.call.is_spread:
            rows = self.row_statistics(block, pair.first, predict=self.call.predict)
            second_rows = None
            if pair.formula.symmetric:
                second_rows = self.row_statistics(block, pair.second, predict=False).table
        else:
            combined = statistics_over_ranks(self, block, pair)
            rows, second_rows, partial = combined.rows, combined.second_rows, combined.pair

        if terms := row_terms(self.call):
            rows.table = self.with_row_terms(rows.table, terms)
            second_rows = None if second_rows is None else self.with_row_terms(second_rows, terms)
        if partial is None:
            table = self.kernels.pair_statistics(pair, rows, second_rows, self.formula)
        else:
            ignored = rows.checked_target == self.call.classes
            table = arithmetic.finish_pair(partial, rows.table, second_rows, ignored, pair.formula)
        entropy = self.entropy(block, rows) if self.call.entropy else None
        return Statistics(rows=rows, second_rows=second_rows, term=table.buffer, entropy=entropy)

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        assert statistics.term is not None
        formula, rows = self.as_seen_by(block, statistics.rows)
        table = PairTable(statistics.term)
        return self.kernels.pair_gradients(
            self._pair(block), rows, statistics.second_rows, table, formula, grad_output, overwrite=block.is_ours
        )

    def _pair(self, block: Block) -> Pair:
        assert block.second is not None
        assert self.call.comparison is not None
        return Pair(first=block.first, second=block.second, formula=pair_formula(self.call.comparison))
