"""A few classes of each row, singled out: reading their scores, and writing their gradient over a dense one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.kernels.arithmetic import capped, class_mass
from xentw.kernels.interface import RowFormula, RowStatistics


@dataclass(kw_only=True)
class Entries:
    """Positions x K. Equal columns within a row must be given equal values."""

    columns: Tensor  # all within the block
    present: Tensor  # False for padding, and for a class that lies in another block

    @staticmethod
    def within(classes: Tensor, present: Tensor, first_class: int, count: int) -> "Entries":
        """Those of `classes` that lie among the `count` from `first_class` on."""
        columns = classes - first_class
        return Entries(columns=columns.clamp(0, count - 1), present=present & (columns >= 0) & (columns < count))

    def read(self, scores: Tensor) -> Tensor:
        return scores.gather(1, self.columns)

    def write(self, block: Tensor, values: Tensor) -> None:
        """In static shapes: an absent entry repeats a present one of its row, or else writes what is there."""
        donor = self.present.to(torch.int32).argmax(1, keepdim=True)
        columns = torch.where(self.present, self.columns, self.columns.gather(1, donor))
        values = torch.where(self.present, values, values.gather(1, donor)).to(block.dtype)
        values = torch.where(self.present.any(1, keepdim=True), values, block.gather(1, columns))
        block.scatter_(1, columns, values)


def log_probs_at(scores: Tensor, maximum: Tensor, log_sum: Tensor, softcap: float, scale: float) -> Tensor:
    """Of entries' scores, from their rows' statistics."""
    return (capped(scores.to(maximum.dtype), softcap) - maximum[:, None]) * scale - log_sum[:, None]


def row_gradient_at(scores: Tensor, columns: Tensor, classes: int, rows: RowStatistics, formula: RowFormula) -> Tensor:
    """What a kernel would write there, before the cap's slope and before rounding."""
    table = rows.table
    gradient = torch.where(columns == rows.checked_target[:, None], -table.a[:, None], 0)
    if formula.normalize:
        probs = log_probs_at(scores, table.maximum, table.log_sum, formula.softcap, formula.scale).exp()
        gradient = gradient + table.k[:, None] * probs
    if formula.share:
        gradient = gradient - table.b[:, None] * class_mass(formula, classes, table.b)[columns]
    return gradient * formula.scale
