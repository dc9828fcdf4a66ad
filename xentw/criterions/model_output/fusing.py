"""Calling a model so that the linear map in its `output_layer` gives `DeferredLogits`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.distributed import (
    DistributedTimeoutWrapper,
    LegacyDistributedDataParallel,
    ModuleProxyWrapper,
    TPUDistributedDataParallel,
)
from fairseq.models import BaseFairseqModel
from fairseq.nan_detector import NanDetector
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xentw import Projection
from xentw._compat.torch import hooks_of
from xentw.criterions.model_output.deferred import DeferredLogits, autocast_dtype, defer

_WRAPPERS = (
    DistributedTimeoutWrapper,
    ModuleProxyWrapper,
    nn.parallel.DistributedDataParallel,
    LegacyDistributedDataParallel,
    TPUDistributedDataParallel,
)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
_PLAIN = (Tensor, nn.Parameter)  # A subclass may be sharded or quantised.


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The wrappers that only pass a call on, from the outside in, and last the model within."""
    layers = [model]
    while isinstance(layers[-1], _WRAPPERS):
        layers.append(layers[-1].module)
    return layers


def is_being_diagnosed(model: nn.Module) -> bool:
    """Whether fairseq is running the batch again, after a NaN, to see each layer's output."""
    hooks = hooks_of(layers_of(model)[-1], "forward_hooks")
    return any(isinstance(getattr(hook, "__self__", None), NanDetector) for hook in hooks)


def call_deferring(
    layers: Sequence[BaseFairseqModel], net_input: Mapping[str, object], device: torch.device
) -> tuple[Any, str]:
    """Call a model with the linear map in its decoder's or encoder's `output_layer` deferred.

    The call goes through the data-parallel wrapper, or DDP would silently leave the gradients unsynchronised.

    Returns:
        The model's output, and the reason if that does not start with logits that are still deferred.
    """
    model, bare = layers[0], layers[-1]
    owner: Any = bare.decoder if hasattr(bare, "decoder") else getattr(bare, "encoder", None)
    output_layer = getattr(owner, "output_layer", None)
    if output_layer is None:
        return model(**net_input), "the model has no output_layer"
    holder, name = (output_layer, "forward") if isinstance(output_layer, nn.Module) else (owner, "output_layer")
    original = getattr(holder, name)
    deferring = _Deferring(len(getattr(owner, "dictionary", None) or ()))
    outside = _autograd_state(device)

    def deferred_output_layer(*arguments: object, **keywords: object) -> object:
        # The loss must be able to do later what the layer would do now. Within a checkpoint, for one, it could not.
        if _autograd_state(device) != outside:
            return original(*arguments, **keywords)
        with deferring:
            return original(*arguments, **keywords)

    with _shadowed(holder, name, deferred_output_layer):
        if any(getattr(layer, "find_unused_parameters", False) for layer in layers[:-1]):
            with bare.register_forward_hook(_take_apart):
                net_output = _put_together(model(**net_input))
        else:
            net_output = model(**net_input)
    if deferring.last is not None and deferring.last.product.first_use is not None:
        return net_output, f"the model uses the logits, in {deferring.last.product.first_use}"
    return net_output, "the model's output is not from a plain linear map in its output_layer"


class _Deferring(TorchFunctionMode):
    """Defers each linear map with at least `classes` outputs, and the addition of its bias."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self.last: DeferredLogits | None = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        projection = None
        if func is F.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            projection = Projection(given["input"], given["weight"], given.get("bias"))
        elif func in _PRODUCTS and not kwargs and args[1].dim() == 2:
            projection = Projection(args[0], args[1].t())
        elif func in _SUMS and not kwargs:
            projection = _with_bias(*args) or _with_bias(*reversed(args))
        if projection is None or not self._can_defer(projection):
            return func(*args, **kwargs)
        self.last = defer(projection.hidden, projection.weight, projection.bias)
        return self.last

    def _can_defer(self, projection: Projection) -> bool:
        hidden, weight, bias = projection.hidden, projection.weight, projection.bias
        if type(hidden) not in _PLAIN or type(weight) not in _PLAIN or hidden.dim() < 2 or weight.dim() != 2:
            return False
        has_plain_bias = bias is None or (type(bias) in _PLAIN and bias.shape == weight.shape[:1])
        return has_plain_bias and len(weight) >= self._classes


def _autograd_state(device: torch.device) -> tuple[bool, torch.dtype | None, bool]:
    """Whether gradients are on, autocast's dtype, and whether hooks take the saved tensors, as a checkpoint's do."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("It raises if there are any."):
            has_hooks = False
    except RuntimeError:
        has_hooks = True
    return torch.is_grad_enabled(), autocast_dtype(device), has_hooks


def _with_bias(logits: object, bias: object) -> Projection | None:
    if not isinstance(logits, DeferredLogits) or logits.product.values is not None or not isinstance(bias, Tensor):
        return None
    projection = logits.scores()
    assert isinstance(projection, Projection)
    return Projection(projection.hidden, projection.weight, bias) if projection.bias is None else None


@contextlib.contextmanager
def _shadowed(module: nn.Module, name: str, function: Callable[..., object]) -> Iterator[None]:
    """A block within which `function` replaces a method of one module."""
    attributes = vars(module)
    own = attributes.get(name)
    attributes[name] = function
    try:
        yield
    finally:
        if own is None:
            del attributes[name]
        else:
            attributes[name] = own


def _take_apart(_model: nn.Module, _inputs: object, net_output: Any) -> Any:
    """Under --find-unused-parameters, DDP copies each tensor of the output. Have it copy the hidden states instead."""
    if type(net_output) not in (tuple, list) or not isinstance(net_output[0], DeferredLogits):
        return net_output
    scores = net_output[0].scores()
    if not isinstance(scores, Projection):
        return net_output
    return {"hidden": scores.hidden, "projection": scores, "rest": net_output[1:]}


def _put_together(parts: Any) -> Any:
    if not isinstance(parts, dict) or not isinstance(parts.get("projection"), Projection):
        return parts
    return (defer(parts["hidden"], parts["projection"].weight, parts["projection"].bias), *parts["rest"])
