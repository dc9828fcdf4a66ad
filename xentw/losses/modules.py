"""The public loss functions as modules, which hold their options and class weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from xentw.losses.chunks import Projection
from xentw.losses.functional import cross_entropy, linear_cross_entropy
from xentw.losses.options import BackendName, Convention, InputKind, LossOptions, Reduction
from xentw.losses.positions import LossOutput
from xentw.losses.projection import evaluate_projection
from xentw.losses.scores import evaluate_scores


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
        self.focal_gamma = focal_gamma
        self.z_loss = z_loss
        self.backend = backend
        LossOptions(weight=weight, smoothing_prior=smoothing_prior, **self._settings())
        self.register_buffer("weight", weight)
        self.register_buffer("smoothing_prior", smoothing_prior)

    def _settings(self) -> dict[str, Any]:
        names = "ignore_index reduction label_smoothing convention temperature focal_gamma z_loss backend"
        return {name: getattr(self, name) for name in names.split()}

    def _options(self, **others: Any) -> dict[str, Any]:
        return {"weight": self.weight, "smoothing_prior": self.smoothing_prior, **self._settings(), **others}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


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
        LossOptions(input_kind=input_kind, z_loss=self.z_loss)
        self.dim = dim
        self.input_kind = input_kind

    def forward(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        options = self._options(position_weight=position_weight, denominator=denominator)
        return cross_entropy(input, target, dim=self.dim, input_kind=self.input_kind, **options)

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
        others = {"position_weight": position_weight, "denominator": denominator, "input_kind": self.input_kind}
        options = LossOptions(**self._options(**others))
        if isinstance(input, Projection):
            return LossOutput(*evaluate_projection(input, target, options, predict))
        return LossOutput(*evaluate_scores(input, target, self.dim, options, predict))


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
        options = self._options(position_weight=position_weight, denominator=denominator)
        return linear_cross_entropy(hidden, linear_weight, target, linear_bias=linear_bias, **options)
