"""A saved teacher and token scores on Triton's kernels. The classes that these extend define the results."""

from torch import Tensor

from xentw.engine.objectives.objective import Block, Objective, Statistics
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.objectives.teaching import pair_formula
from xentw.engine.objectives.token_scores import ChosenClasses
from xentw.kernels import load_shortcuts
from xentw.kernels.interface import GradOutput
from xentw.kernels.tables import TopKTable


class KernelSavedTeacher(SavedTeacher):
    def measure(self, block: Block) -> Statistics:
        statistics, teacher = Objective.measure(self, block), self.teacher(block)
        table, statistics.per_entry = load_shortcuts().top_k_statistics(
            block.writable(),
            teacher.classes,
            teacher.log_probs,
            teacher.log_rest,
            statistics.rows,
            self.formula,
            pair_formula(self.comparison),
        )
        statistics.term = table.buffer
        return statistics

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        assert statistics.term is not None
        teacher = self.teacher(block)
        formula, rows = self.as_seen_by(block, statistics.rows)
        gradient = load_shortcuts().top_k_gradient(
            block.first,
            teacher.classes,
            teacher.log_probs,
            rows,
            TopKTable(statistics.term),
            statistics.per_entry,
            formula,
            pair_formula(self.comparison),
            grad_output,
            first_class=block.first_class,
            overwrite=block.is_ours,
        )
        return [gradient]


class KernelChosenClasses(ChosenClasses):
    def measure(self, block: Block) -> Statistics:
        assert self.call.chosen is not None
        rows, log_probs, entropy = load_shortcuts().chosen_statistics(
            block.first, block.own(self.call.chosen), self.formula, entropy=self.call.entropy
        )
        return Statistics(rows=rows, per_entry=log_probs, entropy=entropy)

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        assert self.call.chosen is not None
        formula, rows = self.as_seen_by(block, statistics.rows)
        gradient = load_shortcuts().chosen_gradient(
            block.first,
            block.own(self.call.chosen),
            rows,
            statistics.entropy,
            formula,
            grad_output.values,
            ignore_index=self.formula.ignore_index,
            first_class=block.first_class,
            overwrite=block.is_ours,
        )
        return [gradient]
