"""A call's sources as the plans see them, and how a block of their scores is made."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw._compat.torch import in_memory
from xentw.engine.call import Call, Sources, Wanted
from xentw.engine.projection.products import project
from xentw.engine.sources import Ensemble, Projection, Source, mixed_logits
from xentw.engine.statistics import Rows
from xentw.kernels.memory import allocate

_ALIGNMENT = 64  # classes: the rows of a buffer start on 128 bytes or more
_MIXING_COPIES = 4  # of a chunk in float32, while an ensemble's members are mixed


@dataclass(kw_only=True)
class Side:
    source: Source | Ensemble  # with one axis of positions
    dtype: torch.dtype  # of its scores
    wanted: Wanted
    is_overwritten: bool  # the objective writes a gradient over its scores
    rows_shape: torch.Size  # of the hidden states or the logits, as the caller has them
    pair_temperature: float = 1.0

    def needs_buffer(self) -> bool:
        """A teacher's logits are read where they are."""
        return self.is_overwritten or isinstance(self.source, Projection)

    def bytes_a_score(self) -> int:
        if isinstance(self.source, Ensemble):
            return _MIXING_COPIES * self.dtype.itemsize
        return self.dtype.itemsize if self.needs_buffer() else 0


def sides_of(call: Call, sources: Sources) -> list[Side]:
    """The first source, and the second if there is one."""
    sides = [_side(sources.first, call.dtype, call.wanted, is_overwritten=True)]
    if sources.second is not None:
        assert call.comparison is not None
        assert call.second_dtype is not None
        second = _side(sources.second, call.second_dtype, call.second_wanted, is_overwritten=call.comparison.symmetric)
        second.pair_temperature = call.comparison.pair_temperature
        sides.append(second)
    return sides


def _side(source: Source | Ensemble, dtype: torch.dtype, wanted: Wanted, *, is_overwritten: bool) -> Side:
    if isinstance(source, Ensemble):
        flat: Source | Ensemble = Ensemble([with_flat_rows(member) for member in source.members])
        shape = torch.Size()
    else:
        flat = with_flat_rows(source)
        shape = source.hidden.shape if isinstance(source, Projection) else source.shape
    return Side(source=flat, dtype=dtype, wanted=wanted, is_overwritten=is_overwritten, rows_shape=shape)


def with_flat_rows(source: Source) -> Source:
    rows = source.hidden if isinstance(source, Projection) else source
    rows = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    return Projection(rows, source.weight, source.bias) if isinstance(source, Projection) else rows


def with_head_in(source: Source, dtype: torch.dtype) -> Source:
    """Under autocast, this copies the weight."""
    if not isinstance(source, Projection):
        return source
    return Projection(source.hidden, source.weight.to(dtype), None if source.bias is None else source.bias.to(dtype))


def some_rows(source: Source, rows: Rows | None, dtype: torch.dtype, blanked: Tensor | None = None) -> Source:
    """Hidden states are 0 where `blanked`, since a NaN there would reach the weight's gradient through 0 * NaN."""
    if not isinstance(source, Projection):
        return source if rows is None else source[rows]
    hidden = (source.hidden if rows is None else source.hidden[rows]).to(dtype)
    if blanked is not None:
        hidden = hidden.masked_fill(blanked[:, None], 0)
    return Projection(hidden, source.weight, source.bias)


def new_buffer(rows: int, classes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for that many scores. Its rows are longer, so that an odd number of classes leaves them aligned."""
    if device.type == "cpu":  # an odd number of cache lines: rows a power of two apart evict each other
        cache_lines = -(-classes // 16) | 1
        length = cache_lines * 16
    else:
        length = -(-classes // _ALIGNMENT) * _ALIGNMENT
    return allocate((rows, classes if device.type == "xla" else length), dtype, device)


def scores_of(piece: Source, buffer: Tensor | None) -> Tensor:
    """The scores of a source that is in its dtype. Without a buffer, it must be logits."""
    if buffer is None:
        assert isinstance(piece, Tensor)
        return in_memory(piece if piece.stride(-1) == 1 else piece.clone(memory_format=torch.contiguous_format))
    if not isinstance(piece, Projection):
        return buffer[: piece.shape[0], : piece.shape[1]].copy_(piece)
    out = buffer[: piece.hidden.shape[0], : piece.weight.shape[0]]
    project(piece, out)
    return out


def ensemble_scores(ensemble: Ensemble, rows: Rows | None, temperature: float) -> Tensor:
    members = []
    for member in ensemble.members:
        dtype = member.hidden.dtype if isinstance(member, Projection) else member.dtype
        members.append(some_rows(member, rows, dtype))
    return mixed_logits(Ensemble(members), temperature)
