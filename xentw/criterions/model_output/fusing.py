"""Calling a model with its output projection left undone, where that provably changes nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from fairseq.distributed import (
    DistributedTimeoutWrapper,
    LegacyDistributedDataParallel,
    ModuleProxyWrapper,
    TPUDistributedDataParallel,
)
from fairseq.nan_detector import NanDetector
from torch import Tensor, nn

from xentw.criterions.model_output.deferred import DeferredLogits
from xentw.criterions.model_output.probes import linear_map_after, linear_map_of

_WRAPPERS = (
    DistributedTimeoutWrapper,
    ModuleProxyWrapper,
    nn.parallel.DistributedDataParallel,
    LegacyDistributedDataParallel,
    TPUDistributedDataParallel,
)
# For each method, the fairseq classes whose version hands the projection's result on untouched.
_MODEL_METHODS = {
    "forward": (
        "BARTModel",
        "FairseqEncoderDecoderModel",
        "FairseqLanguageModel",
        "LSTMModel",
        "S2TTransformerModel",
        "TransformerAlignModel",
        "TransformerModelBase",
    ),
    "forward_decoder": ("FairseqEncoderDecoderModel", "FairseqLanguageModel", "TransformerAlignModel"),
    "get_targets": ("BaseFairseqModel",),
}
_DECODER_METHODS = dict.fromkeys(("forward", "output_layer"), ("LSTMDecoder", "TransformerDecoderBase"))
_ROBERTA_METHODS = {"forward": ("RobertaModel",), "get_targets": ("BaseFairseqModel",)}
_ROBERTA_ENCODER_METHODS = dict.fromkeys(("forward", "output_layer"), ("RobertaEncoder",))


class CannotFuse(RuntimeError):
    """Its message is the reason. fairseq's trainer writes a crash checkpoint for any other kind of error."""


_Head = tuple[Any, Callable[..., DeferredLogits]]  # a module, and the stand-in for its `output_layer`


def call_without_projection(model: Any, net_input: dict[str, Any]) -> Any:
    """`model(**net_input)`, with `DeferredLogits` as its first item. Raise CannotFuse where that is not safe.

    The call goes through the data-parallel wrapper, or DDP would silently leave the gradients unsynchronised.
    """
    *_, bare = layers = _layers(model)
    for layer in layers:
        _refuse_hooks(layer)
    owner, defer = _roberta_head(bare) if takes_masked_tokens(bare) else _decoder_head(bare)
    owner.output_layer = defer
    try:
        net_output = model(**net_input)
    except (TypeError, AttributeError) as error:
        if DeferredLogits.__name__ not in str(error):
            raise
        raise CannotFuse("the model's forward uses the logits") from error
    finally:
        del owner.output_layer
    if not isinstance(net_output[0], DeferredLogits):
        raise CannotFuse("the model's forward does not return the logits")
    return net_output


def takes_masked_tokens(model: Any) -> bool:
    """Whether the model is RoBERTa, which can score the masked positions alone."""
    bare = _layers(model)[-1]
    return not (_other_method(bare, _ROBERTA_METHODS) or _other_method(bare.encoder, _ROBERTA_ENCODER_METHODS))


def is_being_diagnosed(model: Any) -> bool:
    """Whether fairseq is running the batch again, after a NaN, to see each layer's output."""
    hooks = _layers(model)[-1]._forward_hooks.values()
    return any(isinstance(getattr(hook, "__self__", None), NanDetector) for hook in hooks)


def _layers(model: Any) -> list[Any]:
    """The wrappers that only pass the call on, outermost first, and then what they wrap."""
    return [model, *_layers(model.module)] if isinstance(model, _WRAPPERS) else [model]


def _deferred(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
    # Views, because DDP's search for unused parameters follows graph edges, and a bare parameter has none.
    return DeferredLogits(hidden, weight.view_as(weight), None if bias is None else bias.view_as(bias))


def _roberta_head(model: Any) -> _Head:
    encoder, head = model.encoder, model.encoder.lm_head
    _refuse_hooks(encoder)
    _refuse_hooks(head)
    _refuse_other_methods(head, {"forward": ("RobertaLMHead",)})
    _refuse_shards(head.weight)
    output_layer = encoder.output_layer

    def defer(*arguments: Any, **keywords: Any) -> DeferredLogits:
        parts = linear_map_after(head.layer_norm, lambda: output_layer(*arguments, **keywords))
        if parts is None:
            raise CannotFuse("the encoder's lm_head does not end in one linear map")
        return _deferred(*parts)

    return encoder, defer


def _decoder_head(model: Any) -> _Head:
    _refuse_other_methods(model, _MODEL_METHODS)
    decoder = model.decoder
    _refuse_other_methods(decoder, _DECODER_METHODS)
    _refuse_hooks(decoder)
    if decoder.adaptive_softmax is not None:
        raise CannotFuse("the model uses adaptive softmax")
    if getattr(decoder, "quant_noise", None) is not None:
        raise CannotFuse("the model uses quantisation noise")
    for name in ("output_projection", "fc_out"):
        projection = getattr(decoder, name, None)
        if projection is not None:
            _refuse_hooks(projection)
            if type(projection) is not nn.Linear or "forward" in vars(projection):
                raise CannotFuse(f"the projection is a {type(projection).__name__}, not a plain Linear")
    linear_map = linear_map_of(decoder.output_layer)
    if linear_map is None:
        raise CannotFuse("the decoder's output_layer is not one linear map")
    weight, bias = linear_map
    _refuse_shards(weight)
    return decoder, lambda features: _deferred(features, weight, bias)


def _other_method(module: nn.Module, allowed: Mapping[str, tuple[str, ...]]) -> str | None:
    """The name of a method that is not fairseq's own, from one of the classes allowed for it."""
    for name, owners in allowed.items():
        owner = next((cls for cls in type(module).__mro__ if name in vars(cls)), type(module))
        function = vars(owner).get(name)
        original = getattr(function, "__module__", "").startswith("fairseq.") and not hasattr(function, "__wrapped__")
        if owner.__name__ not in owners or not original or name in vars(module):
            return name
    return None


def _refuse_other_methods(module: nn.Module, allowed: Mapping[str, tuple[str, ...]]) -> None:
    if name := _other_method(module, allowed):
        raise CannotFuse(f"{type(module).__name__}.{name} is not one that is known to leave the logits alone")


def _refuse_shards(weight: Tensor) -> None:
    if type(weight) not in (nn.Parameter, Tensor):
        raise CannotFuse(f"the projection's weight is a {type(weight).__name__}, which may be sharded")


def _refuse_hooks(module: nn.Module) -> None:
    for kind in ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"):
        if getattr(module, f"_{kind}") or getattr(torch.nn.modules.module, f"_global_{kind}"):
            raise CannotFuse(f"{type(module).__name__} has {kind.replace('_', ' ')}")
