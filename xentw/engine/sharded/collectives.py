"""Sums and gathers over several process groups, with and without a gradient."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Groups = Sequence[ProcessGroup]


class _HoldsGroups(Protocol):
    groups: Groups


def gathered(tensor: Tensor, groups: Groups) -> Tensor:
    """Every rank's `tensor`, stacked."""
    stacked = tensor[None].contiguous()
    for group in groups:
        parts = stacked.new_empty((dist.get_world_size(group) * len(stacked), *tensor.shape))
        dist.all_gather(list(parts.split(len(stacked))), stacked, group)
        stacked = parts
    return stacked


def summed(tensor: Tensor, groups: Groups) -> Tensor:
    """The sum over ranks, with no gradient."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total


class Summed(torch.autograd.Function):
    """The sum over ranks. Each then goes on with its own copy of it, so the gradient passes as it is."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor, groups: Groups) -> Tensor:
        return summed(tensor, groups)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class GradientSummed(torch.autograd.Function):
    """A tensor that several ranks hold, and of whose gradient each computes a part."""

    @staticmethod
    def forward(ctx: _HoldsGroups, tensor: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: _HoldsGroups, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.groups), None
