"""Blocks of whole rows, one after another in the same buffers."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import Block
from xentw.engine.projection.kept_rows import KeptRows
from xentw.engine.projection.sides import Side, ensemble_scores, new_buffer, scores_of, some_rows, with_head_in
from xentw.engine.sources import Ensemble, Projection, Source, count_classes
from xentw.engine.statistics import Rows
from xentw.kernels.interface import Gradients


@dataclass(kw_only=True)
class Chunk:
    block: Block
    rows: Rows
    pieces: list[Source]  # what each side's scores were made from, in their dtype
    buffers: list[Tensor | None]  # in which they lie


def chunks_of(call: Call, sides: list[Side], kept: KeptRows, step: int, *, blank_ignored: bool) -> Iterator[Chunk]:
    """`blank_ignored` is for a caller that makes the weight's gradient from the pieces."""
    device = call.target.device
    buffers = [
        new_buffer(min(step, kept.count()), count_classes(side.source), side.dtype, device)
        if side.needs_buffer()
        else None
        for side in sides
    ]
    sources = _with_heads_in_their_dtypes(call, sides)
    for rows in kept.chunks(step):
        pieces: list[Source] = []
        for side, source in zip(sides, sources, strict=True):
            if isinstance(source, Ensemble):
                pieces.append(ensemble_scores(source, rows, side.pair_temperature))
                continue
            trains_a_weight = side.wanted.weight or (call.shares_head and call.wanted.weight)
            blanked = kept.ignored_among(rows) if blank_ignored and trains_a_weight else None
            pieces.append(some_rows(source, rows, side.dtype, blanked))
        scores = [scores_of(piece, buffer) for piece, buffer in zip(pieces, buffers, strict=True)]
        yield Chunk(block=block_of(scores, rows), rows=rows, pieces=pieces, buffers=buffers)
        pieces.clear()  # The caller still holds the chunk while the next one is made.


def block_of(scores: list[Tensor], rows: Rows | None, first_class: int = 0) -> Block:
    first, *others = scores
    return Block(first=first, second=others[0] if others else None, rows=rows, first_class=first_class, is_ours=True)


def by_side(gradients: Gradients) -> list[Tensor]:
    """A teacher's side has none."""
    return [gradients.first] if gradients.second is None else [gradients.first, gradients.second]


def _with_heads_in_their_dtypes(call: Call, sides: list[Side]) -> list[Source | Ensemble]:
    sources: list[Source | Ensemble] = []
    for side in sides:
        if isinstance(side.source, Ensemble):
            sources.append(side.source)
        elif call.shares_head and sources:  # one copy under autocast, not two
            (head,) = sources
            assert isinstance(head, Projection)
            assert isinstance(side.source, Projection)
            sources.append(Projection(side.source.hidden, head.weight, head.bias))
        else:
            sources.append(with_head_in(side.source, side.dtype))
    return sources
