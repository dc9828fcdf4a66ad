"""The log-probabilities of K chosen classes of each row, then its logsumexp, then perhaps its entropy: a line each."""

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.entries import Entries, log_probs_at
from xentw.engine.objectives.objective import Block, Objective, Shapes, Statistics, has_no_softmax, with_scaled_gradient
from xentw.kernels.arithmetic import cap_slope, check_targets, poison
from xentw.kernels.interface import GradOutput, RowStatistics
from xentw.kernels.tables import ExtraGradientTable, RowTable


class ChosenClasses(Objective):
    """`per_entry` has the log-probabilities. In the rows' table, `loss` is the logsumexp, and `k` is 1, 0 or NaN."""

    most_axes = 2
    takes_planes = False

    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        assert call.chosen is not None
        return Shapes(per_entry=call.chosen.shape[1])

    def measure(self, block: Block) -> Statistics:
        classes, formula = self.call.classes, self.formula
        chosen = self._checked_classes(block)
        is_ignored = (chosen == classes).all(1)
        checked_target = torch.where(is_ignored, classes, classes + 1)  # The kernels single out no class.
        softmax = self.kernels.softmax_statistics(
            block.first, checked_target, softcap=formula.softcap, scale=formula.scale
        )
        broken = (chosen > classes).any(1) | has_no_softmax(softmax.log_sum)
        sound = poison(broken, softmax.log_sum.dtype).masked_fill(is_ignored, 0)

        scores = block.first.gather(1, chosen.clamp(max=classes - 1))
        log_probs = log_probs_at(scores, softmax.maximum, softmax.log_sum, formula.softcap, formula.scale)
        log_probs = (log_probs * sound[:, None]).masked_fill(chosen == classes, 0)
        zeros = torch.zeros_like(sound)
        table = RowTable.of(
            loss=(softmax.maximum * formula.scale + softmax.log_sum) * sound,
            weight=zeros,
            nll=zeros,
            maximum=softmax.maximum,
            log_sum=softmax.log_sum,
            a=zeros,
            b=zeros,
            k=sound,
        )
        return Statistics(
            rows=RowStatistics(table=table, checked_target=checked_target),
            per_entry=log_probs.T.contiguous(),
            entropy=softmax.entropy * sound if self.call.entropy else None,
        )

    def position_values(self, statistics: Statistics) -> Tensor:
        assert statistics.per_entry is not None
        lines = [statistics.per_entry, statistics.rows.table.loss[None]]
        return torch.cat(lines if statistics.entropy is None else [*lines, statistics.entropy[None]])

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        """Along the scaled scores, `log p[c]` has the gradient `onehot(c) - p`.

        That of the logsumexp is `p`, and that of the entropy `-p * (log p + H)`.
        """
        assert grad_output.values is not None
        upstream = grad_output.values  # There is no mean, and so no factor.
        formula, rows = self.as_seen_by(block, statistics.rows)
        chosen = self._checked_classes(block)
        is_present = chosen < self.call.classes
        of_log_probs = upstream[: chosen.shape[1]].T.masked_fill(~is_present, 0)
        k, tilt = upstream[chosen.shape[1]] - of_log_probs.sum(1), None
        if statistics.entropy is not None:
            tilt = -upstream[-1]
            k = k + tilt * statistics.entropy
        rows = with_scaled_gradient(rows, k)
        table = rows.table

        entries = Entries.within(chosen, is_present, block.first_class, block.first.shape[-1])
        scores = entries.read(block.first).to(k.dtype)
        log_probs = log_probs_at(scores, table.maximum, table.log_sum, formula.softcap, formula.scale)
        probs = log_probs.exp()
        at_entries = _summed_by_class(of_log_probs, chosen) + probs * table.k[:, None]
        if tilt is not None:
            at_entries += probs * tilt[:, None] * log_probs.masked_fill(probs == 0, 0)
        at_entries *= formula.scale
        if formula.softcap:
            at_entries *= cap_slope(scores, formula.softcap)

        if tilt is None:
            gradient = self.kernels.row_gradient(block.first, rows, formula, GradOutput(), overwrite=block.is_ours)
        else:
            extra = ExtraGradientTable.of(
                maximum=table.maximum, log_sum=table.log_sum, k=torch.zeros_like(k), tilt=tilt * formula.scale
            )
            gradient = self.kernels.extended_gradient(
                block.first, rows, formula, extra, extra_scale=formula.scale, overwrite=block.is_ours
            )
        entries.write(gradient, at_entries)
        return [gradient]

    def _checked_classes(self, block: Block) -> Tensor:
        assert self.call.chosen is not None
        return check_targets(block.own(self.call.chosen), self.call.classes, self.formula.ignore_index)


def _summed_by_class(values: Tensor, classes: Tensor) -> Tensor:
    """Each entry gets the sum over the entries of its row that name the same class."""
    if classes.shape[1] == 1:
        return values
    first_place = torch.searchsorted(classes.sort(1).values, classes.contiguous())
    return torch.zeros_like(values).scatter_add_(1, first_place, values).gather(1, first_place)
