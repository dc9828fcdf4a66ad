"""The stock criterion's constructor and methods, so that a subclass written for it works by changing its base class.

Tasks that run the model themselves, such as `translation_moe`, come in through `compute_loss` too. Whatever such code
does in its own way, a flag that it would bypass stops the run.
"""

import contextlib
import contextvars
import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import Tensor

from xentw.checkpoints.distribution import has_trained_distribution
from xentw.corpora.settings import Flags
from xentw.criterions.base import Scored, Step, XentwCriterion
from xentw.criterions.flags import chosen, flag_name
from xentw.criterions.model_output.running import ModelOutput, NetOutput, Sample, read_output
from xentw.criterions.refusing import Refusal

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])

# A stock subclass's constructor passes on a few values, and not the config that they came from.
_config_being_built: contextvars.ContextVar[Flags | None] = contextvars.ContextVar("config", default=None)

# Fields whose flags take effect in our cross entropy, and those that take effect in our `forward`.
_FIELDS_OF_THE_LOSS = (
    *("class_weights", "class_weight_scheme", "corpus_weights", "smoothing_prior", "loss_temperature", "loss_softcap"),
    *("focal_gamma", "z_loss", "loss_backend", "recompute_logits", "gradient_samples"),
)
_FIELDS_OF_FORWARD = (
    *("normalize_by", "report_frequency_bands", "report_median_ppl", "recompute_logits", "gradient_samples"),
)


@dataclasses.dataclass(kw_only=True)
class _Call:
    """Our `forward`'s call of a subclass's `compute_loss`, and what we scored on its behalf."""

    sample: Sample
    output: ModelOutput
    scored: Scored | None = None


class StockInterface(XentwCriterion):
    """`eps`, `compute_loss`, `get_lprobs_and_target` and `compute_accuracy`. An override of any of them is obeyed."""

    ignore_prefix_size: int
    report_accuracy: bool

    def __init__(self, cfg: FairseqDataclass, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        self._flags = cfg  # a subclass may put a config of its own in `self.cfg`
        self._call: _Call | None = None
        self._is_being_called = False  # as a module, and not just for `compute_loss`
        self._forward_has_run = False
        self._loss_has_run = False

    @classmethod
    def build_criterion(cls, cfg: Flags, task: FairseqTask) -> "StockInterface":
        token = _config_being_built.set(cfg)
        try:
            return super().build_criterion(cfg, task)
        finally:
            _config_being_built.reset(token)

    @property
    def eps(self) -> float:
        """The label smoothing. A schedule may set it between updates."""
        return self.cross_entropy.label_smoothing

    @eps.setter
    def eps(self, value: float) -> None:
        self.cross_entropy.label_smoothing = value

    def compute_loss(
        self, model: BaseFairseqModel, net_output: NetOutput, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The loss and the nll: two sums, or without `reduce` two columns with a row for each position."""
        call = self._call
        if call is None and not self._is_being_called:
            self._refuse_without_forward("this task runs the model itself", self._flags_set("report_accuracy"))
        if call is not None and net_output is call.output.net_output:
            scored = self._score_as_stock(model, sample, call.output, reduce)
            if sample is call.sample:
                call.scored = scored
        else:
            output = read_output(model, net_output, "a task or subclass runs the model itself")
            with self._without_what_the_model_applied(model):
                scored = self._score_as_stock(model, sample, output, reduce)
        self._loss_has_run = True
        nll = scored.outcome.nll
        return scored.loss, nll.sum() if reduce else self.unreduced(nll)

    def get_lprobs_and_target(
        self, model: BaseFairseqModel, net_output: NetOutput, sample: Sample
    ) -> tuple[Tensor, Tensor]:
        """The model's log-probabilities, positions x classes, and a target for each. The prefix is left out."""
        log_probs = model.get_normalized_probs(net_output, log_probs=True)
        target = model.get_targets(sample, net_output)
        if self.ignore_prefix_size:
            log_probs = log_probs[:, self.ignore_prefix_size :]
            target = target[:, self.ignore_prefix_size :]
        return log_probs.flatten(0, -2), target.flatten()

    def compute_accuracy(self, model: BaseFairseqModel, net_output: NetOutput, sample: Sample) -> tuple[Tensor, Tensor]:
        """How many targets have the highest score, and how many there are."""
        log_probs, target = self.get_lprobs_and_target(model, net_output, sample)
        kept = target != self.padding_idx
        return (kept & (log_probs.argmax(-1) == target)).sum(), kept.sum()

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass has its own version of any of these methods of the stock criterion."""
        return any(getattr(type(self), name) is not getattr(StockInterface, name) for name in methods)

    def flags_that_need_forward(self) -> list[str]:
        """The flags of this run that only our `forward` can serve."""
        flags = self._flags_set(*_FIELDS_OF_FORWARD)
        if chosen(self._flags.fuse_projection) == "on":
            flags.append("--fuse-projection on")
        return flags

    def __call__(self, *arguments: Any, **keywords: Any) -> Step:
        self._is_being_called = True
        try:
            step = super().__call__(*arguments, **keywords)
        finally:
            self._is_being_called = False
        if not self._forward_has_run:
            name = type(self).__name__
            self._refuse_without_forward(f"{name} has a forward of its own", [])
            if not self._loss_has_run:
                self._refuse_without_loss(
                    f"{name}.forward never calls xentw's compute_loss", [*arguments, *keywords.values()]
                )
        return step

    def score(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput, reduce: bool) -> Scored:
        self._forward_has_run = True
        if not self.overrides("compute_loss"):
            return self._score_as_stock(model, sample, output, reduce)

        self._call = call = _Call(sample=sample, output=output)
        try:
            loss, nll = self.compute_loss(model, output.net_output, sample, reduce=reduce)
        finally:
            self._call = None
        if not self._loss_has_run:
            self._refuse_without_loss(f"{type(self).__name__}.compute_loss never calls xentw's", [sample])
        scored = call.scored
        if scored is None:  # the reports still need each position's values
            with torch.no_grad():
                scored = dataclasses.replace(self._score_as_stock(model, sample, output, reduce), terms={})
        return dataclasses.replace(scored, loss=loss, terms={**scored.terms, "loss": loss, "nll_loss": nll})

    def _score_as_stock(self, model: BaseFairseqModel, sample: Sample, output: ModelOutput, reduce: bool) -> Scored:
        """Score what an overridden `get_lprobs_and_target` gives, or else the model's own output."""
        if not self.overrides("get_lprobs_and_target"):
            return super().score(model, sample, output, reduce)

        log_probs, target = self.get_lprobs_and_target(model, output.net_output, sample)
        sentences, prefix = len(sample["target"]), self.ignore_prefix_size
        if target.numel() != sample["target"].numel() - sentences * prefix:
            flags = self._flags_set("corpus_weights", "report_median_ppl") + _data_weights([sample])
            self._refuse(flags, f"{type(self).__name__}.get_lprobs_and_target changes the number of positions")
            spare = -target.numel() % sentences  # fill the rows up, though they are sentences no longer
            target = F.pad(target.flatten(), (0, spare), value=self.padding_idx)
            log_probs = F.pad(log_probs.flatten(0, -2), (0, 0, 0, spare))
        target = target.reshape(sentences, -1)
        log_probs = log_probs.reshape(*target.shape, -1)
        if prefix:  # back into place, so that the positions line up with their weights
            target = F.pad(target, (prefix, 0), value=self.padding_idx)
            log_probs = F.pad(log_probs, (0, 0, prefix, 0))
        given = dataclasses.replace(
            output, input_kind="log_probs", given_log_probs=log_probs, obstacle="get_lprobs_and_target is overridden"
        )
        return self.score_targets(model, sample, given, target, reduce)

    @contextlib.contextmanager
    def _without_what_the_model_applied(self, model: BaseFairseqModel) -> Iterator[None]:
        """The output of a model that was loaded for inference has its temperature and soft cap already."""
        module = self.cross_entropy
        temperature, softcap = module.temperature, module.softcap
        if has_trained_distribution(model):
            module.temperature, module.softcap = 1.0, None
        try:
            yield
        finally:
            module.temperature, module.softcap = temperature, softcap

    def _flags_set(self, *names: str) -> list[str]:
        """The flags of those of these fields that do not have their default."""
        fields = [field for field in dataclasses.fields(self.config_class) if field.name in names]
        return [flag_name(field.name) for field in fields if getattr(self._flags, field.name) != field.default]

    def _refuse_without_forward(self, cause: str, more_flags: list[str]) -> None:
        if self._forward_has_run or not self.training:
            return
        if flags := self.flags_that_need_forward() + more_flags:
            raise Refusal(_complaint(flags, cause))

    def _refuse_without_loss(self, cause: str, arguments: Iterable[object]) -> None:
        flags = self._flags_set(*_FIELDS_OF_THE_LOSS) + _data_weights(arguments)
        if self.cross_entropy.convention not in ("nonpad", "fairseq"):  # the default, and what stock code computes
            flags.append("--smoothing-convention")
        self._refuse(flags, cause)

    def _refuse(self, flags: list[str], cause: str) -> None:
        if flags and self.training:  # a checkpoint is still to be validated, whatever flags it has
            raise Refusal(_complaint(flags, cause))


def _complaint(flags: list[str], cause: str) -> str:
    return f"{cause}, so these would do nothing: {', '.join(flags)}. Train without them."


def _data_weights(arguments: Iterable[object]) -> list[str]:
    """The flag behind the weights of a batch among `arguments`, if it has any."""
    samples = [argument for argument in arguments if isinstance(argument, dict)]
    return ["--data-weights"] if any(sample.get("position_weight") is not None for sample in samples) else []


def takes_stock_arguments(constructor: _Constructor) -> _Constructor:
    """Let `__init__(cfg, task)` also be called as the stock criterion's is, and with a config that lacks our fields."""

    def from_config(self: StockInterface, cfg: Flags, task: FairseqTask) -> None:
        constructor(self, _completed(cfg, self.config_class), task)

    def from_values(
        self: StockInterface,
        task: FairseqTask,
        sentence_avg: bool,
        label_smoothing: float,
        ignore_prefix_size: int | None = None,
        report_accuracy: bool | None = None,
    ) -> None:
        cfg = _config_being_built.get()
        from_config(self, Namespace() if cfg is None else cfg, task)
        self.sentence_avg = sentence_avg
        self.eps = label_smoothing
        if ignore_prefix_size is not None:
            self.ignore_prefix_size = ignore_prefix_size
        if report_accuracy is not None:
            self.report_accuracy = report_accuracy

    @functools.wraps(constructor)
    def either(self: StockInterface, *arguments: Any, **keywords: Any) -> None:
        has_config = "cfg" in keywords or any(
            isinstance(argument, FairseqDataclass | DictConfig | Namespace) for argument in arguments
        )
        initialise: Callable[..., None] = from_config if has_config else from_values
        initialise(self, *arguments, **keywords)

    return cast(_Constructor, either)


def _completed(cfg: Flags, config_class: type[FairseqDataclass]) -> Flags:
    """`cfg`, if it has all our fields. One that extends the stock config gets the values that give stock's loss."""
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    given = cfg if isinstance(cfg, DictConfig) else vars(cfg)
    if defaults.keys() - {"_name"} <= set(given):
        return cfg
    return Namespace(**{**defaults, "smoothing_convention": "fairseq", **given})
