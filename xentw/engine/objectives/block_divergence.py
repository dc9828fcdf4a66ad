"""Any divergence from a live teacher, in plain torch on a slab of a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import (
    Block,
    Shapes,
    Statistics,
    has_no_softmax,
    row_factors,
    with_scaled_gradient,
)
from xentw.engine.objectives.teaching import Teaching
from xentw.engine.terms.protocols import Distribution
from xentw.kernels.arithmetic import cap_slope, capped, poison
from xentw.kernels.interface import GradOutput, RowFormula, RowStatistics
from xentw.kernels.lean import is_on_xla
from xentw.kernels.memory import allocate
from xentw.kernels.tables import ComparisonTable, Line, RowTable

# Scores in a slab. On a CPU its temporaries stay in the cache; elsewhere they must outlast the launches.
_CPU_SLAB = 1 << 18
_DEVICE_SLAB = 1 << 23
_LOG2_E = math.log2(math.e)


class DivergenceTable(ComparisonTable):
    """As high as a `PairTable`, which Triton makes in its place."""

    student_maximum = Line(2)
    student_log_sum = Line(3)
    teacher_maximum = Line(4)
    teacher_log_sum = Line(5)
    slope_sum = Line(7)  # the gradient along the scaled scores is `slopes - s * slope_sum`


@dataclass(kw_only=True)
class _Destination:
    """A block's gradient, and what each slab needs to write its part."""

    gradient: Tensor
    formula: RowFormula
    rows: RowStatistics  # whose coefficients hold the upstream gradient
    shares: Tensor  # of the divergence's gradient, as a column


class BlockDivergence(Teaching):
    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        return Shapes(term=DivergenceTable.height)

    def measure(self, block: Block) -> Statistics:
        statistics = self._with_normalisers(block)
        self._compare(block, statistics, None)
        return statistics

    def measure_and_differentiate(self, block: Block) -> tuple[Statistics, list[Tensor]]:
        """Both at once share the exponentials and logarithms, which are most of the work."""
        statistics = self._with_normalisers(block)
        destination = self._destination(block, statistics, GradOutput())
        self._compare(block, statistics, destination)
        return statistics, [destination.gradient]

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        assert statistics.term is not None
        table = DivergenceTable(statistics.term)
        destination = self._destination(block, statistics, grad_output)
        for slab in _slabs(block.first):
            s, t = self._distributions(block, table, slab)
            slopes = self.divergence.parts(s, t).slopes
            self._write(block, slab, _along_scores(slopes, s, table.slope_sum[slab]), destination)
        return [destination.gradient]

    def _with_normalisers(self, block: Block) -> Statistics:
        """Until `_compare`, the table has the losses of a divergence of 0, or NaN where there is no softmax."""
        assert block.second is not None
        statistics = super().measure(block)
        rows, compared = statistics.rows, self.call.compared_classes
        checked_target = torch.where(rows.checked_target == self.call.classes, compared, 0)
        student = self.kernels.softmax_statistics(
            block.first[:, :compared], checked_target, softcap=self.formula.softcap, scale=self.pair_scale
        )
        teacher = self.kernels.softmax_statistics(
            block.second, checked_target, softcap=self.comparison.teacher_softcap or 0.0, scale=self.pair_scale
        )
        broken = has_no_softmax(student.log_sum) | has_no_softmax(teacher.log_sum)
        losses = self.losses(rows, poison(broken, student.log_sum.dtype) - 1)
        statistics.term = DivergenceTable.of(
            loss=losses.whole,
            divergence=losses.divergence,
            student_maximum=student.maximum,
            student_log_sum=student.log_sum,
            teacher_maximum=teacher.maximum,
            teacher_log_sum=teacher.log_sum,
            slope_sum=losses.divergence,
        ).buffer
        return statistics

    def _compare(self, block: Block, statistics: Statistics, destination: _Destination | None) -> None:
        assert statistics.term is not None
        table = DivergenceTable(statistics.term)
        values, slope_sums = [], []
        for slab in _slabs(block.first):
            s, t = self._distributions(block, table, slab)
            parts = self.divergence.parts(s, t)
            values.append(parts.values.sum(1))
            slope_sums.append(parts.slopes.sum(1))
            if destination is not None:
                self._write(block, slab, _along_scores(parts.slopes, s, slope_sums[-1]), destination)
        losses = self.losses(statistics.rows, torch.cat(values) + table.divergence)
        table = table.replace(loss=losses.whole, divergence=losses.divergence, slope_sum=torch.cat(slope_sums))
        statistics.term = table.buffer

    def _distributions(self, block: Block, table: DivergenceTable, slab: slice) -> tuple[Distribution, Distribution]:
        assert block.second is not None
        student = block.first[slab, : block.second.shape[-1]]
        if self.formula.softcap:
            student = capped(student.to(table.buffer.dtype), self.formula.softcap)
        s = self._distribution(student, table.student_maximum[slab], table.student_log_sum[slab])
        teacher = block.second[slab]
        if self.comparison.teacher_softcap:
            teacher = capped(teacher.to(table.buffer.dtype), self.comparison.teacher_softcap)
        t = self._distribution(teacher, table.teacher_maximum[slab], table.teacher_log_sum[slab])
        return s, t

    def _distribution(self, scores: Tensor, maximum: Tensor, log_sum: Tensor) -> Distribution:
        log_probs = scores - maximum[:, None]
        if self.pair_scale != 1:
            log_probs *= self.pair_scale
        log_probs -= log_sum[:, None]
        if not log_probs.is_cpu:
            return Distribution.of(log_probs)
        return Distribution(probs=(log_probs * _LOG2_E).exp2_(), log_probs=log_probs)  # `exp` is slower there

    def _destination(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> _Destination:
        scores, factors = block.first, row_factors(statistics, grad_output)
        formula, rows = self.as_seen_by(block, statistics.rows)
        is_ignored = statistics.rows.checked_target == self.call.classes
        return _Destination(
            gradient=scores if block.is_ours else allocate(scores.shape, scores.dtype, scores.device),
            formula=formula,
            rows=with_scaled_gradient(rows, factors * self.comparison.own_share()),
            shares=(factors * self.divergence_factors(rows)).masked_fill(is_ignored, 0)[:, None],
        )

    def _write(self, block: Block, slab: slice, pull: Tensor, destination: _Destination) -> None:
        """The cross entropy's gradient and the divergence's `pull`, added in float32 and so rounded once."""
        scores, shares, rows = block.first[slab].to(pull.dtype), destination.shares[slab], destination.rows
        compared = slice(0, pull.shape[1])
        if self.formula.softcap:
            pull *= cap_slope(scores[:, compared], self.formula.softcap)
        own_table = RowTable(rows.table.buffer[:, slab].contiguous())
        own_rows = RowStatistics(table=own_table, checked_target=rows.checked_target[slab])
        whole = self.kernels.row_gradient(scores, own_rows, destination.formula, GradOutput(), overwrite=False)
        # A row with no share may hold anything, and a product with 0 would keep a NaN.
        whole[:, compared].addcmul_(pull.masked_fill_(shares == 0, 0), shares)
        destination.gradient[slab] = whole


def _along_scores(slopes: Tensor, s: Distribution, slope_sum: Tensor) -> Tensor:
    return torch.addcmul(slopes, s.probs, slope_sum[:, None], value=-1)


def _slabs(scores: Tensor) -> Iterator[slice]:
    count, classes = scores.shape
    step = max(1, (_CPU_SLAB if scores.is_cpu else _DEVICE_SLAB) // max(classes, 1))
    if is_on_xla(scores):
        step = max(count, 1)
    for start in range(0, max(count, 1), step):
        yield slice(start, start + step)
