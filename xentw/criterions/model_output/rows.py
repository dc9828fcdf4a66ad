"""What the criterions of two distributions share."""

import dataclasses

from torch import Tensor

from xentw import Projection

Scores = Tensor | Projection


def rows_of(scores: Scores) -> Tensor:
    """The tensor that has one row a position."""
    return scores.hidden if isinstance(scores, Projection) else scores


def with_rows(scores: Scores, rows: Tensor) -> Scores:
    return dataclasses.replace(scores, hidden=rows) if isinstance(scores, Projection) else rows
