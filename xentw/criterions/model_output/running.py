"""Running a model, and taking the cheapest form of its output that gives the same loss."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from fairseq.models.roberta import RobertaEncoder, RobertaModel
from torch import Tensor

from xentw import Projection
from xentw.criterions.model_output.deferred import DeferredLogits
from xentw.criterions.model_output.fusing import call_deferring, is_being_diagnosed, layers_of
from xentw.criterions.refusing import Refusal
from xentw.engine.sources import Source

Sample = dict[str, Any]  # a batch, as a fairseq task makes it
NetOutput = Sequence[Any]  # what a fairseq model returns: the scores, and whatever else it likes

READ_BY_A_TERM = "the criterion reads the logits"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOutput:
    """A model's output, and how the cross entropy is to read it."""

    model: BaseFairseqModel
    net_output: NetOutput
    input_kind: Literal["logits", "log_probs"] = "logits"
    obstacle: str | None = None  # what kept the projection from being fused, in words. None if it is deferred
    given_log_probs: Tensor | None = None  # to use in place of the model's own
    masked: Tensor | None = None  # sentences x time. If it is given, the scores are one row for each True

    @property
    def scores(self) -> Tensor | Projection:
        """Positions x classes. A `Projection` until someone reads the logits, and those from then on."""
        if self.input_kind == "log_probs":
            return self._log_probabilities if self.given_log_probs is None else self.given_log_probs
        logits = self.net_output[0]
        return logits.scores() if isinstance(logits, DeferredLogits) else logits

    @property
    def why_not_fused(self) -> str | None:
        """None while the projection is fused."""
        if self.obstacle is None and self.net_output[0].product.values is not None:
            return READ_BY_A_TERM
        return self.obstacle

    @property
    def path(self) -> str:
        """What `scores` are, in words, for the log."""
        reason = self.why_not_fused
        if reason is None:
            return "the fused projection"
        return f"{'logits' if self.input_kind == 'logits' else 'log-probabilities'} (not fused: {reason})"

    def check_fused(self, flag: str) -> None:
        """Raise `Refusal`, which names `flag`, unless the projection is fused."""
        reason = self.why_not_fused
        if reason is not None and not is_being_diagnosed(self.model):
            raise Refusal(f"{flag} needs the fused projection, but {reason}. Train without the flag.")

    @functools.cached_property
    def _log_probabilities(self) -> Tensor:
        adaptive_softmax = _adaptive_softmax(self.model)
        if adaptive_softmax is None:
            return self.model.get_normalized_probs(self.net_output, log_probs=True)
        # Its dropout is in the method that `adaptive_loss` calls, and not in the one behind `get_normalized_probs`.
        features, *rest = self.net_output
        net_output = (adaptive_softmax.dropout_module(features.contiguous()), *rest)
        # It overwrites tensors that its own backward pass needs, so autograd has to keep copies.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return self.model.get_normalized_probs(net_output, log_probs=True)


def run_model(
    model: BaseFairseqModel, sample: Sample, *, fuse: str, pad: int, every_position: bool = False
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
    layers = layers_of(model)
    bare = layers[-1]
    device = sample["target"].device
    net_input, masked = sample["net_input"], None
    # On XLA, each new number of masked positions would be compiled anew.
    if isinstance(bare, RobertaModel) and not every_position and device.type != "xla" and _takes_masked_tokens(bare):
        masked = sample["target"] != pad
        net_input = {**net_input, "masked_tokens": masked}

    if fuse == "off":
        obstacle = "--fuse-projection is off"
    elif fuse == "auto" and device.type == "xla":
        obstacle = "fusing is not known to be faster on a TPU"
    elif not isinstance(bare, BaseFairseqModel):
        obstacle = f"the model is inside a {type(bare).__name__}, which may free its weights after the call"
    else:
        net_output, obstacle = call_deferring(layers, net_input, device)
        return read_output(model, net_output, obstacle, masked)
    return read_output(model, model(**net_input), obstacle, masked)


def read_output(
    model: BaseFairseqModel, net_output: NetOutput, obstacle: str, masked: Tensor | None = None
) -> ModelOutput:
    """Take the logits if the model's probabilities are their softmax, or else its log-probabilities.

    `obstacle` is the reason to give if the logits are not deferred.
    """
    if not _normalises_by_softmax(model, net_output):
        obstacle = "get_normalized_probs is not a plain softmax"
        if _adaptive_softmax(model) is not None:
            obstacle = "the model uses adaptive softmax"
        return ModelOutput(model=model, net_output=net_output, input_kind="log_probs", obstacle=obstacle, masked=masked)
    logits = net_output[0]
    if isinstance(logits, DeferredLogits) and logits.product.values is None:
        return ModelOutput(model=model, net_output=net_output, masked=masked)
    return ModelOutput(model=model, net_output=net_output, obstacle=obstacle, masked=masked)


def with_rows(scores: Source, rows: Tensor) -> Source:
    """`scores` with `rows` in place of `rows_of(scores)`."""
    return dataclasses.replace(scores, hidden=rows) if isinstance(scores, Projection) else rows


def _adaptive_softmax(model: BaseFairseqModel) -> Any:
    return getattr(getattr(model, "decoder", None), "adaptive_softmax", None)


def _takes_masked_tokens(model: RobertaModel) -> bool:
    """Whether the methods that pass `masked_tokens` on, and match the targets to them, are RoBERTa's own."""
    model_class, encoder_class = type(model), type(model.encoder)
    return (
        model_class.forward is RobertaModel.forward
        and model_class.get_targets is RobertaModel.get_targets
        and encoder_class.forward is RobertaEncoder.forward
        and getattr(encoder_class, "output_layer", None) is RobertaEncoder.output_layer
    )


class _Probe(Tensor):
    """Has no values. It allows a cast to float32, and one log-softmax over the last axis. Any other use raises."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> "_Probe":
        probe, *others = args
        if isinstance(probe, _Probe) and func is Tensor.float:
            return probe
        if probe is _LOGITS and func in (F.log_softmax, torch.log_softmax, Tensor.log_softmax):
            given = {**dict(zip(("dim", "dtype"), others, strict=False)), **(kwargs or {})}
            if given["dim"] == -1 and given.get("dtype") in (None, torch.float32):
                return _LOG_PROBS
        raise NotImplementedError(func)


_LOGITS = torch.empty(0).as_subclass(_Probe)
_LOG_PROBS = torch.empty(0).as_subclass(_Probe)


def _normalises_by_softmax(model: BaseFairseqModel, net_output: Sequence[object]) -> bool:
    """Whether the model's log-probabilities are the log-softmax of `net_output[0]`, and nothing else.

    Names prove nothing: many models override `get_normalized_probs` only to call the original, and pointer-generator's
    output looks just like logits.
    """
    if type(net_output) not in (tuple, list):
        return False
    try:
        return model.get_normalized_probs((_LOGITS, *net_output[1:]), log_probs=True) is _LOG_PROBS
    except torch.cuda.OutOfMemoryError:  # the trainer recovers from this one
        raise
    except Exception:  # whatever went wrong, nothing is proven
        return False
