"""Calling a model with its output projection left undone, where that provably changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.distributed import LegacyDistributedDataParallel, ModuleProxyWrapper, TPUDistributedDataParallel
from torch import Tensor, nn

from xentw.criterions.probes import linear_map_of

_DATA_PARALLEL = (
    ModuleProxyWrapper,
    nn.parallel.DistributedDataParallel,
    LegacyDistributedDataParallel,
    TPUDistributedDataParallel,
)
# For each method, the fairseq classes whose version hands the projection's result on untouched.
_MODEL_METHODS = {
    "forward": (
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


class CannotFuse(RuntimeError):
    """Its message is the reason. fairseq's trainer writes a crash checkpoint for any other kind of error."""


@dataclass
class DeferredLogits:
    """Stands in for the logits in a model's output.

    DDP looks through a dataclass for the parameters in use, and any arithmetic on one raises.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def call_without_projection(model: Any, net_input: dict[str, Any]) -> Any:
    """`model(**net_input)`, with `DeferredLogits` as its first item. Raise CannotFuse where that is not safe.

    The call goes through the data-parallel wrapper, or DDP would silently leave the gradients unsynchronised.
    """
    decoder = _plain_decoder(model)
    linear_map = linear_map_of(decoder.output_layer)
    if linear_map is None:
        raise CannotFuse("the decoder's output_layer is not one linear map")
    weight, bias = linear_map
    if type(weight) not in (nn.Parameter, Tensor):
        raise CannotFuse(f"the projection's weight is a {type(weight).__name__}, which may be sharded")

    def defer(features: Tensor) -> DeferredLogits:
        # Views, because DDP's search for unused parameters follows graph edges, and a bare parameter has none.
        return DeferredLogits(features, weight.view_as(weight), None if bias is None else bias.view_as(bias))

    decoder.output_layer = defer
    try:
        net_output = model(**net_input)
    except (TypeError, AttributeError) as error:
        if DeferredLogits.__name__ not in str(error):
            raise
        raise CannotFuse("the model's forward uses the logits") from error
    finally:
        del decoder.output_layer
    if not isinstance(net_output[0], DeferredLogits):
        raise CannotFuse("the model's forward does not return the logits")
    return net_output


def _plain_decoder(model: Any) -> Any:
    _refuse_hooks(model)
    while isinstance(model, _DATA_PARALLEL):
        model = model.module
        _refuse_hooks(model)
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
    return decoder


def _refuse_other_methods(module: nn.Module, allowed: Mapping[str, tuple[str, ...]]) -> None:
    for name, owners in allowed.items():
        owner = next((cls for cls in type(module).__mro__ if name in vars(cls)), type(module))
        function = vars(owner).get(name)
        original = getattr(function, "__module__", "").startswith("fairseq.") and not hasattr(function, "__wrapped__")
        if owner.__name__ not in owners or not original or name in vars(module):
            raise CannotFuse(f"{type(module).__name__}.{name} is not one that is known to leave the logits alone")


def _refuse_hooks(module: nn.Module) -> None:
    for kind in ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"):
        if getattr(module, f"_{kind}") or getattr(torch.nn.modules.module, f"_global_{kind}"):
            raise CannotFuse(f"{type(module).__name__} has {kind.replace('_', ' ')}")
