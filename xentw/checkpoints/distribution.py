"""Give whatever loads a model the distribution that was trained.

With `--loss-temperature T` and `--loss-softcap C`, the criterion trains

    softmax(C * tanh(logits / C) / T)

and no parameter of the model holds either number. So a model that fairseq loads for inference gets that formula as
the last step of its forward pass. A criterion that applies the formula itself runs the model under `raw_scores`. The
model that is being trained stays raw, except while it generates, as for `--eval-bleu`.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqMultiModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.trainer import Trainer
from omegaconf import DictConfig
from torch import Tensor, nn

from xentw.checkpoints.format import section
from xentw.repairs.patching import Call, Patches, around, repair

logger = logging.getLogger("xentw")

_ATTRIBUTE = "xentw_last_steps"  # of a model


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """How a run's criterion turns logits into probabilities.

    >>> Distribution(temperature=2.0).of_logits(torch.tensor([4.0, -torch.inf]))
    tensor([2., -inf])
    """

    temperature: float = 1.0
    softcap: float | None = None
    head: str | None = None  # the classification head that was trained, if it was not the model's tokens

    @classmethod
    def of(cls, cfg: DictConfig | dict[str, Any] | None) -> "Distribution":
        """From a run's whole config."""
        criterion = section(cfg, "criterion")
        return cls(
            temperature=criterion.get("loss_temperature") or 1.0,
            softcap=criterion.get("loss_softcap"),
            head=criterion.get("classification_head_name") if "loss_temperature" in criterion else None,
        )

    @property
    def is_plain(self) -> bool:
        return self.temperature == 1 and self.softcap is None

    def flags(self) -> str:
        flags = []
        if self.temperature != 1:
            flags.append(f"--loss-temperature {self.temperature:g}")
        if self.softcap is not None:
            flags.append(f"--loss-softcap {self.softcap:g}")
        return " ".join(flags)

    def of_logits(self, logits: Tensor) -> Tensor:
        """The logits whose softmax was trained, in the same shape, and in float32 at least."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.softcap is not None:
            capped = self.softcap * torch.tanh(logits / self.softcap)
            logits = torch.where(logits.isneginf(), logits, capped)  # -inf is a mask
        return logits / self.temperature


class _LastStep:
    """Stands in for a method of one module, and applies a distribution to its result.

    It is no hook, since fairseq's generator calls `forward` directly. It is no closure, so that a model can be copied.
    """

    method: str

    def __init__(self, owner: nn.Module, distribution: Distribution) -> None:
        self.owner = owner
        self.distribution = distribution
        self.original: Callable[..., Any] = getattr(owner, self.method)
        self.was_own = self.method in vars(owner)

    @property
    def is_on(self) -> bool:
        return vars(self.owner).get(self.method) is self

    def switch(self, on: bool) -> None:
        if on:
            setattr(self.owner, self.method, self)
        elif self.was_own:
            setattr(self.owner, self.method, self.original)
        elif self.is_on:
            delattr(self.owner, self.method)


class _OnLogits(_LastStep):
    method = "forward"

    def __call__(self, *arguments: object, **options: object) -> object:
        output = self.original(*arguments, **options)
        if options.get("features_only"):
            return output
        if isinstance(output, Tensor):
            return self.distribution.of_logits(output)
        logits, *rest = output
        return (self.distribution.of_logits(logits), *rest)


class _OnProbabilities(_LastStep):
    """For adaptive softmax, pointer networks and the like. The criterion takes no soft cap for those."""

    method = "get_normalized_probs"

    def __call__(self, net_output: object, log_probs: bool, sample: object = None) -> Tensor:
        # Without the sample, or adaptive softmax would score only the targets' clusters.
        scores = self.distribution.of_logits(self.original(net_output, log_probs=True))
        return scores.log_softmax(-1) if log_probs else scores.softmax(-1)


def has_trained_distribution(model: nn.Module) -> bool:
    """Whether the output of `model` now includes the temperature or the soft cap that it was trained with.

    >>> has_trained_distribution(nn.Linear(2, 2))
    False
    """
    return any(step.is_on for step in getattr(model, _ATTRIBUTE, ()))


def raw_scores(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A block within which `model` gives its scores without the temperature and the soft cap."""
    return _switched(model, on=False)


@contextlib.contextmanager
def _switched(model: nn.Module, *, on: bool) -> Iterator[None]:
    steps = [step for step in getattr(model, _ATTRIBUTE, ()) if step.is_on != on]
    for step in steps:
        step.switch(on)
    try:
        yield
    finally:
        for step in steps:
            step.switch(not on)


def _attach(model: BaseFairseqModel, distribution: Distribution) -> list[_LastStep]:
    """Make the steps that `model` needs, switched off, and leave them with it."""
    if isinstance(model, FairseqMultiModel):
        by_owner: dict[nn.Module, _LastStep] = {}  # Language pairs may share a decoder.
        for member in model.models.values():
            step = _last_step(member, distribution)
            setattr(member, _ATTRIBUTE, [by_owner.setdefault(step.owner, step)])
        steps = list(by_owner.values())
    else:
        steps = [_last_step(model, distribution)]
    setattr(model, _ATTRIBUTE, steps)
    return steps


def _last_step(model: BaseFairseqModel, distribution: Distribution) -> _LastStep:
    if distribution.head is not None:
        return _OnLogits(model.classification_heads[distribution.head], distribution)
    if distribution.softcap is None and not _returns_logits(model):
        return _OnProbabilities(model, distribution)
    return _OnLogits(getattr(model, "decoder", model), distribution)


def _returns_logits(model: BaseFairseqModel) -> bool:
    if getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is not None:
        return False
    logits = torch.tensor([[[0.5, -1.0, 2.0]]])
    try:
        log_probs = model.get_normalized_probs((logits, {}), log_probs=True)
        return log_probs.shape == logits.shape and torch.allclose(log_probs, logits.log_softmax(-1))
    except Exception:  # It wants more than logits, in whatever way it says so.
        return False


def restore(model: BaseFairseqModel, distribution: Distribution, path: str) -> None:
    """Let `model`, fresh from the checkpoint at `path`, apply the distribution that it was trained with."""
    if not distribution.is_plain:
        logger.info("%s was trained with %s, and is used so", path, distribution.flags())
        for step in _attach(model, distribution):
            step.switch(True)


@repair("fairseq.trainer", is_feature=True)
def trained_distribution(module: ModuleType) -> Patches:
    """Apply `--loss-temperature` and `--loss-softcap` while the model that is being trained generates."""

    def attach(call: Call, self: Trainer) -> None:
        call()
        distribution = Distribution.of(self.cfg)
        if not distribution.is_plain and distribution.head is None:
            model = self.get_model()
            _attach(getattr(model, "unwrapped_module", model), distribution)  # The generator holds what FSDP wraps.

    def switch_on(call: Call, self: SequenceGenerator) -> object:
        with contextlib.ExitStack() as stack:
            for model in self.model.models:
                stack.enter_context(_switched(model, on=True))
            return call()

    yield around(module.Trainer, "begin_epoch", attach)
    yield around(SequenceGenerator, "generate", switch_on)
