"""Statistics by name. A table is one contiguous buffer, lines x positions, so that a kernel takes a single pointer.

A kernel addresses a line by its number, such as `RowTable.nll.number`.
"""

from typing import ClassVar, TypeVar, overload

import torch
from torch import Tensor

AnyTable = TypeVar("AnyTable", bound="Table")


class Line:
    """One number a position. On a table, it reads as a view of the buffer."""

    def __init__(self, number: int) -> None:
        self.number = number

    @overload
    def __get__(self, table: None, owner: type) -> "Line": ...

    @overload
    def __get__(self, table: "Table", owner: type) -> Tensor: ...

    def __get__(self, table: "Table | None", owner: type) -> "Line | Tensor":
        return self if table is None else table.buffer.select(0, self.number)


class Table:
    line_numbers: ClassVar[dict[str, int]] = {}
    height: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        own = {name: line.number for name, line in vars(cls).items() if isinstance(line, Line)}
        cls.line_numbers = cls.line_numbers | own
        cls.height = max(cls.line_numbers.values()) + 1

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer

    @classmethod
    def of(cls: type[AnyTable], **lines: Tensor) -> AnyTable:
        """A new table. Every line must be given."""
        if lines.keys() != cls.line_numbers.keys():
            raise TypeError(f"{cls.__name__} has the lines {list(cls.line_numbers)}, not {list(lines)}")
        by_number = {cls.line_numbers[name]: line for name, line in lines.items()}
        filler = next(iter(lines.values()))
        return cls(torch.stack([by_number.get(number, filler) for number in range(cls.height)]))

    def replace(self: AnyTable, **lines: Tensor) -> AnyTable:
        """A copy with some other lines."""
        return self.of(**{name: getattr(self, name) for name in self.line_numbers} | lines)


class LossTable(Table):
    """A table whose first line is a loss."""

    loss = Line(0)


class RowTable(LossTable):
    """Of whole rows. The log of the normaliser is `maximum * scale + log_sum`, kept apart for precision."""

    weight = Line(1)  # position weight * class_weight[y]
    nll = Line(2)
    maximum = Line(3)  # of the capped scores
    log_sum = Line(4)
    a = Line(5)
    b = Line(6)
    k = Line(7)


class ShardTable(Table):
    """Of some of each row's classes. A distance is `(maximum - capped score) * scale`.

    Its lines lie within a `RowTable`'s, so that a kernel can finish one into the other in place.
    """

    target_distance = Line(2)  # 0 if the target is not among these classes
    maximum = Line(3)
    log_sum = Line(4)
    mass_distance = Line(6)  # the sum of mass * distance
    mass = Line(7)


class ComparisonTable(LossTable):
    """The lines that the table of every comparison begins with. `loss` is the whole loss."""

    divergence = Line(1)  # weighted, but without `alpha`


class TopKTable(ComparisonTable):
    """Of a row and a saved teacher, who names K of its classes.

    The gradient of each other class is `others_slope` times its share of the others' softmax, at the pair's scale.
    """

    others_maximum = Line(2)
    others_log_sum = Line(3)
    others_slope = Line(4)


class PairTable(ComparisonTable):
    """Of two whole rows, whose softmaxes at the pair's scale are `s` and `t`."""

    forward_kl = Line(2)  # KL(t, s), or KL(t, m) with a mixture
    first_maximum = Line(3)
    first_log_sum = Line(4)
    reverse_kl = Line(5)  # KL(s, t), or KL(s, m)
    second_maximum = Line(6)
    second_log_sum = Line(7)


class ShardPairTable(Table):
    """Of some of the classes of two rows. Its lines lie within a `PairTable`'s."""

    forward_gap = Line(2)  # the mean under `t` of the first's distance less the second's
    first_maximum = Line(3)
    first_log_sum = Line(4)
    reverse_gap = Line(5)  # the mean under `s` of the second's distance less the first's
    second_maximum = Line(6)
    second_log_sum = Line(7)


class SoftmaxTable(Table):
    """Of `q = exp(lq)`, with `lq = (capped scores - maximum) * scale - log_sum`.

    A row of nothing but -inf has a finite `maximum`, and a `log_sum` of -inf.
    """

    maximum = Line(0)
    log_sum = Line(1)
    entropy = Line(2)


class ExtraGradientTable(Table):
    """Of a further part of a gradient, `exp(lq) * (k + tilt * lq)`, with `lq` as in `SoftmaxTable`.

    It is with respect to the capped scores, so `k` and `tilt` include the scale. It is 0 where `exp(lq)` is 0.
    """

    maximum = Line(0)
    log_sum = Line(1)
    k = Line(2)
    tilt = Line(3)
