"""A divergence from a `TopK`: between distributions over its K classes and "all the others".

The student's share of the others is summed from their own scores, with the K masked. One less the K's sum would
cancel to nothing for a confident student.
"""

import math

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.entries import Entries, log_probs_at, row_gradient_at
from xentw.engine.objectives.objective import Block, Shapes, Statistics, row_factors, with_scaled_gradient
from xentw.engine.objectives.teaching import Teaching
from xentw.engine.sources import TopK
from xentw.engine.terms.protocols import Distribution
from xentw.engine.values import faults_of
from xentw.kernels.arithmetic import cap_slope, poison
from xentw.kernels.interface import REST_ROUNDING, SAVED_PADDING, SAVED_ROUNDING, GradOutput
from xentw.kernels.tables import ExtraGradientTable, TopKTable


class SavedTeacher(Teaching):
    """`per_entry` is the divergence's gradient along the capped scores of the K. A `TopKTable` has the others'."""

    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        assert call.top_classes is not None
        return Shapes(term=TopKTable.height, per_entry=call.top_classes.shape[1])

    def measure(self, block: Block) -> Statistics:
        statistics = super().measure(block)
        rows, teacher = statistics.rows, self.teacher(block)
        entries = self._entries(block)
        scores = entries.read(block.first)
        of_others = block.writable()
        entries.write(of_others, torch.full_like(scores, -math.inf))
        others = self.kernels.softmax_statistics(
            of_others, rows.checked_target, softcap=self.formula.softcap, scale=self.pair_scale
        )
        if block.is_ours:
            entries.write(of_others, scores)

        maximum = rows.table.maximum
        of_entries = log_probs_at(scores, maximum, torch.zeros_like(maximum), self.formula.softcap, self.pair_scale)
        of_the_others = (others.maximum - maximum) * self.pair_scale + others.log_sum
        unnormalised = torch.cat([of_entries.masked_fill(~entries.present, -math.inf), of_the_others[:, None]], 1)
        s = Distribution.of(unnormalised.log_softmax(1))
        t = Distribution.of(with_the_others(teacher, s.log_probs[:, -1]))
        broken = torch.stack(list(faults_of(teacher.classes, teacher.log_probs, self.call.classes).values())).any(0)
        parts = self.divergence.parts(s, t)
        losses = self.losses(rows, parts.values.sum(1) * poison(broken, maximum.dtype))

        factors = self.divergence_factors(rows)[:, None]
        pull = ((parts.slopes - s.probs * parts.slopes.sum(1, keepdim=True)) * factors).masked_fill(factors == 0, 0)
        statistics.per_entry = pull[:, :-1].T.contiguous()
        statistics.term = TopKTable.of(
            loss=losses.whole,
            divergence=losses.divergence,
            others_maximum=others.maximum,
            others_log_sum=others.log_sum.masked_fill(others.log_sum == -math.inf, 0),
            others_slope=pull[:, -1],
        ).buffer
        return statistics

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        assert statistics.term is not None
        assert statistics.per_entry is not None
        table = TopKTable(statistics.term)
        formula, rows = self.as_seen_by(block, statistics.rows)
        factors = row_factors(statistics, grad_output)
        rows = with_scaled_gradient(rows, factors * self.comparison.own_share())

        entries, count = self._entries(block), block.first.shape[-1]
        entries.present &= (rows.checked_target != count)[:, None]
        scores = entries.read(block.first).to(factors.dtype)
        at_entries = row_gradient_at(scores, entries.columns, count, rows, formula)
        at_entries += statistics.per_entry.T * factors[:, None]
        if formula.softcap:
            at_entries *= cap_slope(scores, formula.softcap)

        others = ExtraGradientTable.of(
            maximum=table.others_maximum,
            log_sum=table.others_log_sum,
            k=table.others_slope * factors,
            tilt=torch.zeros_like(factors),
        )
        gradient = self.kernels.extended_gradient(
            block.first, rows, formula, others, extra_scale=self.pair_scale, overwrite=block.is_ours
        )
        entries.write(gradient, at_entries)
        return [gradient]

    def _entries(self, block: Block) -> Entries:
        teacher = self.teacher(block)
        is_present = ~(teacher.log_probs <= SAVED_PADDING)
        return Entries.within(teacher.classes, is_present, block.first_class, block.first.shape[-1])

    def teacher(self, block: Block) -> TopK:
        call = self.call
        assert call.top_classes is not None
        assert call.top_log_probs is not None
        log_rest = None if call.top_log_rest is None else block.own(call.top_log_rest)
        return TopK(block.own(call.top_classes), block.own(call.top_log_probs), log_rest)


def with_the_others(teacher: TopK, students_others: Tensor) -> Tensor:
    """A teacher's log-probabilities, with -inf for padding, and one more column for all the other classes.

    Probabilities that add up to more than 1 are divided by their sum. Unless the teacher knows its rest, that is what
    is left of 1, but at least float32's resolution, since 0 would make the reverse KL infinite. A rest that rounding
    could explain is 0 where the student has no other class, as with K = V.
    """
    log_probs = teacher.log_probs.masked_fill(teacher.log_probs <= SAVED_PADDING, -math.inf)
    total = log_probs.exp().sum(1)
    log_probs = log_probs - total.masked_fill(total < 1, 1).log()[:, None]
    left, resolution = 1 - total, torch.finfo(total.dtype).eps / 2
    log_rest = left.masked_fill(left < resolution, resolution).log()
    if teacher.log_rest is not None:
        is_known = (teacher.log_rest > SAVED_PADDING) & (left - teacher.log_rest.exp() <= REST_ROUNDING)
        log_rest = torch.where(is_known, teacher.log_rest, log_rest)
    is_nothing = (students_others == -math.inf) & (left <= SAVED_ROUNDING)
    return torch.cat([log_probs, log_rest.masked_fill(is_nothing, -math.inf)[:, None]], 1)
