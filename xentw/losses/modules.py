"""The cross entropy as modules, which hold their options and class weights."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from xentw._compat.torch import ExactBuffers, is_traced
from xentw.engine import entry
from xentw.engine.arranging import check_options
from xentw.engine.call import Call, Comparison
from xentw.engine.options import Convention, InputKind, Options, Reduction
from xentw.engine.outcome import LossOutput
from xentw.engine.sources import Projection, Second
from xentw.engine.values import check_class_values
from xentw.kernels.choice import BackendName
from xentw.losses.keywords import Keywords, ModuleKeywords

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPTION_NAMES = tuple(Keywords.__annotations__)


class _LossModule(ExactBuffers):
    weight: Tensor | None
    smoothing_prior: Tensor | None
    # A module that was pickled before it had one of these takes the default.
    softcap: float | None = None
    recompute: bool = False
    gradient_samples: int | None = None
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
        recompute: bool = False,
        gradient_samples: int | None = None,
    ) -> None:
        super().__init__()
        check_options(Options(weight=weight, smoothing_prior=smoothing_prior))
        self.register_buffer("weight", weight)
        self.register_buffer("smoothing_prior", smoothing_prior)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.convention = convention
        self.temperature = temperature
        self.softcap = softcap
        self.focal_gamma = focal_gamma
        self.z_loss = z_loss
        self.backend = backend
        self.recompute = recompute
        self.gradient_samples = gradient_samples
        options = Options(**_options_of(self))
        check_options(options)
        if not is_traced(weight, smoothing_prior):
            check_class_values(options)

    def extra_repr(self) -> str:
        names = [name for name in ModuleKeywords.__annotations__ if name != "smoothing_prior"]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class CrossEntropyLoss(_LossModule):
    """`cross_entropy` as a module. Its options are attributes, which may be changed between calls.

    Its weights follow `.to(device)`, but `.half()` does not round them. It samples its gradient only in training mode.

    Args:
        weight: (classes,). This and the other options are those of `cross_entropy`, less the two that `forward` takes.

    >>> import torch
    >>> criterion = CrossEntropyLoss(label_smoothing=0.1)
    >>> criterion(torch.zeros(5, 4), torch.tensor([0, 1, 2, 3, 0]))
    tensor(1.3863)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        dim: int | None = None,
        input_kind: InputKind = "logits",
        **options: "Unpack[ModuleKeywords]",
    ) -> None:
        super().__init__(weight, **options)
        self.dim = dim
        self.input_kind = input_kind
        check_options(Options(**_options_of(self)))

    def forward(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        """The arguments and the result are those of `cross_entropy`."""
        loss, _ = entry.evaluate(_call_of(self, target, position_weight, denominator, self.dim), input)
        return loss

    def evaluate(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
        predict: bool = False,
    ) -> LossOutput:
        """The loss, with what the same pass learns about each position. `predict` asks for the arg-max too.

        >>> import torch
        >>> CrossEntropyLoss().evaluate(torch.eye(3), torch.tensor([0, 0, 2]), predict=True).prediction
        tensor([0, 1, 2])
        """
        return evaluate_terms(
            self, input, target, position_weight=position_weight, denominator=denominator, predict=predict
        )


class LinearCrossEntropyLoss(_LossModule):
    """`linear_cross_entropy` as a module. The projection stays the model's, so that it can be tied to an embedding.

    Args:
        weight: (classes,). This and the other options are those of `linear_cross_entropy`, less those of `forward`.

    >>> import torch
    >>> LinearCrossEntropyLoss()(torch.zeros(5, 8), torch.ones(4, 8), torch.tensor([0, 1, 2, 3, 0]))
    tensor(1.3863)
    """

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
        """The arguments and the result are those of `linear_cross_entropy`."""
        call = _call_of(self, target, position_weight, denominator, None)
        loss, _ = entry.evaluate(call, Projection(hidden, linear_weight, linear_bias))
        return loss


def evaluate_terms(
    module: CrossEntropyLoss,
    scores: Tensor | Projection,
    target: Tensor,
    *,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    predict: bool = False,
    entropy: bool = False,
    second: Second | None = None,
    comparison: Comparison | None = None,
) -> LossOutput:
    """A loss under a module's options, with each term apart: what the criterions and trainers log."""
    call = _call_of(module, target, position_weight, denominator, module.dim)
    call.predict, call.entropy, call.comparison = predict, entropy, comparison
    call.details = True
    _, output = entry.evaluate(call, scores, second)
    assert output is not None
    return output


def describe(
    module: CrossEntropyLoss,
    scores: Tensor | Projection,
    target: Tensor,
    *,
    second: Second | None = None,
    comparison: Comparison | None = None,
) -> str:
    """The backend and the plan of that call, in words. It may wait for the device, so ask once."""
    call = _call_of(module, target, None, None, module.dim)
    call.comparison = comparison
    return entry.describe_call(call, scores, second)


def _options_of(module: _LossModule) -> dict[str, Any]:
    return {name: getattr(module, name) for name in _OPTION_NAMES}


def _call_of(
    module: _LossModule,
    target: Tensor,
    position_weight: Tensor | None,
    denominator: float | Tensor | None,
    dim: int | None,
) -> Call:
    call = Call(target=target, dim=dim, position_weight=position_weight, denominator=denominator, **_options_of(module))
    if not module.training:  # As dropout does, it draws only in training.
        call.gradient_samples = None
    return call
