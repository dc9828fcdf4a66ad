"""Any divergence from a live teacher, in plain torch on a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import Block, Shapes, has_no_softmax, row_factors, with_scaled_gradient
from xentw.engine.objectives.teaching import Teaching
from xentw.engine.statistics import ComparisonTable, Statistics
from xentw.engine.terms.protocols import Distribution
from xentw.kernels.arithmetic import cap_slope, capped, poison
from xentw.kernels.interface import Gradients, GradOutput, RowStatistics
from xentw.kernels.lean import is_compiled
from xentw.kernels.memory import allocate
from xentw.kernels.tables import Line, RowTable

# Scores in a slab. On a CPU its temporaries stay in the cache; elsewhere they must outlast the launches.
_CPU_SLAB = 1 << 18
_DEVICE_SLAB = 1 << 23


class DivergenceTable(ComparisonTable):
    student_maximum = Line(2)
    student_log_sum = Line(3)
    teacher_maximum = Line(4)
    teacher_log_sum = Line(5)
    slope_sum = Line(6)  # the gradient along the scaled scores is `slopes - s * slope_sum`


class BlockDivergence(Teaching):
    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        return Shapes(term=DivergenceTable.height)

    def measure(self, block: Block) -> Statistics:
        assert block.second is not None
        statistics = super().measure(block)
        rows, compared = statistics.rows, self.comparison.compared_classes
        student, teacher = block.first[:, :compared], block.second
        checked_target = torch.where(rows.checked_target == self.call.classes, compared, 0)
        of_student = self.kernels.softmax_statistics(
            student, checked_target, softcap=self.formula.softcap, scale=self.pair_scale
        )
        of_teacher = self.kernels.softmax_statistics(teacher, checked_target, softcap=0.0, scale=self.pair_scale)

        values, slope_sums = [], []
        for slab in _slabs(student):
            s = self._distribution(
                student[slab], of_student.maximum[slab], of_student.log_sum[slab], self.formula.softcap
            )
            t = self._distribution(teacher[slab], of_teacher.maximum[slab], of_teacher.log_sum[slab], 0.0)
            values.append(self.divergence.values(s, t).sum(1))
            slope_sums.append(self.divergence.slopes(s, t).sum(1))
        broken = has_no_softmax(of_student.log_sum) | has_no_softmax(of_teacher.log_sum)
        losses = self.losses(rows, torch.cat(values) * poison(broken, rows.table.loss.dtype))
        statistics.term = DivergenceTable.of(
            loss=losses.whole,
            divergence=losses.divergence,
            student_maximum=of_student.maximum,
            student_log_sum=of_student.log_sum,
            teacher_maximum=of_teacher.maximum,
            teacher_log_sum=of_teacher.log_sum,
            slope_sum=torch.cat(slope_sums),
        ).buffer
        return statistics

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> Gradients:
        assert block.second is not None
        assert statistics.term is not None
        table, softcap = DivergenceTable(statistics.term), self.formula.softcap
        factors = row_factors(statistics, grad_output)
        formula, rows = self.as_seen_by(block, statistics.rows)
        rows = with_scaled_gradient(rows, factors * self.comparison.own_share())
        is_ignored = (statistics.rows.checked_target == self.call.classes)[:, None]
        shares = (factors * self.divergence_factors(rows))[:, None].masked_fill(is_ignored, 0)
        is_unshared = shares == 0  # Such a row may hold anything, and a product with 0 would keep a NaN.

        scores, compared = block.first, block.second.shape[-1]
        gradient = scores if block.is_ours else allocate(scores.shape, scores.dtype, scores.device)
        for slab in _slabs(scores):
            exact = scores[slab].to(factors.dtype)  # so that the sum of the two parts is rounded once
            own_rows = RowStatistics(
                table=RowTable(rows.table.buffer[:, slab].contiguous()), checked_target=rows.checked_target[slab]
            )
            whole = self.kernels.row_gradient(exact, own_rows, formula, GradOutput(), overwrite=False)
            student = exact[:, :compared]
            s = self._distribution(student, table.student_maximum[slab], table.student_log_sum[slab], softcap)
            t = self._distribution(block.second[slab], table.teacher_maximum[slab], table.teacher_log_sum[slab], 0.0)
            pull = torch.addcmul(self.divergence.slopes(s, t), s.probs, table.slope_sum[slab, None], value=-1)
            if softcap:
                pull *= cap_slope(student, softcap)
            whole[:, :compared].addcmul_(pull.masked_fill_(is_unshared[slab], 0), shares[slab])
            gradient[slab] = whole
        return Gradients(first=gradient)

    def _distribution(self, scores: Tensor, maximum: Tensor, log_sum: Tensor, softcap: float) -> Distribution:
        if softcap:
            scores = capped(scores.to(maximum.dtype), softcap)
        shifted = scores - maximum[:, None]
        if self.pair_scale != 1:
            shifted *= self.pair_scale
        return Distribution.of(shifted.sub_(log_sum[:, None]))


def _slabs(scores: Tensor) -> Iterator[slice]:
    count, classes = scores.shape
    step = max(1, (_CPU_SLAB if scores.is_cpu else _DEVICE_SLAB) // max(classes, 1))
    if is_compiled(scores):
        step = max(count, 1)
    for start in range(0, max(count, 1), step):
        yield slice(start, start + step)
