"""Proofs of what a model's method does, by calling it on a tensor that has no values and records what is done to it.

Names prove nothing here: many models override `get_normalized_probs` only to call the original, pointer-generator's
output looks just like logits, and a user's fairseq checkout may have been edited in place.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_Step = tuple[Any, ...]
_LOG_SOFTMAX = (F.log_softmax, torch.log_softmax, Tensor.log_softmax)


class _Probe(Tensor):
    """Allows a widening cast, a log-softmax over the last axis, a linear map and a bias. Any other use raises."""

    steps: tuple[_Step, ...]

    @classmethod
    def after(cls, *steps: _Step) -> "_Probe":
        probe = torch.empty(0).as_subclass(cls)
        probe.steps = steps
        return probe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Probe":
        probe, *others = args
        named = kwargs or {}
        if func is Tensor.float:
            return cls.after(*probe.steps)
        if func in _LOG_SOFTMAX:
            named = dict(zip(("dim", "dtype"), others, strict=False)) | named
            if named["dim"] == -1 and named.get("dtype") in (None, torch.float32):
                return cls.after(*probe.steps, ("log_softmax",))
        if func is F.linear:
            named = dict(zip(("weight", "bias"), others, strict=False)) | named
            return cls.after(*probe.steps, ("linear", named["weight"], named.get("bias")))
        if func in (Tensor.add, Tensor.__add__) and not named and type(others[0]) in (nn.Parameter, Tensor):
            return cls.after(*probe.steps, ("add", others[0]))
        raise NotImplementedError(func)


def _steps_of(function: Callable[[Tensor], Any]) -> tuple[_Step, ...]:
    try:
        result = function(_Probe.after())
    except torch.cuda.OutOfMemoryError:  # the trainer recovers from this one
        raise
    except Exception:  # whatever went wrong, nothing is proven
        return ()
    return result.steps if isinstance(result, _Probe) else ()


def normalises_by_softmax(model: Any, net_output: Any) -> bool:
    """Whether the model's log-probabilities are the log-softmax of `net_output[0]`, and nothing else."""
    if type(net_output) not in (tuple, list):
        return False
    steps = _steps_of(lambda logits: model.get_normalized_probs((logits, *net_output[1:]), log_probs=True))
    return [step[0] for step in steps] == ["log_softmax"]


def linear_map_of(function: Callable[[Tensor], Any]) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if `function(x)` is `F.linear(x, weight, bias)` and nothing else."""
    match _steps_of(function):
        case [("linear", weight, bias)]:
            return weight, bias
        case [("linear", weight, None), ("add", bias)] if bias.shape == weight.shape[:1]:
            return weight, bias
    return None


def linear_map_after(layer: nn.Module, call: Callable[[], Any]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Run `call` as far as `layer`. If the rest is a linear map, return its input, weight and bias."""
    outputs: list[Tensor] = []

    def call_with(probe: Tensor) -> Any:
        def swap(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            outputs.append(output)
            return probe

        with layer.register_forward_hook(swap):
            return call()

    linear_map = linear_map_of(call_with)
    return (outputs[0], *linear_map) if linear_map is not None and len(outputs) == 1 else None
