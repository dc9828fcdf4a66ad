"""What an objective reads and writes, and the plainest one: the smoothed cross entropy, which the others build on."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from xentw.engine.call import Call, Rows
from xentw.engine.sharded.classes import statistics_over_ranks
from xentw.engine.terms import have_a_kernel
from xentw.engine.terms.focal import Focal
from xentw.engine.terms.protocols import Coefficients, Row, RowTerm
from xentw.engine.terms.z_loss import ZLoss
from xentw.kernels import load_backend, load_shortcuts
from xentw.kernels.arithmetic import poison
from xentw.kernels.interface import NO_INDEX, GradOutput, RowFormula, RowStatistics
from xentw.kernels.memory import allocate
from xentw.kernels.tables import ComparisonTable, LossTable, RowTable

BUFFER_NAMES = ("rows", "checked_target", "prediction", "second_rows", "term", "per_entry", "entropy")


@dataclass
class Block:
    """Scores, as [groups x] positions x classes. Only a backward pass has blocks of some of the classes."""

    first: Tensor
    second: Tensor | None = None
    positions: Rows | None = None  # which of the call's; None for all
    first_class: int = 0
    is_ours: bool = False  # the scores are in the engine's buffer, which their gradient may overwrite

    def own(self, by_position: Tensor) -> Tensor:
        """This block's part of a tensor whose first axis is the call's positions."""
        return by_position if self.positions is None else by_position[self.positions]

    def writable(self) -> Tensor:
        """The first scores, or a copy if they are the caller's. `clone` would get no huge pages on a CPU."""
        scores = self.first
        return scores if self.is_ours else allocate(scores.shape, scores.dtype, scores.device).copy_(scores)


@dataclass(kw_only=True)
class Statistics:
    """What the forward pass learns about each position. With the scores, it is all that the backward pass needs.

    In every tensor the positions come last.
    """

    rows: RowStatistics
    second_rows: RowTable | None = None  # of R-Drop
    term: Tensor | None = None  # the buffer of the objective's own table
    per_entry: Tensor | None = None  # the objective's number for each chosen class, or each of a TopK's
    entropy: Tensor | None = None

    def losses(self) -> LossTable:
        """The table of the whole loss."""
        return self.rows.table if self.term is None else ComparisonTable(self.term)

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that are present, by their BUFFER_NAMES."""
        buffers = {"rows": self.rows.table.buffer, "checked_target": self.rows.checked_target}
        if self.rows.prediction is not None:
            buffers["prediction"] = self.rows.prediction
        if self.second_rows is not None:
            buffers["second_rows"] = self.second_rows.buffer
        for name, buffer in (("term", self.term), ("per_entry", self.per_entry), ("entropy", self.entropy)):
            if buffer is not None:
                buffers[name] = buffer
        return buffers

    @staticmethod
    def from_buffers(buffers: Mapping[str, Tensor]) -> "Statistics":
        rows = RowStatistics(
            table=RowTable(buffers["rows"]),
            checked_target=buffers["checked_target"],
            prediction=buffers.get("prediction"),
        )
        return Statistics(
            rows=rows,
            second_rows=RowTable(buffers["second_rows"]) if "second_rows" in buffers else None,
            term=buffers.get("term"),
            per_entry=buffers.get("per_entry"),
            entropy=buffers.get("entropy"),
        )


@dataclass(kw_only=True)
class Shapes:
    """How many lines an objective's optional statistics have, for a tracer that computes none."""

    second_rows: bool = False
    term: int = 0
    per_entry: int = 0


class Objective:
    """Measures a block of scores, and differentiates it. This base class is the cross entropy, with its row terms."""

    most_axes: ClassVar[int] = 3  # of the scores: 3 admits groups
    takes_planes: ClassVar[bool] = True  # whether the classes may lie apart in memory

    def __init__(self, call: Call, formula: RowFormula) -> None:
        self.call = call
        self.formula = formula
        self.kernels = load_backend(call.backend)

    @classmethod
    def shapes(cls, call: Call) -> Shapes:
        return Shapes()

    def measure(self, block: Block) -> Statistics:
        """The statistics of a block of whole rows. It leaves the scores unchanged."""
        if self.call.is_spread:
            rows = statistics_over_ranks(self, block, None).rows
        else:
            rows = self.row_statistics(block, block.first, predict=self.call.predict)
        if terms := row_terms(self.call):
            rows.table = self.with_row_terms(rows.table, terms)
        return Statistics(rows=rows, entropy=self.entropy(block, rows) if self.call.entropy else None)

    def differentiate(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        """The gradient of the block's first scores, and under R-Drop that of its second, from their statistics.

        It may overwrite the scores if `block.is_ours`. A subclass overrides this, and the passes call `gradients`.
        """
        formula, rows = self.as_seen_by(block, statistics.rows)
        return [self.kernels.row_gradient(block.first, rows, formula, grad_output, overwrite=block.is_ours)]

    def gradients(self, block: Block, statistics: Statistics, grad_output: GradOutput) -> list[Tensor]:
        """`differentiate`, also on a rank that has no class."""
        if self.call.classes:
            return self.differentiate(block, statistics, grad_output)
        return [torch.empty_like(scores) for scores in (block.first, block.second) if scores is not None]

    def measure_and_differentiate(self, block: Block) -> tuple[Statistics, list[Tensor]]:
        """The statistics, and the gradient of the sum of the block's losses."""
        statistics = self.measure(block)
        return statistics, self.gradients(block, statistics, GradOutput())

    def position_values(self, statistics: Statistics) -> Tensor:
        """The result before any reduction, in new memory. The positions come last."""
        return statistics.losses().loss.clone()

    def row_statistics(self, block: Block, scores: Tensor, *, predict: bool) -> RowStatistics:
        target, weight = self.call.target, self.call.position_weight
        if block.positions is not None:
            target, weight = target[block.positions], None if weight is None else weight[block.positions]
        return self.kernels.row_statistics(scores, target, weight, self.formula, predict=predict)

    def with_row_terms(self, table: RowTable, terms: list[RowTerm]) -> RowTable:
        if self.call.backend == "triton" and have_a_kernel(terms):
            load_shortcuts().apply_row_terms(table, self.formula.scale, self.call.focal_gamma, self.call.z_loss)
            return table
        logsumexp = table.maximum / self.call.temperature + table.log_sum
        row = Row(loss=table.loss, nll=table.nll, logsumexp=logsumexp, weight=table.weight)
        coefficients = Coefficients(a=table.a, b=table.b, k=table.k)
        for term in terms:
            coefficients = term.coefficients(row, coefficients)
            row.loss = term.loss(row)
        return table.replace(loss=row.loss, a=coefficients.a, b=coefficients.b, k=coefficients.k)

    def entropy(self, block: Block, rows: RowStatistics) -> Tensor:
        """Of the distribution that `nll` is of."""
        softmax = self.kernels.softmax_statistics(
            block.first, rows.checked_target, softcap=self.formula.softcap, scale=self.formula.scale
        )
        return torch.clone(softmax.entropy)

    def as_seen_by(self, block: Block, rows: RowStatistics) -> tuple[RowFormula, RowStatistics]:
        """The formula and the rows for kernels that take the block's classes for all there are."""
        count, classes = block.first.shape[-1], self.call.classes
        if count == self.call.all_classes:
            return self.formula, rows
        formula = self.narrowed(block.first_class, count)
        if count == classes:
            return formula, rows
        target = rows.checked_target - block.first_class
        target = target.masked_fill((target < 0) | (target >= count), count + 1)
        target = target.masked_fill(rows.checked_target == classes, count)
        return formula, RowStatistics(table=rows.table, checked_target=target)

    def narrowed(self, first: int, count: int) -> RowFormula:
        """The formula of `count` classes, from this rank's class `first` on."""
        formula = self.formula
        if self.call.shard is not None:
            first += self.call.shard.first
        return dataclasses.replace(
            formula,
            class_weight=None,
            prior=None if formula.prior is None else formula.prior[first : first + count].clone(),  # an aligned copy
            ignore_index=formula.ignore_index - first,
            pad=formula.pad - first if first <= formula.pad < first + count else -1,
        )


def row_formula(call: Call) -> RowFormula:
    """The options as the kernels take them, over all ranks' classes. A convention is a choice of `a`, `b` and `mass`.

    `kernels/interface.py` defines those three. This computes nothing on the device, since the kernels sum the mass as
    they go. So it is made for each call, and cannot go stale when a module's weights are changed in place.
    """
    classes = call.all_classes
    smoothing = float(call.label_smoothing)
    ignore_index = NO_INDEX if call.ignore_index is None else int(call.ignore_index)
    pad = ignore_index if 0 <= ignore_index < classes else -1
    confidence = 1 - smoothing

    if call.convention in ("nonpad", "weighted"):  # a mean over the classes but the pad
        weighs_smoothing = call.convention == "nonpad"
        prior = call.smoothing_prior if weighs_smoothing else call.weight
        divides_by_mass = prior is not None and smoothing > 0
        count = classes - 1 if pad >= 0 else classes
        share = smoothing if divides_by_mass else smoothing / max(count, 1)
    elif call.convention == "fairseq":
        weighs_smoothing, divides_by_mass = True, False
        prior, pad = None, -1
        share = smoothing / max(classes - 1, 1)
        confidence -= share
    elif call.convention == "torch":
        weighs_smoothing, divides_by_mass = False, False
        prior, pad = call.weight, -1
        share = smoothing / max(classes, 1)
    else:
        raise ValueError(f"there is no convention {call.convention!r}")

    scale = 1 / float(call.temperature)
    return RowFormula(
        class_weight=None if call.weight is None else _class_vector(call.weight, call),
        prior=None if prior is None or not smoothing else _class_vector(prior, call),
        ignore_index=ignore_index,
        pad=pad,
        confidence=confidence,
        share=share,
        scale=scale,
        softcap=float(call.softcap or 0),
        normalize=call.input_kind == "logits" or scale != 1,
        divides_by_mass=divides_by_mass,
        weighs_smoothing=weighs_smoothing,
    )


def row_terms(call: Call) -> list[RowTerm]:
    """The row terms that the options ask for, in the order in which they apply."""
    terms: list[RowTerm] = []
    if call.focal_gamma:
        terms.append(Focal(call.focal_gamma))
    if call.z_loss:
        terms.append(ZLoss(call.z_loss))
    return terms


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


def _class_vector(vector: Tensor, call: Call) -> Tensor:
    return vector.to(call.target.device, call.loss_dtype).contiguous()
