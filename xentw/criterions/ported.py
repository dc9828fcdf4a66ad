"""A subclass that was written for the stock criterion, and has had its base class changed.

It inherits stock's `get_lprobs_and_target` and `compute_accuracy`, and has stock's attributes. What its config declares
is its own. Its `compute_loss`, and a task that runs the model itself, reach our loss through `Port.compute_loss`.
Whatever such code does in its own way, a flag that it would bypass stops the run.
"""

import contextlib
import contextvars
import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig as StockConfig
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

import xentw
from xentw.checkpoints.distribution import has_trained_distribution
from xentw.corpora.settings import Flags
from xentw.criterions.batch import Scored
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import changed_flags, chosen, is_flag
from xentw.criterions.model_output.deferred import autocast_dtype
from xentw.criterions.model_output.running import ModelOutput, NetOutput, Sample, read_output
from xentw.criterions.refusing import Refusal
from xentw.criterions.token_loss import TERMS, LabelSmoothedXentWWithTermsConfig

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])

# A stock subclass's constructor passes on a few values, and not the config that they came from.
_config_being_built: contextvars.ContextVar[Flags | None] = contextvars.ContextVar("config", default=None)

_STOCK_FIELDS = {field.name for field in dataclasses.fields(StockConfig)}
# Fields whose flags take effect in our cross entropy, and those that take effect in our `forward`.
_FIELDS_OF_THE_LOSS = (
    *("class_weights", "class_weight_scheme", "corpus_weights", "smoothing_prior", "loss_temperature", "loss_softcap"),
    *("focal_gamma", "z_loss", "loss_backend", "recompute_logits", "gradient_samples"),
)
_FIELDS_OF_FORWARD = (
    *("normalize_by", "report_frequency_bands", "report_median_ppl", "recompute_logits", "gradient_samples"),
)


class Port:
    """Which of the stock criterion's methods `criterion` overrides in `base`, and which flags that could bypass."""

    def __init__(self, criterion: FairseqCriterion, base: type, cfg: Flags, config_class: type) -> None:
        def overrides(method: str) -> bool:
            return getattr(type(criterion), method) is not getattr(base, method)

        self._name = type(criterion).__name__
        self._has_own_forward = overrides("forward")
        self._has_own_log_probs = overrides("get_lprobs_and_target")
        self.has_own_loss = overrides("compute_loss") or self._has_own_log_probs
        self.has_own_accuracy = overrides("compute_accuracy")
        self.reads_every_position = self.has_own_loss or self.has_own_accuracy
        if self._has_own_forward or self.has_own_loss:
            _check_field_names(config_class)
        if self._has_own_forward:
            criterion.register_forward_hook(self._check_own_forward, with_kwargs=True)

        flags_of = functools.partial(changed_flags, LabelSmoothedXentWConfig, cfg)
        terms = criterion.xentw.term_flags
        self._need_sentences = flags_of(["corpus_weights", "report_median_ppl"]) + terms
        self._need_loss = flags_of(_FIELDS_OF_THE_LOSS) + terms
        if cfg.smoothing_convention not in ("nonpad", "fairseq"):  # the default, and what stock code computes
            self._need_loss.append("--smoothing-convention")
        self._need_forward = flags_of(_FIELDS_OF_FORWARD)
        if criterion.xentw.rdrop is not None:
            self._need_forward.append("--rdrop-alpha")
        if chosen(cfg.fuse_projection) == "on":
            self._need_forward.append("--fuse-projection on")

        self.forward_has_run = False
        self._loss_has_run = False
        # While our `forward` calls the subclass's `compute_loss`: the model's output, and what was made of it.
        self._output: ModelOutput | None = None
        self._scored: list[Scored] = []

    def score(self, criterion: FairseqCriterion, sample: Sample, output: ModelOutput, reduce: bool) -> Scored:
        """The loss and the nll of the subclass's `compute_loss`, with each position's values for the reports."""
        self._output = output
        try:
            loss, nll = criterion.compute_loss(output.model, output.net_output, sample, reduce=reduce)
            scored = next((each for each in self._scored if each.batch.sample is sample), None)
        finally:
            self._output, self._scored = None, []
        if not self._loss_has_run:
            cause = f"{self._name}.compute_loss never calls xentw's"
            _refuse(criterion, self._need_loss + _data_weights([sample]), cause)
        if scored is None:
            with torch.no_grad():
                scored = dataclasses.replace(self._score(criterion, sample, output, reduce), terms={})
        outcome = scored.outcome._replace(loss=loss)
        return dataclasses.replace(scored, outcome=outcome, terms=scored.terms | {"loss": loss, "nll_loss": nll})

    def compute_loss(
        self, criterion: FairseqCriterion, model: BaseFairseqModel, net_output: NetOutput, sample: Sample, reduce: bool
    ) -> tuple[Tensor, Tensor]:
        """Our loss of an output that other code hands over, and its nll. Both have a gradient."""
        if self._has_own_forward and not self.forward_has_run:
            _refuse(criterion, self._need_forward, f"{self._name} has a forward of its own")
        elif not self.forward_has_run:
            accuracy = ["--report-accuracy"] if criterion.report_accuracy else []
            _refuse(criterion, self._need_forward + accuracy, "this task runs the model itself")
        self._loss_has_run = True

        output = self._output
        if output is None or net_output is not output.net_output:
            output = read_output(model, net_output, "a task or subclass runs the model itself")
        module = criterion.xentw.cross_entropy
        with _without_what_the_model_applied(module, model):
            scored = self._score(criterion, sample, output, reduce)
            nll = _nll_with_gradient(module, scored)
        if output is self._output:
            self._scored.append(scored)
        return scored.outcome.loss, nll.sum() if reduce else as_column(nll, criterion.ignore_prefix_size)

    def _score(self, criterion: FairseqCriterion, sample: Sample, output: ModelOutput, reduce: bool) -> Scored:
        """Score what an overridden `get_lprobs_and_target` gives, or else the model's own output."""
        if not self._has_own_log_probs:
            return criterion.xentw_score(sample, output, reduce)

        log_probs, target = criterion.get_lprobs_and_target(output.model, output.net_output, sample)
        sentences, prefix = len(sample["target"]), criterion.ignore_prefix_size
        if target.numel() != sample["target"].numel() - sentences * prefix:
            cause = f"{self._name}.get_lprobs_and_target changes the number of positions"
            _refuse(criterion, self._need_sentences + _data_weights([sample]), cause)
            sentences = 1
        # The prefix goes back in as padding, so that the positions line up with their weights.
        target = target.reshape(sentences, -1)
        log_probs = log_probs.reshape(*target.shape, -1)
        if prefix:
            target = F.pad(target, (prefix, 0), value=criterion.padding_idx)
            log_probs = F.pad(log_probs, (0, 0, prefix, 0))
        given = dataclasses.replace(
            output, input_kind="log_probs", given_log_probs=log_probs, obstacle="get_lprobs_and_target is overridden"
        )
        return criterion.xentw_score(sample, given, reduce, target)

    def _check_own_forward(
        self, criterion: FairseqCriterion, arguments: Sequence[object], keywords: dict[str, object], _: object
    ) -> None:
        if self.forward_has_run or self._loss_has_run:
            return
        flags = dict.fromkeys(self._need_forward + self._need_loss + _data_weights([*arguments, *keywords.values()]))
        _refuse(criterion, list(flags), f"{self._name}.forward never calls xentw's compute_loss")


def as_column(values: Tensor, prefix: int) -> Tensor:
    """The stock criterion's layout, from sentences x time: a row for each position after the prefix."""
    return (values[:, prefix:] if prefix else values).reshape(-1, 1)


def _refuse(criterion: FairseqCriterion, flags: list[str], cause: str) -> None:
    if flags and criterion.training:  # A checkpoint can be validated whatever flags it has.
        raise Refusal(f"{cause}, so these would do nothing: {', '.join(flags)}. Train without them.")


def _data_weights(arguments: Iterable[object]) -> list[str]:
    """The flag behind the weights of a batch among `arguments`, if it has any."""
    samples = [argument for argument in arguments if isinstance(argument, dict)]
    return ["--data-weights"] if any(sample.get("position_weight") is not None for sample in samples) else []


@contextlib.contextmanager
def _without_what_the_model_applied(module: xentw.CrossEntropyLoss, model: BaseFairseqModel) -> Iterator[None]:
    """The output of a model that was loaded for inference has its temperature and soft cap already."""
    temperature, softcap = module.temperature, module.softcap
    if has_trained_distribution(model):
        module.temperature, module.softcap = 1.0, None
    try:
        yield
    finally:
        module.temperature, module.softcap = temperature, softcap


def _nll_with_gradient(module: xentw.CrossEntropyLoss, scored: Scored) -> Tensor:
    """Each position's nll. Most callers only log it, so its gradient is computed if the backward pass reaches it."""
    scores, target = scored.batch.scores, scored.target
    dtype = autocast_dtype(target.device)
    options: dict[str, Any] = {
        name: getattr(module, name) for name in ("ignore_index", "temperature", "softcap", "input_kind", "backend")
    }
    tensors = [scores] if isinstance(scores, Tensor) else [scores.hidden, scores.weight, scores.bias]

    def nll_of(*tensors: Tensor) -> Tensor:
        source = tensors[0] if len(tensors) == 1 else xentw.Projection(*tensors)
        with torch.autocast(target.device.type, dtype, enabled=dtype is not None):
            return xentw.cross_entropy(source, target, reduction="none", dim=-1, **options)

    return _GradientOnDemand.apply(scored.outcome.nll, nll_of, *(each for each in tensors if each is not None))


class _GradientOnDemand(torch.autograd.Function):
    """Gives `values`, which equal `function(*tensors)`. Only the backward pass calls that function."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            values = ctx.function(*tensors)
        return None, None, *torch.autograd.grad(values, tensors, gradient)


@contextlib.contextmanager
def building_from(cfg: Flags) -> Iterator[None]:
    """A block within which a constructor that is called as stock's takes its other flags from `cfg`."""
    token = _config_being_built.set(cfg)
    try:
        yield
    finally:
        _config_being_built.reset(token)


def takes_stock_arguments(constructor: _Constructor) -> _Constructor:
    """Let `__init__(cfg, task)` also be called as the stock criterion's is."""

    def from_values(
        self: FairseqCriterion,
        task: FairseqTask,
        sentence_avg: bool,
        label_smoothing: float,
        ignore_prefix_size: int | None = None,
        report_accuracy: bool | None = None,
    ) -> None:
        cfg = _config_being_built.get()
        cfg = StockConfig() if cfg is None else cfg
        constructor(self, cfg, task)
        if not issubclass(config_class_of(type(self), cfg), LabelSmoothedXentWConfig):
            self.ignore_prefix_size, self.report_accuracy = 0, False  # stock's defaults
        self.sentence_avg = sentence_avg
        self.eps = label_smoothing
        if ignore_prefix_size is not None:
            self.ignore_prefix_size = ignore_prefix_size
        if report_accuracy is not None:
            self.report_accuracy = report_accuracy

    @functools.wraps(constructor)
    def either(self: FairseqCriterion, *arguments: Any, **keywords: Any) -> None:
        has_config = "cfg" in keywords or any(isinstance(argument, Flags) for argument in arguments)
        initialise: Callable[..., None] = constructor if has_config else from_values
        initialise(self, *arguments, **keywords)

    return cast(_Constructor, either)


def config_class_of(criterion_class: type, cfg: Flags) -> type:
    """The dataclass that declares the criterion's flags. Which of xentw's it extends says which fields are xentw's."""
    own_type = OmegaConf.get_type(cfg) if isinstance(cfg, DictConfig) else type(cfg)
    for candidate in (own_type, vars(criterion_class).get("__dataclass")):
        if candidate is not None and issubclass(candidate, FairseqDataclass):
            return candidate
    # A criterion with no dataclass has all our flags if its `add_args` calls ours.
    given = cfg if isinstance(cfg, DictConfig) else vars(cfg)
    has_all = all(field.name in given for field in _flag_fields(LabelSmoothedXentWWithTermsConfig))
    return LabelSmoothedXentWWithTermsConfig if has_all else FairseqDataclass


def our_flags(cfg: Flags, config_class: type) -> Flags:
    """`cfg`, if its class extends ours. Any other gives only stock's fields, and the rest are set for stock's loss."""
    given = cfg if isinstance(cfg, DictConfig) else vars(cfg)
    if issubclass(config_class, LabelSmoothedXentWConfig):
        missing = {field.name: field.default for field in _flag_fields(config_class) if field.name not in given}
        return Namespace(**missing, **given) if missing else cfg
    if any(issubclass(config_class, term.config) for term in TERMS):
        raise ValueError(f"{config_class.__name__} extends a term's config, so it must extend LabelSmoothedXentWConfig")
    stocks = {name: given[name] for name in _STOCK_FIELDS if name in given}
    return Namespace(**vars(LabelSmoothedXentWConfig(smoothing_convention="fairseq")) | stocks)


def _check_field_names(config_class: type) -> None:
    """Stop if stock-style code has a field that is xentw's too, since both would act on it."""
    ours = {field.name for base in config_class.__mro__[1:] for field in _flag_fields(base)} - _STOCK_FIELDS
    for field in dataclasses.fields(config_class):
        if field.name in ours and not is_flag(field):
            raise ValueError(
                f"{config_class.__name__}.{field.name} is also one of xentw's flags, so it would act twice. Rename"
                " yours, or keep the stock config as the base. To change xentw's default, declare it with `flag`."
            )


def _flag_fields(config_class: type) -> list[dataclasses.Field[Any]]:
    if not dataclasses.is_dataclass(config_class):
        return []
    return [field for field in dataclasses.fields(config_class) if is_flag(field)]
