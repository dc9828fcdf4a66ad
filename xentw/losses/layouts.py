"""How a call's DTensors lie on their mesh, and each rank's piece of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Along

from xentw.losses.inputs import Projection
from xentw.losses.shards import Shard


class Layout:
    """Each dimension of the mesh cuts the classes, cuts one axis of the positions, or holds copies."""

    def __init__(self, mesh: Any, source: Tensor | Projection, rank: int, axis: int, whole_rows: bool) -> None:
        self.mesh, self.axis = mesh, axis
        self.cuts: list[int | None] = []  # for each dimension, the axis of the scores that it cuts
        for dimension in range(mesh.ndim):
            if isinstance(source, Projection):
                cut = _cut(source.hidden, dimension)
                cut = rank - 1 if _cut(source.weight, dimension) == 0 else None if cut == rank - 1 else cut
            else:
                cut = _cut(source, dimension)
            self.cuts.append(None if whole_rows and cut == axis else cut)
        self.of_positions = [None if cut in (None, axis) else cut - (cut > axis) for cut in self.cuts]
        self.class_groups = self.groups([cut == axis for cut in self.cuts])
        self.row_groups = self.groups([cut is not None for cut in self.of_positions])
        self.copy_groups = self.groups([cut is None for cut in self.cuts])
        self.misfit: ValueError | None = None

    def groups(self, chosen: list[bool]) -> list[Any]:
        return [self.mesh.get_group(at) for at, is_chosen in enumerate(chosen) if is_chosen and self.mesh.size(at) > 1]

    def span(self, length: int, cuts: list[int | None], axis: int, coordinate: Any = None) -> tuple[int, int]:
        """Where this rank's piece of an axis starts, and its length, as `torch.chunk` cuts it."""
        start = 0
        for dimension, place in enumerate(coordinate or self.mesh.get_coordinate()):
            if cuts[dimension] == axis:
                step = -(-length // self.mesh.size(dimension))
                start, length = start + min(length, place * step), max(0, min(step, length - place * step))
        return start, length

    def shard(self, classes: int) -> Shard:
        widest = self.span(classes, self.cuts, self.axis, [0] * self.mesh.ndim)[1]
        return Shard(self.class_groups, self.span(classes, self.cuts, self.axis)[0], classes, widest)

    def local_shape(self, shape: Any, cuts: list[int | None]) -> list[int]:
        return [self.span(length, cuts, axis)[1] for axis, length in enumerate(shape)]

    def is_in_place(self, tensor: Any, positions: torch.Size) -> bool:
        """Whether it is a DTensor of one number a position, cut as the positions are."""
        wanted = (positions, _placements(self.of_positions))
        return isinstance(tensor, DTensor) and (tensor.shape, list(tensor.placements)) == wanted

    def piece(self, tensor: Any, cuts: list[int | None], shared_with: Any = ()) -> Any:
        """This rank's piece. A plain tensor is whole on every rank. The gradient is summed over `shared_with`."""
        if tensor is None:
            return None
        shape, placements = self.local_shape(tensor.shape, cuts), _placements(cuts)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, _placements([None] * len(cuts)), run_check=False)
        elif tensor.device_mesh != self.mesh:
            raise ValueError(
                f"expected one mesh, not {self.mesh} and {tensor.device_mesh}. Under FSDP2, compute the loss inside "
                "the head's forward, where its weight is unsharded"
            )
        local = (
            tensor if list(tensor.placements) == placements else tensor.redistribute(placements=placements)
        ).to_local()
        local = _Arrived.apply(local) if hasattr(local, "wait") else local
        if list(local.shape) != shape:
            self.misfit = ValueError(f"this rank's shard has shape {tuple(local.shape)}, but its DTensor says {shape}")
            local = local.sum() + local.new_zeros(shape)
        return _GradientSummed.apply(local, shared_with) if shared_with and local.requires_grad else local

    def local_source(self, source: Tensor | Projection) -> Tensor | Projection:
        if not isinstance(source, Projection):
            return self.piece(source, self.cuts)
        of_weight = [0 if cut == self.axis else None for cut in self.cuts]
        weight, bias = (self.piece(tensor, of_weight, self.row_groups) for tensor in (source.weight, source.bias))
        return Projection(self.piece(source.hidden, self.of_positions, self.class_groups), weight, bias)

    def by_position(self, local: Tensor, shape: Any) -> DTensor:
        strides = torch.empty(shape, device="meta").stride()
        placements = _placements(self.of_positions)
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
        )

    def replicated(self, tensor: Tensor) -> DTensor:
        placements = _placements([None] * self.mesh.ndim)
        if isinstance(tensor, DTensor):
            return tensor.redistribute(placements=placements)
        return DTensor.from_local(tensor, self.mesh, placements, run_check=False)


def summed(tensor: Tensor, groups: list[Any]) -> Tensor:
    """The sum over ranks, with no gradient."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total


class Summed(torch.autograd.Function):
    """The sum over ranks. Each then goes on with its own copy of it, so the gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: list[Any]) -> Tensor:
        return summed(tensor, groups)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[0], None


class _Arrived(torch.autograd.Function):
    """A tensor that a collective may still be filling. Its own `wait` would cut it off from its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return tensor.wait().detach()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Tensor:
        return gradient[0]


class _GradientSummed(torch.autograd.Function):
    """A tensor that several ranks hold, and of whose gradient each computes a part."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: list[Any]) -> Tensor:
        ctx.groups = groups
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient[0], ctx.groups), None


def _cut(tensor: Tensor, dimension: int) -> int | None:
    """Not a subclass: FSDP2's strided shards hold their rows in another order, and are gathered."""
    placement = tensor.placements[dimension] if isinstance(tensor, DTensor) else None
    return placement.dim % tensor.dim() if type(placement) is Along else None


def _placements(cuts: list[int | None]) -> list[Any]:
    return [Replicate() if cut is None else Along(cut) for cut in cuts]
