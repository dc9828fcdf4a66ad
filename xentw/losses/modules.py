"""The public loss functions as modules, which hold their options and class weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from xentw.engine.options import Convention, InputKind, Options, Reduction, check_class_values, check_options
from xentw.kernels.choice import BackendName
from xentw.kernels.tracing import detached, is_traced
from xentw.losses.engine import evaluate
from xentw.losses.inputs import Projection
from xentw.losses.reference import Outcome

_SETTINGS = Options._fields[2 : Options._fields.index("input_kind")]  # the attributes of both modules


class LossOutput(NamedTuple):
    """A loss. The rest have the target's shape, no gradient, and 0 where it is ignored."""

    loss: Tensor
    nll: Tensor  # neither weighted nor smoothed
    weight: Tensor  # position_weight * weight[y], whose sum is the mean's divisor
    prediction: Tensor | None  # the first class with the highest score, if asked for


class ExactBuffers(nn.Module):
    """Its own buffers follow it to a device but keep their dtype: in float16, 1.0003 is 1 and 70000 is inf."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, exact in before.items():
            converted = self._buffers[name]
            if exact is not None and converted is not None and converted.dtype != exact.dtype:
                self._buffers[name] = exact.to(converted.device)
        return self


class _LossModule(ExactBuffers):
    weight: Tensor | None
    smoothing_prior: Tensor | None
    softcap: float | None = None  # for a module that was pickled without one
    input_kind: InputKind = "logits"

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        convention: Convention = "nonpad",
        smoothing_prior: Tensor | None = None,
        temperature: float = 1.0,
        softcap: float | None = None,
        focal_gamma: float = 0.0,
        z_loss: float = 0.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.convention = convention
        self.temperature = temperature
        self.softcap = softcap
        self.focal_gamma = focal_gamma
        self.z_loss = z_loss
        self.backend = backend
        options = Options(weight, smoothing_prior, *[getattr(self, name) for name in _SETTINGS])
        check_options(options)
        if not is_traced(weight, smoothing_prior):
            check_class_values(options)
        self.register_buffer("weight", weight)
        self.register_buffer("smoothing_prior", smoothing_prior)

    def _options(self) -> Options:
        return Options(self.weight, self.smoothing_prior, *[getattr(self, name) for name in (*_SETTINGS, "input_kind")])

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _SETTINGS)


class CrossEntropyLoss(_LossModule):
    """`cross_entropy` as a module. Its options are attributes, which may be changed between calls."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        dim: int | None = None,
        input_kind: InputKind = "logits",
        **options: Any,
    ) -> None:
        """`options` are those of `cross_entropy`, less the two that `forward` takes."""
        super().__init__(weight, **options)
        self.dim = dim
        self.input_kind = input_kind
        check_options(self._options())

    def forward(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        return evaluate(self._options(), [input], target, self.dim, position_weight, denominator).loss

    def evaluate(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
        predict: bool = False,
    ) -> LossOutput:
        """The loss, with what the same pass learns about each position."""
        found = evaluate(self._options(), [input], target, self.dim, position_weight, denominator, True, predict)
        return LossOutput(found.loss, detached(found.nll), detached(found.weight), found.prediction)


class LinearCrossEntropyLoss(_LossModule):
    """`linear_cross_entropy` as a module. The projection stays the model's, so that it can be tied to an embedding."""

    def forward(
        self,
        hidden: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        projection = Projection(hidden, linear_weight, linear_bias)
        return evaluate(self._options(), [projection], target, None, position_weight, denominator).loss


def evaluate_pair(
    module: CrossEntropyLoss,
    first: Tensor | Projection,
    second: Tensor | Projection,
    target: Tensor,
    *,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    predict: bool = False,
    **of_the_pair: Any,
) -> Outcome:
    """A pair loss under a module's options, with each term apart.

    `of_the_pair` holds `alpha`, `divergence` ("rdrop" too) and perhaps `distillation_temperature`.
    """
    options = module._options()._replace(**of_the_pair)
    loss, *rest = evaluate(options, [first, second], target, module.dim, position_weight, denominator, True, predict)
    return Outcome(loss, *[None if vector is None else detached(vector) for vector in rest])
