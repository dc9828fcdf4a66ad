"""How a call's DTensors lie on their mesh, and each rank's piece of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from xentw.engine.call import ClassShard
from xentw.engine.sharded.collectives import GradientSummed, Groups
from xentw.engine.sources import Projection, Source

Cuts = list[int | None]  # for each dimension of the mesh, the axis of a tensor that it cuts


class Span(NamedTuple):
    start: int
    length: int


class Layout:
    """Each dimension of the mesh cuts the classes, cuts one axis of the positions, or holds copies."""

    def __init__(self, mesh: DeviceMesh, source: Source, shape: torch.Size, axis: int, *, whole_rows: bool) -> None:
        self.mesh = mesh
        self.axis = axis  # of the classes
        self.classes = shape[axis]
        self.positions = shape[:axis] + shape[axis + 1 :]
        self.of_scores: Cuts = [_cut_of_scores(source, dimension, axis) for dimension in range(mesh.ndim)]
        if whole_rows:
            self.of_scores = [None if cut == axis else cut for cut in self.of_scores]
        self.of_positions: Cuts = [_without_axis(cut, axis) for cut in self.of_scores]
        self.class_groups = self._groups([cut == axis for cut in self.of_scores])
        self.row_groups = self._groups([cut is not None for cut in self.of_positions])
        self.copy_groups = self._groups([cut is None for cut in self.of_scores])
        self.misfit: ValueError | None = None  # a piece that was not of the shape that its DTensor promises

    def shard(self) -> ClassShard:
        classes, axis = self.classes, self.axis
        return ClassShard(
            groups=self.class_groups,
            first=self._span(classes, self.of_scores, axis).start,
            all_classes=classes,
            widest=self._span(classes, self.of_scores, axis, [0] * self.mesh.ndim).length,
        )

    def local_shape(self, shape: Sequence[int], cuts: Cuts) -> list[int]:
        return [self._span(length, cuts, axis).length for axis, length in enumerate(shape)]

    def is_in_place(self, tensor: object) -> bool:
        """Whether it is a DTensor of one number a position, cut as the positions are."""
        if not isinstance(tensor, DTensor):
            return False
        return tensor.shape == self.positions and list(tensor.placements) == _placements(self.of_positions)

    def piece(self, tensor: Tensor, cuts: Cuts, shared_with: Groups = ()) -> Tensor:
        """This rank's piece. A plain tensor is whole on every rank. The gradient is summed over `shared_with`."""
        shape, placements = self.local_shape(tensor.shape, cuts), _placements(cuts)
        if isinstance(tensor, DTensor):
            spread = tensor
        else:
            spread = DTensor.from_local(tensor, self.mesh, self._copies(), run_check=False)
        if spread.device_mesh != self.mesh:
            raise ValueError(
                f"expected one mesh, not {self.mesh} and {spread.device_mesh}. Under FSDP2, compute the loss inside "
                "the head's forward, where its weight is unsharded"
            )
        if list(spread.placements) != placements:
            spread = spread.redistribute(placements=placements)
        local = spread.to_local()
        if hasattr(local, "wait"):
            local = _Arrived.apply(local)
        if list(local.shape) != shape:
            self.misfit = ValueError(f"this rank's shard has shape {tuple(local.shape)}, but its DTensor says {shape}")
            local = local.sum() + local.new_zeros(shape)
        return GradientSummed.apply(local, shared_with) if shared_with and local.requires_grad else local

    def local_source(self, source: Source) -> Source:
        if not isinstance(source, Projection):
            return self.piece(source, self.of_scores)
        of_weight: Cuts = [0 if cut == self.axis else None for cut in self.of_scores]
        weight = self.piece(source.weight, of_weight, self.row_groups)
        bias = None if source.bias is None else self.piece(source.bias, of_weight, self.row_groups)
        return Projection(self.piece(source.hidden, self.of_positions, self.class_groups), weight, bias)

    def by_position(self, local: Tensor) -> DTensor:
        shape = self.positions
        strides = torch.empty(shape, device="meta").stride()
        placements = _placements(self.of_positions)
        return DTensor.from_local(local, self.mesh, placements, run_check=False, shape=shape, stride=strides)

    def replicated(self, tensor: Tensor) -> DTensor:
        if isinstance(tensor, DTensor):
            return tensor.redistribute(placements=self._copies())
        return DTensor.from_local(tensor, self.mesh, self._copies(), run_check=False)

    def _copies(self) -> list[Placement]:
        return [Replicate() for _ in range(self.mesh.ndim)]

    def _groups(self, chosen: list[bool]) -> list[ProcessGroup]:
        return [self.mesh.get_group(at) for at, is_chosen in enumerate(chosen) if is_chosen and self.mesh.size(at) > 1]

    def _span(self, length: int, cuts: Cuts, axis: int, coordinate: Sequence[int] | None = None) -> Span:
        """A rank's piece of an axis, as `torch.chunk` cuts it. By default it is this rank's."""
        start = 0
        for dimension, place in enumerate(coordinate or self.mesh.get_coordinate() or ()):
            if cuts[dimension] == axis:
                step = -(-length // self.mesh.size(dimension))
                start += min(length, place * step)
                length = max(0, min(step, length - place * step))
        return Span(start=start, length=length)


class _Arrived(torch.autograd.Function):
    """A tensor that a collective may still be filling. Its own `wait` would cut it off from its gradient."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.wait().detach()  # type: ignore[attr-defined]

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient


def _cut_of_scores(source: Source, dimension: int, class_axis: int) -> int | None:
    if not isinstance(source, Projection):
        return _cut(source, dimension)
    if _cut(source.weight, dimension) == 0:
        return class_axis
    cut = _cut(source.hidden, dimension)
    return None if cut == class_axis else cut  # hidden states that are cut along their width are gathered


def _without_axis(cut: int | None, axis: int) -> int | None:
    if cut is None or cut == axis:
        return None
    return cut - 1 if cut > axis else cut


def _cut(tensor: Tensor, dimension: int) -> int | None:
    """Not a subclass: FSDP2's strided shards hold their rows in another order, and are gathered."""
    placement = tensor.placements[dimension] if isinstance(tensor, DTensor) else None
    return placement.dim % tensor.dim() if type(placement) is Shard else None


def _placements(cuts: Cuts) -> list[Placement]:
    return [Replicate() if cut is None else Shard(cut) for cut in cuts]
