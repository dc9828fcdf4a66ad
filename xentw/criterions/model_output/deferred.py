"""Logits that have not been computed: a tensor that computes itself when something needs its values.

It has the logits' shape and dtype, and their place in the autograd graph. So any code gets the result and the gradient
that it would get from real logits, whether it is Python, TorchScript or a custom autograd function. A view that only
rearranges the positions needs no values, and is deferred too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import Projection
from xentw.criterions.refusing import Refusal


@dataclass(eq=False, kw_only=True)
class _Product:
    """What deferred logits share with their views."""

    projection: Projection
    dtype: torch.dtype
    tracks_gradient: bool
    values: Tensor | None = None
    first_use: str | None = None  # the operation that needed the values

    def computed(self, use: str) -> Tensor:
        if self.values is None:
            self.first_use = use
            hidden, weight, bias = self.projection.hidden, self.projection.weight, self.projection.bias
            with torch.no_grad():
                bias = None if bias is None else bias.to(self.dtype)
                self.values = F.linear(hidden.to(self.dtype), weight.to(self.dtype), bias).contiguous()
        return self.values


class DeferredLogits(Tensor):
    """Stands for `F.linear(hidden, weight, bias)`, or for a view of it. `defer` makes one."""

    product: _Product

    @staticmethod
    def __new__(cls: Any, product: _Product, layout: Tensor) -> "DeferredLogits":
        logits = Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            strides=layout.stride(),
            storage_offset=layout.storage_offset(),
            dtype=product.dtype,
            device=product.projection.hidden.device,
        )
        logits.product = product
        # It has no memory. A C++ extension that asks for that gets an error, and not a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(logits)
        return logits

    def scores(self) -> Tensor | Projection:
        """A `Projection` while no one has needed the values, and from then on an ordinary tensor."""
        if self.product.values is not None:
            return self.view_as(self)
        whole = self.product.projection
        *positions, classes = self.shape
        if self.is_contiguous() and self.numel() == whole.hidden.shape[:-1].numel() * classes:
            if whole.hidden.shape[:-1] == self.shape[:-1]:
                return whole
            return Projection(whole.hidden.reshape(*positions, whole.hidden.shape[-1]), whole.weight, whole.bias)
        rows = whole.hidden.flatten(0, -2)
        steps = [stride // classes for stride in self.stride()[:-1]]
        indices = torch.arange(len(rows), device=rows.device)
        chosen = indices.as_strided(positions, steps, self.storage_offset() // classes)
        return Projection(rows[chosen], whole.weight, whole.bias)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Whoever asks may add a hook, which a fused loss would pass by."""
        self.product.computed("a backward hook")
        return super().grad_fn

    def data_ptr(self) -> int:
        return self._real("data_ptr").data_ptr()

    def tolist(self) -> list[Any]:
        return self._real("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self._real("numpy")).numpy(force=force)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if torch.Tag.inplace_view in func.tags:
            raise Refusal(f"the logits are reshaped in place, by {name}, so train with --fuse-projection off")
        if func.is_view and isinstance(args[0], cls) and name != "detach":
            view = args[0]._deferred_view(func, args[1:], kwargs)
            if view is not None:
                return view

        def real(value: object) -> object:
            if isinstance(value, list | tuple):
                return [real(item) for item in value]
            return value._real(name) if isinstance(value, DeferredLogits) else value

        return func(*map(real, args), **{key: real(value) for key, value in kwargs.items()})

    def _real(self, use: str) -> Tensor:
        return self.product.computed(use).as_strided(self.shape, self.stride(), self.storage_offset())

    def _deferred_view(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "DeferredLogits | None":
        """The view, if it is of whole rows. A custom autograd function, which runs without gradients, gets none."""
        product = self.product
        if product.values is not None or torch.is_grad_enabled() != product.tracks_gradient:
            return None
        layout = _layout_of(product).as_strided(self.shape, self.stride(), self.storage_offset())
        view = func(layout, *args, **kwargs)
        classes = self.shape[-1]
        if not isinstance(view, Tensor) or view.dtype != self.dtype or view.shape[-1:] != (classes,):
            return None
        steps = [stride for size, stride in zip(view.shape[:-1], view.stride(), strict=False) if size > 1]
        if view.stride(-1) != 1 or any(step % classes for step in (*steps, view.storage_offset())):
            return None
        return DeferredLogits(product, view)


def defer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
    """`F.linear(hidden, weight, bias)`, to be computed later or never."""
    # Views, since quantisation noise swaps a weight's data, and DDP's search for parameters follows graph edges.
    weight = weight.view_as(weight)
    bias = None if bias is None else bias.view_as(bias)
    product = _Product(
        projection=Projection(hidden, weight, bias),
        dtype=autocast_dtype(hidden.device) or hidden.dtype,
        tracks_gradient=torch.is_grad_enabled(),
    )
    return _DeferredLinear.apply(product, hidden, weight, bias)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _layout_of(product: _Product) -> Tensor:
    shape = (*product.projection.hidden.shape[:-1], len(product.projection.weight))
    return torch.empty(shape, dtype=product.dtype, device="meta")


class _DeferredLinear(torch.autograd.Function):
    """Its backward pass runs only if something other than a fused loss has used the logits."""

    @staticmethod
    def forward(ctx: Any, product: _Product, *_: Tensor | None) -> DeferredLogits:
        ctx.projection = product.projection  # and not the product, whose values may be freed before the backward pass
        ctx.set_materialize_grads(False)
        return DeferredLogits(product, _layout_of(product))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        hidden, weight = ctx.projection.hidden, ctx.projection.weight
        _, needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        of_hidden = gradient @ weight.to(gradient.dtype) if needs_hidden else None
        of_weight = rows.t() @ hidden.flatten(0, -2).to(gradient.dtype) if needs_weight else None
        return None, of_hidden, of_weight, rows.sum(0) if needs_bias else None
