"""A stand-in for a head's logits, which follows what the model does to them without computing them.

It is no tensor, so code that goes round `__torch_function__` fails on it, and never reads made-up numbers.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xentw import Projection
from xentw.transformers.labels import LOSSES, TrackedLabels, map_arguments, untracked

PLAIN_TENSORS = (Tensor, nn.Parameter)


class HeadCall:
    """One call of a linear head and the steps after it, which are run for real once anything needs the logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        kind = hidden.device.type
        self.lowered = torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(kind) if self.lowered else weight.dtype
        self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), self.lowered)
        self.steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self.values: list[Tensor] = []
        self.needed_by: str | None = None
        self.unsound: str | None = None  # why the stand-in may have changed the model's result
        self._state = self._current_state()

    def _current_state(self) -> tuple[bool, int]:
        return torch.is_grad_enabled(), 0 if self.hidden.is_inference() else self.hidden._version

    def is_pending(self) -> bool:
        # Gradients are off inside an autograd.Function, which would take the stand-in for a constant.
        if self._current_state() != self._state:
            self.unsound = "the model uses the logits outside autograd, or changes the head's input in place"
        return not self.values and self.unsound is None

    def value(self, index: int, needed_by: str) -> Tensor:
        self.is_pending()
        if not self.values:  # All at once, so that a later change in place reaches only what it would have reached.
            self.needed_by = needed_by
            with self.autocast():
                self.values.append(F.linear(self.hidden, self.weight, self.bias))
            for parent, step in self.steps:
                self.values.append(step(self.values[parent]))
        return self.values[index]


@dataclass(frozen=True)
class _Form:
    """Stands for `z = scale * linear(hidden, weight, bias)`, or for `cap * tanh(z)`."""

    hidden: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class DeferredLogits:
    def __init__(self, call: HeadCall, form: _Form | None = None, position: int = 0) -> None:
        self._call, self._position = call, position
        self._form = form or _Form(call.hidden, call.bias, call.dtype)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOSSES and isinstance(args[1], TrackedLabels):
            return NotImplemented  # The labels answer.
        return _dispatch(getattr(func, "__name__", "").replace("__", ""), func, *args, **(kwargs or {}))

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _attribute(self, name)


def head_call(logits: DeferredLogits) -> HeadCall:
    return logits._call


def computed(logits: Any, needed_by: str) -> Any:
    return logits._call.value(logits._position, needed_by) if isinstance(logits, DeferredLogits) else logits


def as_projection(logits: DeferredLogits, may_cap: bool) -> tuple[Projection | Tensor, float | None]:
    """A projection and the cap that follows it; or, where those would not be the same, the logits and no cap."""
    form = logits._form
    if not logits._call.is_pending() or form.hidden.dim() != 2:
        return computed(logits, "a cross entropy whose classes are not on the last axis"), None
    if form.cap is not None and not may_cap:
        return computed(logits, "a cap that the loss cannot take over"), None
    hidden, bias, scale = form.hidden, form.bias, form.scale * (form.cap or 1.0)
    if not math.isclose(scale, 1.0, rel_tol=1e-12):
        hidden, bias = hidden * scale, None if bias is None else bias * scale
    return Projection(hidden, logits._call.weight, bias), form.cap


def _outline(logits: DeferredLogits) -> Tensor:
    """A tensor of the logits' shape, dtype and device, which holds one number."""
    form = logits._form
    return form.hidden.new_empty((), dtype=form.dtype).expand(*form.hidden.shape[:-1], len(logits._call.weight))


def _attribute(logits: DeferredLogits, name: str) -> Any:
    facts = "device dim dtype is_cpu is_cuda is_floating_point ndim numel shape size".split()
    if name in facts and not logits._call.values:
        return getattr(_outline(logits), name)
    if callable(getattr(Tensor, name)):
        return partial(_dispatch, name, getattr(Tensor, name), logits)
    return getattr(computed(logits, name), name)


@torch.compiler.disable
def _dispatch(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = untracked(args), untracked(kwargs)
    ordered = args[::-1] if name in _COMMUTING and not isinstance(args[0], DeferredLogits) else args
    logits = ordered[0] if ordered else None
    if name in _RULES and isinstance(logits, DeferredLogits) and logits._call.is_pending():
        rest = ordered[1:]
        form = _RULES[name](logits, func, rest, kwargs)
        if form is not None:
            swapped, call = ordered is not args, logits._call
            call.steps.append((logits._position, lambda z: func(*rest, z) if swapped else func(z, *rest, **kwargs)))
            return DeferredLogits(call, form, len(call.steps))
    real = partial(computed, needed_by=name)
    return func(*map_arguments(real, args), **map_arguments(real, kwargs))


def _operand(rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return rest[0] if len(rest) == 1 and not kwargs else None


def _scale(power: int, logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    form, number = logits._form, _operand(rest, kwargs)
    if not isinstance(number, (int, float)) or not 0 < number < math.inf:
        return None
    factor = number**power
    return replace(form, scale=form.scale * factor) if form.cap is None else replace(form, cap=form.cap * factor)


def _add(logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    form, call, bias = logits._form, logits._call, _operand(rest, kwargs)
    if type(bias) not in PLAIN_TENSORS or form.cap is not None or bias.device != call.weight.device:
        return None
    classes = len(call.weight)
    by_class = bias.shape[-1:] == (classes,) and bias.numel() == classes and bias.dim() <= form.hidden.dim()
    if not by_class or bias.dtype != call.weight.dtype:
        return None
    bias, dtype = bias.reshape(classes) / form.scale, torch.promote_types(form.dtype, bias.dtype)
    return replace(form, bias=bias if form.bias is None else form.bias + bias, dtype=dtype)


def _tanh(logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    # An added bias may hold -inf, which tanh would revive and the loss's cap keeps as a mask.
    form = logits._form
    return replace(form, cap=1.0) if form.cap is None and form.bias is logits._call.bias and not kwargs else None


def _cast(logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    form = logits._form
    if any(isinstance(item, DeferredLogits) for item in rest) or "memory_format" in kwargs:
        return None
    cast = func(form.hidden.new_empty(0, dtype=form.dtype), *rest, **kwargs)
    if not isinstance(cast, Tensor) or cast.device != form.hidden.device:
        return None
    return replace(form, dtype=cast.dtype) if cast.dtype in (logits._call.dtype, torch.float32) else None


def _reshape(logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    form, outline = logits._form, _outline(logits)
    if any(isinstance(item, torch.dtype) for item in rest) or "dtype" in kwargs:
        return None
    shape = func(outline, *rest, **kwargs).shape
    if shape[-1:] != outline.shape[-1:]:
        return None
    return replace(form, hidden=form.hidden.reshape(*shape[:-1], form.hidden.shape[-1]))


def _select(logits: DeferredLogits, func: Any, rest: Any, kwargs: Any) -> _Form | None:
    form, index = logits._form, rest[0] if isinstance(rest[0], tuple) else rest
    if not index or not all(item is ... or type(item) in (int, slice, Tensor) for item in index):
        return None
    masks = [item for item in index if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)]
    axes = len(index) + sum(mask.dim() - 1 for mask in masks)
    stops_short = axes < form.hidden.dim() and not any(item is ... for item in index)
    takes_all = isinstance(index[-1], slice) and index[-1] == slice(None)
    return replace(form, hidden=form.hidden[index]) if stops_short or takes_all else None


_COMMUTING = ("add", "mul", "radd", "rmul")
_RULES: dict[str, Callable[..., _Form | None]] = {
    **dict.fromkeys(("mul", "rmul"), partial(_scale, 1)),
    **dict.fromkeys(("div", "truediv"), partial(_scale, -1)),
    **dict.fromkeys(("add", "radd"), _add),
    **dict.fromkeys(("contiguous", "float", "to", "type"), _cast),
    **dict.fromkeys(("flatten", "reshape", "view"), _reshape),
    "getitem": _select,
    "tanh": _tanh,
}


def _method(name: str, func: Any) -> Callable[..., Any]:
    return torch.compiler.disable(lambda *args: _dispatch(name, func, *args))


for _name in "add mul sub truediv pow matmul".split():
    for _variant in (_name, f"r{_name}"):
        setattr(DeferredLogits, f"__{_variant}__", _method(_variant, getattr(Tensor, f"__{_variant}__")))
    setattr(DeferredLogits, f"__i{_name}__", _method(f"i{_name}", getattr(operator, f"i{_name}")))
for _name in "abs eq ge getitem gt le lt ne neg setitem".split():
    setattr(DeferredLogits, f"__{_name}__", _method(_name, getattr(operator, _name)))
