"""Running a model, and taking the cheapest form of its output that gives the same loss."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import Projection
from xentw.criterions.model_output.fusing import (
    CannotFuse,
    DeferredLogits,
    call_without_projection,
    is_being_diagnosed,
    takes_masked_tokens,
)
from xentw.criterions.model_output.probes import normalises_by_softmax

# Fusing saves the logits and their gradient, but on a GPU it adds launches, so `auto` waits until the saving matters.
_LARGE_SHARE = 0.1


class ModelOutput(NamedTuple):
    net_output: Any
    scores: Tensor | Projection
    input_kind: Literal["logits", "log_probs"] = "logits"
    path: str = "logits"  # in words, for the log
    masked_only: bool = False  # the scores are one flat row for each of `sample["target"]` that is not padding


def run_model(model: Any, sample: Mapping[str, Any], *, fuse: str, backend: str, pad: int) -> ModelOutput:
    """`fuse` and `backend` are the values of --fuse-projection and --loss-backend."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    net_input = sample["net_input"]
    # On XLA, each new number of masked positions would be compiled anew.
    masked_only = device.type != "xla" and takes_masked_tokens(model)
    if masked_only:
        net_input = {**net_input, "masked_tokens": sample["target"] != pad}
    if fuse != "off" and is_being_diagnosed(model):
        output = _unfused(model, model(**net_input), "fairseq is looking for the source of a NaN")
    else:
        output = _run(model, net_input, fuse, device, backend)
    return output._replace(masked_only=masked_only)


def _run(model: Any, net_input: dict[str, Any], fuse: str, device: torch.device, backend: str) -> ModelOutput:
    net_output = None
    try:
        if fuse == "off":
            raise CannotFuse("--fuse-projection is off")
        if fuse == "auto" and device.type not in ("cpu", "cuda"):
            raise CannotFuse(f"fusing is not known to be faster on {device.type}")
        if fuse == "auto" and backend == "reference":
            raise CannotFuse("the reference backend is in use")
        net_output = call_without_projection(model, net_input)
        deferred = net_output[0]
        if not normalises_by_softmax(model, net_output):
            raise CannotFuse("get_normalized_probs is not a plain softmax")
        path = "the fused projection"
        if fuse == "auto" and (memory := _device_memory(device)) is not None:
            share = f"{_LARGE_SHARE:.0%} of the GPU's {memory / 2**30:.1f} GiB"
            if 2 * _logits_bytes(deferred) < _LARGE_SHARE * memory:
                raise CannotFuse(f"the logits and their gradient take under {share}")
            path += f" (the logits and their gradient would take over {share})"
        return ModelOutput(net_output, Projection(deferred.hidden, deferred.weight, deferred.bias), "logits", path)
    except CannotFuse as error:
        reason = str(error)
    if fuse == "on":
        raise CannotFuse(f"--fuse-projection on is not possible: {reason}. Use auto or off.")
    if net_output is None:
        return _unfused(model, model(**net_input), reason)
    return _unfused(model, (F.linear(deferred.hidden, deferred.weight, deferred.bias), *net_output[1:]), reason)


def _unfused(model: Any, net_output: Any, reason: str) -> ModelOutput:
    output = read_output(model, net_output)
    return output._replace(path=f"{output.path} (not fused: {reason})")


def read_output(model: Any, net_output: Any) -> ModelOutput:
    """The logits, if the model's probabilities are their softmax, or else its log-probabilities."""
    if normalises_by_softmax(model, net_output):
        return ModelOutput(net_output, net_output[0])
    return ModelOutput(net_output, _log_probabilities(model, net_output), "log_probs", "log-probabilities")


def _log_probabilities(model: Any, net_output: Any) -> Tensor:
    if getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is None:
        return model.get_normalized_probs(net_output, log_probs=True)
    # Adaptive softmax overwrites tensors that its own backward pass needs, so autograd has to keep copies.
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return model.get_normalized_probs(net_output, log_probs=True)


def _device_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _logits_bytes(deferred: DeferredLogits) -> int:
    kind = deferred.hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else deferred.hidden.dtype
    return deferred.hidden.shape[:-1].numel() * len(deferred.weight) * dtype.itemsize
