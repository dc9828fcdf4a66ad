"""Which positions are projected: all of them, or only those that are not ignored."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call, Sources
from xentw.engine.route import Route
from xentw.engine.sharded.collectives import summed
from xentw.engine.sources import Projection, tensors_of
from xentw.engine.statistics import Rows

# A wait leaves a GPU idle for some tens of microseconds, in which it would do about this many operations.
WORTH_A_WAIT = 10**11


@dataclass(kw_only=True)
class KeptRows:
    total: int
    index: Tensor | None = None  # the positions that are projected; None for all
    ignored: Tensor | None = None  # a mask of those that are projected although they are ignored, if there may be any

    def count(self) -> int:
        return self.total if self.index is None else len(self.index)

    def chunks(self, step: int) -> Iterator[Rows]:
        """At least one, which may be empty."""
        for start in range(0, max(self.count(), 1), step):
            span = slice(start, start + step)
            yield span if self.index is None else self.index[span]

    def ignored_among(self, rows: Rows | None) -> Tensor | None:
        return self.ignored if self.ignored is None or rows is None else self.ignored[rows]


def find_kept_rows(call: Call, sources: Sources, route: Route, ignored: Tensor | None) -> KeptRows:
    """`ignored` is a mask, or None if the call ignores nothing."""
    total, shard = len(call.target), call.spread_classes()
    is_free = route.may_read_values or (route.backend == "lean" and call.target.is_cpu and shard is None)
    if not is_free and not (route.may_wait and _operations(call, sources) > WORTH_A_WAIT):
        return KeptRows(total=total, ignored=ignored)
    if shard is None and ignored is None:
        return KeptRows(total=total)

    kept = torch.ones_like(call.target, dtype=torch.bool) if ignored is None else ~ignored
    if shard is not None:  # Ranks must make the same chunks, even if by a fault their targets differ.
        kept = summed(kept.to(torch.int32), shard.groups)
    index = kept.nonzero().squeeze(1)
    return KeptRows(total=total, index=None if len(index) == total else index)


def _operations(call: Call, sources: Sources) -> int:
    """The same on every rank that has a shard of these rows."""
    width = 0
    for source in (sources.first, sources.second):
        if source is not None and not isinstance(source, Tensor):
            width += source.hidden.shape[-1] if isinstance(source, Projection) else tensors_of(source)[0].shape[-1]
    classes = call.classes if call.shard is None else call.shard.widest
    matmuls = 3 if call.wants_gradients() else 1
    return 2 * matmuls * len(call.target) * classes * width
