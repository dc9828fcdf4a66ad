"""What the forward pass learns about each position. With the scores, it is all that the backward pass needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.kernels.interface import RowStatistics
from xentw.kernels.tables import Line, LossTable, RowTable

Rows = slice | Tensor  # some of a call's positions

OPTIONAL_NAMES = ("term", "per_entry", "entropy", "sample_classes", "sample_values")
BUFFER_NAMES = ("rows", "checked_target", "prediction", "second_rows", *OPTIONAL_NAMES)


class ComparisonTable(LossTable):
    """The lines that the table of every comparison begins with. `loss` is the whole loss."""

    divergence = Line(1)  # weighted, but without `alpha`


@dataclass(kw_only=True)
class Statistics:
    """In every tensor the positions come last."""

    rows: RowStatistics
    second_rows: RowTable | None = None  # of R-Drop
    term: Tensor | None = None  # the buffer of the objective's own table
    per_entry: Tensor | None = None  # the objective's number for each chosen class, or each of a TopK's
    entropy: Tensor | None = None
    sample_classes: Tensor | None = None  # where a sampled gradient of the logits is not 0
    sample_values: Tensor | None = None

    def losses(self) -> LossTable:
        """The table of the whole loss."""
        return self.rows.table if self.term is None else ComparisonTable(self.term)

    def buffers(self) -> dict[str, Tensor]:
        """Those that are present, by their BUFFER_NAMES."""
        found = {
            "rows": self.rows.table.buffer,
            "checked_target": self.rows.checked_target,
            "prediction": self.rows.prediction,
            "second_rows": None if self.second_rows is None else self.second_rows.buffer,
            **{name: getattr(self, name) for name in OPTIONAL_NAMES},
        }
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    @staticmethod
    def from_buffers(buffers: Mapping[str, Tensor]) -> "Statistics":
        rows = RowStatistics(
            table=RowTable(buffers["rows"]),
            checked_target=buffers["checked_target"],
            prediction=buffers.get("prediction"),
        )
        second_rows = RowTable(buffers["second_rows"]) if "second_rows" in buffers else None
        return Statistics(rows=rows, second_rows=second_rows, **{name: buffers.get(name) for name in OPTIONAL_NAMES})

    def select(self, rows: Rows | None) -> "Statistics":
        if rows is None:
            return self
        return Statistics.from_buffers({name: part[..., rows].contiguous() for name, part in self.buffers().items()})


def joined(parts: Sequence[Statistics]) -> Statistics:
    """One after another."""
    if len(parts) == 1:
        return parts[0]
    buffers = [part.buffers() for part in parts]
    return Statistics.from_buffers({name: torch.cat([part[name] for part in buffers], -1) for name in buffers[0]})


def among_ignored(statistics: Statistics, kept: Tensor, total: int, classes: int) -> Statistics:
    """Of `total` positions, from the statistics of those numbered `kept`."""
    whole = {}
    for name, part in statistics.buffers().items():
        blank = part.new_full((*part.shape[:-1], total), classes if name == "checked_target" else 0)
        whole[name] = blank.index_copy_(-1, kept, part)
    return Statistics.from_buffers(whole)
