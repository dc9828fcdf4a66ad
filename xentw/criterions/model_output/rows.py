"""Rearranging the positions of scores, whether they are logits or a projection."""

import dataclasses

from torch import Tensor

from xentw import Projection
from xentw.engine.sources import Source


def with_rows(scores: Source, rows: Tensor) -> Source:
    """`scores` with `rows` in place of `rows_of(scores)`."""
    return dataclasses.replace(scores, hidden=rows) if isinstance(scores, Projection) else rows
