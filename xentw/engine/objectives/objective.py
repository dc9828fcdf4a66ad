"""What every objective does, and the block of scores that it does it on."""

import abc
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.formulas import narrowed, narrowed_target, row_formula
from xentw.engine.statistics import Rows, Statistics
from xentw.kernels import load_backend
from xentw.kernels.arithmetic import poison
from xentw.kernels.interface import Gradients, GradOutput, RowFormula, RowStatistics
from xentw.kernels.tables import RowTable


@dataclass(kw_only=True)
class Block:
    """Scores, as [groups x] positions x classes. Only a backward pass has blocks of some of the classes."""

    first: Tensor
    second: Tensor | None = None
    rows: Rows | None = None  # which of the call's positions; None for all
    first_class: int = 0
    is_ours: bool = False  # the scores are in the engine's buffer, which their gradient may overwrite

    def own(self, by_position: Tensor) -> Tensor:
        """This block's part of a tensor whose first axis is the call's positions."""
        return by_position if self.rows is None else by_position[self.rows]


@dataclass(kw_only=True)
class Shapes:
    """How many lines an objective's optional statistics have, for a tracer that computes none."""

    second_rows: bool = False
    term: int = 0
    per_entry: int = 0


class Objective(abc.ABC):
    most_axes: ClassVar[int] = 2  # of the scores: 3 admits groups
    takes_planes: ClassVar[bool] = False  # whether the classes may lie apart in memory

    def __init__(self, call: Call, backend: str) -> None:
        self.call = call
        self.kernels = load_backend(backend)
        self.formula = row_formula(call)

    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        return Shapes()

    @abc.abstractmethod
    def measure(self, block: Block) -> Statistics:
        """The statistics of a block of whole rows. Its scores are as they were afterwards."""

    @abc.abstractmethod
    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> Gradients:
        """The gradient of the block's scores, from the statistics of its rows."""

    def measure_and_differentiate(self, block: Block) -> tuple[Statistics, Gradients]:
        """The statistics, and the gradient of the sum of the block's losses."""
        statistics = self.measure(block)
        return statistics, self.differentiate(block, statistics, GradOutput())

    def position_values(self, statistics: Statistics) -> Tensor:
        """The result before any reduction, in new memory. The positions come last."""
        return statistics.losses().loss.clone()

    def as_seen_by(self, block: Block, rows: RowStatistics) -> tuple[RowFormula, RowStatistics]:
        """The formula and the rows for kernels that take the block's classes for all there are."""
        count, shard = block.first.shape[-1], self.call.shard
        if shard is None and count == self.call.classes:
            return self.formula, rows
        formula = narrowed(self.formula, block.first_class + (0 if shard is None else shard.first), count)
        if count == self.call.classes:
            return formula, rows
        target = narrowed_target(rows.checked_target, self.call.classes, block.first_class, count)
        return formula, RowStatistics(table=rows.table, checked_target=target)


def gradients_of(objective: Objective, block: Block, statistics: Statistics, grad_output: GradOutput) -> Gradients:
    """`differentiate`, also on a rank that has no class."""
    if objective.call.classes:
        return objective.differentiate(block, statistics, grad_output)
    second = None if block.second is None else torch.empty_like(block.second)
    return Gradients(first=torch.empty_like(block.first), second=second)


def row_factors(statistics: Statistics, grad_output: GradOutput) -> Tensor:
    """The upstream gradient of each position, and NaN where its loss is NaN."""
    loss = statistics.losses().loss
    factors = poison(loss != loss, loss.dtype)
    if grad_output.values is not None:
        factors = factors * grad_output.values
    return factors if grad_output.factor is None else factors * grad_output.factor


def with_scaled_gradient(rows: RowStatistics, factors: Tensor) -> RowStatistics:
    table: RowTable = rows.table
    scaled = table.replace(a=table.a * factors, b=table.b * factors, k=table.k * factors)
    return RowStatistics(table=scaled, checked_target=rows.checked_target)


def has_no_softmax(log_sum: Tensor) -> Tensor:
    """Where a row holds a NaN, or nothing but -inf."""
    return torch.logical_not(log_sum.abs() < math.inf)
