"""Running a model, and taking the cheapest form of its output that gives the same loss."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import Projection
from xentw.criterions.fusing import CannotFuse, call_without_projection
from xentw.criterions.probes import normalises_by_softmax


class ModelOutput(NamedTuple):
    net_output: Any
    scores: Tensor | Projection
    input_kind: str
    path: str  # in words, for the log


def run_model(model: Any, net_input: dict[str, Any], fuse: str, device: torch.device, backend: str) -> ModelOutput:
    try:
        net_output = _run_fused(model, net_input, fuse, device, backend)
    except CannotFuse as error:
        net_output, reason = None, str(error)
    else:
        projection = Projection(net_output[0].hidden, net_output[0].weight, net_output[0].bias)
        if normalises_by_softmax(model, net_output):
            return ModelOutput(net_output, projection, "logits", "the fused projection")
        net_output, reason = (
            (F.linear(projection.hidden, projection.weight, projection.bias), *net_output[1:]),
            "get_normalized_probs is not a plain softmax",
        )
    if fuse == "on":
        raise CannotFuse(f"--fuse-projection on is not possible: {reason}. Use auto or off.")

    if net_output is None:
        net_output = model(**net_input)
    if normalises_by_softmax(model, net_output):
        return ModelOutput(net_output, net_output[0], "logits", f"logits (not fused: {reason})")
    log_probs = _log_probabilities(model, net_output)
    return ModelOutput(net_output, log_probs, "log_probs", f"log-probabilities (not fused: {reason})")


def _log_probabilities(model: Any, net_output: Any) -> Tensor:
    if getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is None:
        return model.get_normalized_probs(net_output, log_probs=True)
    # Adaptive softmax overwrites tensors that its own backward pass needs, so autograd has to keep copies.
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return model.get_normalized_probs(net_output, log_probs=True)


def _run_fused(model: Any, net_input: dict[str, Any], fuse: str, device: torch.device, backend: str) -> Any:
    if fuse == "off":
        raise CannotFuse("--fuse-projection is off")
    if fuse == "auto" and device.type != "cpu":
        raise CannotFuse(f"fusing is not known to be faster on {device.type}")
    if fuse == "auto" and backend == "reference":
        raise CannotFuse("the reference backend is in use")
    return call_without_projection(model, net_input)
