"""Calling a model with its output projection left undone, where that provably changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fairseq.distributed import (
    DistributedTimeoutWrapper,
    LegacyDistributedDataParallel,
    ModuleProxyWrapper,
    TPUDistributedDataParallel,
)
from fairseq.models import BaseFairseqModel
from fairseq.nan_detector import NanDetector
from torch import Tensor, nn

from xentw._compat.module_hooks import HOOK_KINDS, hooks_of
from xentw.criterions.model_output.deferred import DeferredLogits
from xentw.criterions.model_output.probes import linear_map_of, projection_after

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


class CannotFuse(Exception):
    """Its message is the reason."""


@dataclass(frozen=True, kw_only=True)
class _Head:
    owner: BaseFairseqModel  # the decoder or encoder that has the `output_layer`
    defer: Callable[..., DeferredLogits]  # what stands in for that method


def call_without_projection(model: nn.Module, net_input: Mapping[str, object]) -> Sequence[object]:
    """`model(**net_input)`, with `DeferredLogits` as its first item. Raise CannotFuse where that is not safe.

    The call goes through the data-parallel wrapper, or DDP would silently leave the gradients unsynchronised.
    """
    bare = _unwrapped(model)
    for layer in (*_wrappers(model), bare):
        _refuse_hooks(layer)
    head = _roberta_head(bare) if takes_masked_tokens(bare) else _decoder_head(bare)
    head.owner.output_layer = head.defer
    try:
        net_output = model(**net_input)
    except (TypeError, AttributeError) as error:
        if DeferredLogits.__name__ not in str(error):
            raise
        raise CannotFuse("the model's forward uses the logits") from error
    finally:
        del head.owner.output_layer
    if not isinstance(net_output[0], DeferredLogits):
        raise CannotFuse("the model's forward does not return the logits")
    return net_output


def takes_masked_tokens(model: nn.Module) -> bool:
    """Whether the model is RoBERTa, which can score the masked positions alone."""
    bare = _unwrapped(model)
    return not (_other_method(bare, _ROBERTA_METHODS) or _other_method(bare.encoder, _ROBERTA_ENCODER_METHODS))


def is_being_diagnosed(model: nn.Module) -> bool:
    """Whether fairseq is running the batch again, after a NaN, to see each layer's output."""
    hooks = hooks_of(_unwrapped(model), "forward_hooks")
    return any(isinstance(getattr(hook, "__self__", None), NanDetector) for hook in hooks)


def _wrappers(model: BaseFairseqModel) -> list[nn.Module]:
    """The layers around the model that only pass the call on."""
    return [model, *_wrappers(model.module)] if isinstance(model, _WRAPPERS) else []


def _unwrapped(model: BaseFairseqModel) -> BaseFairseqModel:
    return _unwrapped(model.module) if isinstance(model, _WRAPPERS) else model


def _deferred(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
    # Views, because DDP's search for unused parameters follows graph edges, and a bare parameter has none.
    return DeferredLogits(hidden, weight.view_as(weight), None if bias is None else bias.view_as(bias))


def _roberta_head(model: BaseFairseqModel) -> _Head:
    encoder, head = model.encoder, model.encoder.lm_head
    _refuse_hooks(encoder)
    _refuse_hooks(head)
    _refuse_other_methods(head, {"forward": ("RobertaLMHead",)})
    _refuse_shards(head.weight)
    output_layer = encoder.output_layer

    def defer(*arguments: object, **keywords: object) -> DeferredLogits:
        projection = projection_after(head.layer_norm, lambda: output_layer(*arguments, **keywords))
        if projection is None:
            raise CannotFuse("the encoder's lm_head does not end in one linear map")
        return _deferred(projection.hidden, projection.weight, projection.bias)

    return _Head(owner=encoder, defer=defer)


def _decoder_head(model: BaseFairseqModel) -> _Head:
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
    _refuse_shards(linear_map.weight)
    return _Head(owner=decoder, defer=lambda features: _deferred(features, linear_map.weight, linear_map.bias))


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
    for kind in HOOK_KINDS:
        if hooks_of(module, kind):
            raise CannotFuse(f"{type(module).__name__} has {kind.replace('_', ' ')}")
