"""A stand-in for a head's logits, which follows what the model does to them without computing them.

It is no tensor, so code that goes round `__torch_function__` fails on it, and never reads made-up numbers.
`Any` stands here for the arguments and the result of whichever torch function the model calls.
"""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import Projection
from xentw._compat.torch import version_of
from xentw.engine.options import InputKind
from xentw.transformers.models import PLAIN_TENSORS

LOSSES: dict[Callable[..., Tensor], InputKind] = {F.cross_entropy: "logits", F.nll_loss: "log_probs"}


@dataclass(frozen=True, kw_only=True)
class _Operation:
    """A torch function, and its arguments other than the logits."""

    func: Callable[..., Any]
    others: tuple[Any, ...]
    kwargs: dict[str, Any]
    parent: int  # the index of the logits among the head call's values

    def __call__(self, logits: Tensor) -> Any:
        return self.func(logits, *self.others, **self.kwargs)

    def operand(self) -> object:
        """The other argument, if there is exactly one."""
        return self.others[0] if len(self.others) == 1 and not self.kwargs else None


class HeadCall:
    """One call of a linear head and the steps after it, which are run for real once anything needs the logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        kind = hidden.device.type
        is_lowered = torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(kind) if is_lowered else weight.dtype
        self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), is_lowered)
        self.steps: list[_Operation] = []
        self.values: list[Tensor] = []  # the head's logits, and then the result of each step
        self.needed_by: str | None = None
        self.unsound: str | None = None  # why the stand-in may have changed the model's result
        self.type_was_tested = False  # by `isinstance`, on a stand-in
        self._state_at_call = self._state()

    def _state(self) -> tuple[object, ...]:
        # Gradients are off inside an autograd.Function, which would take the stand-in for a constant.
        return torch.is_grad_enabled(), version_of(self.hidden), version_of(self.weight), self.weight.data_ptr()

    def is_pending(self) -> bool:
        """Whether the logits have not been computed, and would still be those of the call."""
        if self._state() != self._state_at_call:
            self.unsound = "the model uses the logits outside autograd, or changes the head's input or weight"
        return not self.values and self.unsound is None

    def value(self, index: int, needed_by: str) -> Tensor:
        """The real tensor that the stand-in with this index stands for."""
        self.is_pending()
        if not self.values:  # All at once, so that a later change in place reaches only what it would have reached.
            self.needed_by = needed_by
            with self.autocast():
                self.values.append(F.linear(self.hidden, self.weight, self.bias))
            for step in self.steps:
                self.values.append(step(self.values[step.parent]))
        return self.values[index]


@dataclass(frozen=True)
class _Form:
    """Stands for `z = scale * linear(hidden, weight, bias)`, or for `cap * tanh(z)`."""

    hidden: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class LogitsStandIn:
    """One of a head call's values, not yet computed."""

    def __init__(self, call: HeadCall, form: _Form | None = None, position: int = 0) -> None:
        self._call = call
        self._form = form or _Form(call.hidden, call.bias, call.dtype)
        self._position = position  # among the call's values

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOSSES and type(args[1]) not in (*PLAIN_TENSORS, cls):
            return NotImplemented  # The tracked labels answer.
        return _dispatch(getattr(func, "__name__", "").replace("__", ""), func, *args, **(kwargs or {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Record a test of the type: `isinstance` reads this when the real type does not match."""
        self._call.type_was_tested = True
        return type(self)

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _attribute(self, name)


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    """What torch's loss was given, as positions x classes."""

    source: Tensor | Projection
    cap: float | None = None  # the model's, which is still to be applied
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext  # the one under which the head was called


def class_scores(scores: Tensor | LogitsStandIn, *, may_cap: bool = True) -> ClassScores:
    """A projection and the cap that follows it; or, where those would not be the same, the logits and no cap."""
    if isinstance(scores, Tensor):
        return ClassScores(source=_classes_last(scores))
    form, call = scores._form, scores._call
    if not call.is_pending() or form.hidden.dim() != 2:
        logits = _computed(scores, "a cross entropy whose classes are not on the last axis")
        return ClassScores(source=_classes_last(logits), autocast=call.autocast)
    if form.cap is not None and not may_cap:
        return ClassScores(source=_computed(scores, "a cap that the loss cannot take over"), autocast=call.autocast)
    hidden, bias = form.hidden, form.bias
    scale = form.scale * (form.cap or 1.0)
    if not math.isclose(scale, 1.0, rel_tol=1e-12):
        hidden = hidden * scale
        bias = None if bias is None else bias * scale
    return ClassScores(source=Projection(hidden, call.weight, bias), cap=form.cap, autocast=call.autocast)


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply the function to each item of nested tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)(map_arguments(function, item) for item in value)
    if type(value) is dict:
        return {key: map_arguments(function, item) for key, item in value.items()}
    return function(value)


def _classes_last(logits: Tensor) -> Tensor:
    """Flatten to positions x classes. torch's loss has the classes on axis 1, unless there is only one axis."""
    if logits.dim() == 1:
        return logits.unsqueeze(0)
    return logits.movedim(1, -1).flatten(0, -2)


def _computed(value: Any, needed_by: str) -> Any:
    return value._call.value(value._position, needed_by) if isinstance(value, LogitsStandIn) else value


def _outline(logits: LogitsStandIn) -> Tensor:
    """A tensor of the logits' shape, dtype and device, which holds one number."""
    form = logits._form
    return form.hidden.new_empty((), dtype=form.dtype).expand(*form.hidden.shape[:-1], len(logits._call.weight))


def _attribute(logits: LogitsStandIn, name: str) -> Any:
    facts = "device dim dtype is_cpu is_cuda is_floating_point ndim numel shape size".split()
    if name in facts and not logits._call.values:
        return getattr(_outline(logits), name)
    if callable(getattr(Tensor, name)):
        return partial(_dispatch, name, getattr(Tensor, name), logits)
    return getattr(_computed(logits, name), name)


@torch.compiler.disable
def _dispatch(name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if name in _RULES and args:
        is_swapped = name in _COMMUTING and not isinstance(args[0], LogitsStandIn)
        logits, *others = reversed(args) if is_swapped else args
        if isinstance(logits, LogitsStandIn) and logits._call.is_pending():
            operation = _Operation(func=func, others=tuple(others), kwargs=kwargs, parent=logits._position)
            form = _RULES[name](logits, operation)
            if form is not None:
                call = logits._call
                call.steps.append(operation)
                return LogitsStandIn(call, form, len(call.steps))
    real = partial(_computed, needed_by=name)
    return func(*map_arguments(real, args), **map_arguments(real, kwargs))


# Each rule gives the form of the operation's result, or None if that needs the real logits.


def _scale(power: int, logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form, number = logits._form, operation.operand()
    if not isinstance(number, (int, float)) or not 0 < number < math.inf:
        return None
    factor = number**power
    return replace(form, scale=form.scale * factor) if form.cap is None else replace(form, cap=form.cap * factor)


def _add(logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form, weight, bias = logits._form, logits._call.weight, operation.operand()
    if not isinstance(bias, Tensor) or type(bias) not in PLAIN_TENSORS or form.cap is not None:
        return None
    classes = len(weight)
    is_by_class = bias.shape[-1:] == (classes,) and bias.numel() == classes and bias.dim() <= form.hidden.dim()
    if not is_by_class or bias.dtype != weight.dtype or bias.device != weight.device:
        return None
    added = bias.reshape(classes) / form.scale
    total = added if form.bias is None else form.bias + added
    return replace(form, bias=total, dtype=torch.promote_types(form.dtype, bias.dtype))


def _tanh(logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form = logits._form
    # An added bias may hold -inf, which tanh would revive and the loss's cap keeps as a mask.
    has_added_bias = form.bias is not logits._call.bias
    if form.cap is not None or has_added_bias or operation.kwargs:
        return None
    return replace(form, cap=1.0)


def _cast(logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form = logits._form
    if any(isinstance(item, LogitsStandIn) for item in operation.others) or "memory_format" in operation.kwargs:
        return None
    cast = operation(form.hidden.new_empty(0, dtype=form.dtype))
    if not isinstance(cast, Tensor) or cast.device != form.hidden.device:
        return None
    return replace(form, dtype=cast.dtype) if cast.dtype in (logits._call.dtype, torch.float32) else None


def _reshape(logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form, outline = logits._form, _outline(logits)
    if any(isinstance(item, torch.dtype) for item in operation.others) or "dtype" in operation.kwargs:
        return None
    shape = operation(outline).shape
    if shape[-1:] != outline.shape[-1:]:
        return None
    return replace(form, hidden=form.hidden.reshape(*shape[:-1], form.hidden.shape[-1]))


def _select(logits: LogitsStandIn, operation: _Operation) -> _Form | None:
    form = logits._form
    (given,) = operation.others
    index = given if isinstance(given, tuple) else (given,)
    if not index or not all(item is ... or type(item) in (int, slice, Tensor) for item in index):
        return None
    masks = [item for item in index if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)]
    axes = len(index) + sum(mask.dim() - 1 for mask in masks)
    stops_short = axes < form.hidden.dim() and not any(item is ... for item in index)
    takes_all = isinstance(index[-1], slice) and index[-1] == slice(None)
    return replace(form, hidden=form.hidden[index]) if stops_short or takes_all else None


_COMMUTING = ("add", "mul", "radd", "rmul")
_RULES: dict[str, Callable[[LogitsStandIn, _Operation], _Form | None]] = {
    **dict.fromkeys(("mul", "rmul"), partial(_scale, 1)),
    **dict.fromkeys(("div", "truediv"), partial(_scale, -1)),
    **dict.fromkeys(("add", "radd"), _add),
    **dict.fromkeys(("contiguous", "float", "to", "type"), _cast),
    **dict.fromkeys(("flatten", "reshape", "view"), _reshape),
    "getitem": _select,
    "tanh": _tanh,
}


def _method(name: str, func: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(lambda *args: _dispatch(name, func, *args))


for _name in "add mul sub truediv pow matmul".split():
    for _variant in (_name, f"r{_name}"):
        setattr(LogitsStandIn, f"__{_variant}__", _method(_variant, getattr(Tensor, f"__{_variant}__")))
    setattr(LogitsStandIn, f"__i{_name}__", _method(f"i{_name}", getattr(operator, f"i{_name}")))
for _name in "abs eq ge getitem gt le lt ne neg setitem".split():
    setattr(LogitsStandIn, f"__{_name}__", _method(_name, getattr(operator, _name)))
