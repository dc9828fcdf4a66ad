"""Proofs of what a model's method does, by calling it on a tensor that has no values and records what is done to it.

Names prove nothing here: many models override `get_normalized_probs` only to call the original, pointer-generator's
output looks just like logits, and a user's fairseq checkout may have been edited in place.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from xentw import Projection


@dataclass(frozen=True)
class LinearMap:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class _Addition:
    addend: Tensor


class _LogSoftmax:
    """Over the last axis."""


_Step = LinearMap | _Addition | _LogSoftmax


class _Probe(Tensor):
    """Allows a widening cast, a log-softmax over the last axis, a linear map and a bias. Any other use raises."""

    steps: tuple[_Step, ...]

    @classmethod
    def after(cls, *steps: _Step) -> "_Probe":
        probe = torch.empty(0).as_subclass(cls)
        probe.steps = steps
        return probe

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> "_Probe":
        probe, *others = args
        if not isinstance(probe, _Probe):
            raise NotImplementedError(func)
        if func is Tensor.float:
            return cls.after(*probe.steps)
        return cls.after(*probe.steps, _step(func, others, kwargs or {}))


def _step(function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]) -> _Step:
    """What `function(probe, *arguments, **keywords)` does to the probe."""

    def named(*names: str) -> dict[str, object]:
        return {**dict(zip(names, arguments, strict=False)), **keywords}

    if function in (F.log_softmax, torch.log_softmax, Tensor.log_softmax):
        given = named("dim", "dtype")
        if given["dim"] == -1 and given.get("dtype") in (None, torch.float32):
            return _LogSoftmax()
    elif function is F.linear:
        given = named("weight", "bias")
        weight, bias = given["weight"], given.get("bias")
        if isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor)):
            return LinearMap(weight, bias)
    elif function in (Tensor.add, Tensor.__add__) and not keywords:
        addend = named("other")["other"]
        if isinstance(addend, Tensor) and type(addend) in (nn.Parameter, Tensor):
            return _Addition(addend)
    raise NotImplementedError(function)


def _steps_of(function: Callable[[Tensor], object]) -> tuple[_Step, ...]:
    try:
        result = function(_Probe.after())
    except torch.cuda.OutOfMemoryError:  # the trainer recovers from this one
        raise
    except Exception:  # whatever went wrong, nothing is proven
        return ()
    return result.steps if isinstance(result, _Probe) else ()


def normalises_by_softmax(model: BaseFairseqModel, net_output: Sequence[object]) -> bool:
    """Whether the model's log-probabilities are the log-softmax of `net_output[0]`, and nothing else."""
    if type(net_output) not in (tuple, list):
        return False
    match _steps_of(lambda logits: model.get_normalized_probs((logits, *net_output[1:]), log_probs=True)):
        case [_LogSoftmax()]:
            return True
    return False


def linear_map_of(function: Callable[[Tensor], object]) -> LinearMap | None:
    """The weight and bias, if `function(x)` is `F.linear(x, weight, bias)` and nothing else."""
    match _steps_of(function):
        case [LinearMap() as linear_map]:
            return linear_map
        case [LinearMap(weight=weight, bias=None), _Addition(addend=bias)] if bias.shape == weight.shape[:1]:
            return LinearMap(weight, bias)
    return None


def projection_after(layer: nn.Module, call: Callable[[], object]) -> Projection | None:
    """Run `call` as far as `layer`. If the rest is a linear map, return that with its input."""
    outputs: list[Tensor] = []

    def call_with(probe: Tensor) -> object:
        def swap(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            outputs.append(output)
            return probe

        with layer.register_forward_hook(swap):
            return call()

    linear_map = linear_map_of(call_with)
    if linear_map is None or len(outputs) != 1:
        return None
    return Projection(outputs.pop(), linear_map.weight, linear_map.bias)
