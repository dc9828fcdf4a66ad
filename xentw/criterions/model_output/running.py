"""Running a model, and taking the cheapest form of its output that gives the same loss."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from xentw import Projection
from xentw.criterions.model_output.deferred import DeferredOutput
from xentw.criterions.model_output.fusing import (
    CannotFuse,
    call_without_projection,
    is_being_diagnosed,
    takes_masked_tokens,
)
from xentw.criterions.model_output.probes import normalises_by_softmax

Sample = dict[str, Any]  # a batch, as a fairseq task makes it
NetOutput = Sequence[Any]  # what a fairseq model returns: the scores, and whatever else it likes

READ_BY_A_TERM = "the criterion reads the logits"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOutput:
    """A model's output, and how the cross entropy is to read it."""

    model: BaseFairseqModel
    net_output: NetOutput
    input_kind: Literal["logits", "log_probs"] = "logits"
    obstacle: str | None = None  # what kept the projection from being fused, in words
    given_log_probs: Tensor | None = None  # to use in place of the model's own
    masked_only: bool = False  # the scores are one flat row for each of `sample["target"]` that is not padding

    @property
    def scores(self) -> Tensor | Projection:
        """Positions x classes. A `Projection` until someone reads the logits, and those from then on."""
        if self.input_kind == "log_probs":
            return self._log_probabilities if self.given_log_probs is None else self.given_log_probs
        if isinstance(self.net_output, DeferredOutput) and self.net_output.logits is None:
            return self.net_output.projection
        return self.net_output[0]

    @property
    def logits_were_read(self) -> bool:
        """Whether logits that were deferred have been computed after all."""
        return isinstance(self.net_output, DeferredOutput) and self.net_output.logits is not None

    @property
    def why_not_fused(self) -> str | None:
        """None while the projection is fused, and for a classifier's head."""
        if self.obstacle is None and self.logits_were_read:
            return READ_BY_A_TERM
        return self.obstacle

    @property
    def path(self) -> str:
        """What `scores` are, in words, for the log."""
        reason = self.why_not_fused
        if reason is None and isinstance(self.net_output, DeferredOutput):
            return "the fused projection"
        source = "logits" if self.input_kind == "logits" else "log-probabilities"
        return source if reason is None else f"{source} (not fused: {reason})"

    @functools.cached_property
    def _log_probabilities(self) -> Tensor:
        decoder = getattr(self.model, "decoder", None)
        if getattr(decoder, "adaptive_softmax", None) is None:
            return self.model.get_normalized_probs(self.net_output, log_probs=True)
        # Adaptive softmax overwrites tensors that its own backward pass needs, so autograd has to keep copies.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return self.model.get_normalized_probs(self.net_output, log_probs=True)


def run_model(
    model: BaseFairseqModel,
    sample: Sample,
    *,
    fuse: str,
    pad: int,
    every_position: bool = False,
) -> ModelOutput:
    """Call the model once, leaving its output projection to the loss where that changes nothing.

    Args:
        model: A model, bare or in its data-parallel wrapper.
        sample: The batch, with `net_input` and `target`.
        fuse: "auto" fuses where it can, except on a TPU; "on" does so there too; "off" never does. Where the model
            cannot be fused, the result's `obstacle` says why.
        pad: The index that marks positions without a target.
        every_position: Have RoBERTa score all positions, and not the masked ones alone.
    """
    parameter = next(model.parameters(), None)
    on_xla = parameter is not None and parameter.device.type == "xla"
    net_input = sample["net_input"]
    # On XLA, each new number of masked positions would be compiled anew.
    masked_only = not every_position and not on_xla and takes_masked_tokens(model)
    if masked_only:
        net_input = {**net_input, "masked_tokens": sample["target"] != pad}

    if fuse == "off":
        output = read_output(model, model(**net_input), "--fuse-projection is off")
    elif fuse == "auto" and on_xla:
        output = read_output(model, model(**net_input), "fusing is not known to be faster on a TPU")
    elif is_being_diagnosed(model):
        output = read_output(model, model(**net_input), "fairseq is looking for the source of a NaN")
    else:
        output = _run_fused(model, net_input)
    return dataclasses.replace(output, masked_only=masked_only)


def read_output(model: BaseFairseqModel, net_output: NetOutput, obstacle: str | None = None) -> ModelOutput:
    """Take the logits if the model's probabilities are their softmax, or else its log-probabilities."""
    if isinstance(net_output, DeferredOutput):
        return ModelOutput(model=model, net_output=net_output)
    if normalises_by_softmax(model, net_output):
        return ModelOutput(model=model, net_output=net_output, obstacle=obstacle)
    return ModelOutput(model=model, net_output=net_output, input_kind="log_probs", obstacle=obstacle)


def _run_fused(model: BaseFairseqModel, net_input: Sample) -> ModelOutput:
    try:
        net_output = call_without_projection(model, net_input)
    except CannotFuse as error:
        obstacle = str(error)
    else:
        deferred = DeferredOutput(net_output)
        if normalises_by_softmax(model, net_output):
            return ModelOutput(model=model, net_output=deferred)
        return read_output(model, tuple(deferred), "get_normalized_probs is not a plain softmax")
    return read_output(model, model(**net_input), obstacle)
