"""The cross entropy as modules, which hold their options and class weights."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from xentw._compat.torch import ExactBuffers, detached, is_traced
from xentw.engine import entry
from xentw.engine.call import Request
from xentw.engine.description import describe_request
from xentw.engine.options import Convention, InputKind, Options, Reduction, check_options
from xentw.engine.outcome import Outcome
from xentw.engine.sources import Pairing, Projection
from xentw.engine.values import check_class_values
from xentw.kernels.choice import BackendName
from xentw.losses.keywords import ModuleKeywords

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LossOutput(NamedTuple):
    """A loss. The rest have the target's shape, no gradient, and 0 where it is ignored."""

    loss: Tensor
    nll: Tensor  # neither weighted nor smoothed
    weight: Tensor  # position_weight * weight[y], whose sum is the mean's divisor
    prediction: Tensor | None  # the first class with the highest score, if asked for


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
        check_options(options_of(self))
        if not is_traced(weight, smoothing_prior):
            check_class_values(options_of(self))

    def extra_repr(self) -> str:
        names = [name for name in ModuleKeywords.__annotations__ if name != "smoothing_prior"]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class CrossEntropyLoss(_LossModule):
    """`cross_entropy` as a module. Its options are attributes, which may be changed between calls.

    Its weights follow `.to(device)`, but `.half()` does not round them.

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
        check_options(options_of(self))

    def forward(
        self,
        input: Tensor | Projection,
        target: Tensor,
        *,
        position_weight: Tensor | None = None,
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        """The arguments and the result are those of `cross_entropy`."""
        return entry.compute_loss(_request(self, input, target, position_weight, denominator))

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
        found = evaluate_terms(
            self, input, target, position_weight=position_weight, denominator=denominator, predict=predict
        )
        return LossOutput(loss=found.loss, nll=found.nll, weight=found.weight, prediction=found.prediction)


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
        request = Request(
            options=options_of(self),
            input=Projection(hidden, linear_weight, linear_bias),
            target=target,
            position_weight=position_weight,
            denominator=denominator,
        )
        return entry.compute_loss(request)


def options_of(module: _LossModule) -> Options:
    return Options(
        weight=module.weight,
        smoothing_prior=module.smoothing_prior,
        ignore_index=module.ignore_index,
        reduction=module.reduction,
        label_smoothing=module.label_smoothing,
        convention=module.convention,
        temperature=module.temperature,
        softcap=module.softcap,
        focal_gamma=module.focal_gamma,
        z_loss=module.z_loss,
        input_kind=module.input_kind,
        backend=module.backend,
        recompute=module.recompute,
        gradient_samples=module.gradient_samples,
    )


def evaluate_terms(
    module: CrossEntropyLoss,
    scores: Tensor | Projection,
    target: Tensor,
    *,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    predict: bool = False,
    entropy: bool = False,
    pairing: Pairing | None = None,
) -> Outcome:
    """A loss under a module's options, with each term apart: what the criterions and trainers log."""
    request = _request(module, scores, target, position_weight, denominator)
    request.predict, request.entropy, request.pairing = predict, entropy, pairing
    outcome = entry.evaluate(request)
    return outcome.changed(outcome.loss, detached)


def describe(
    module: CrossEntropyLoss, scores: Tensor | Projection, target: Tensor, pairing: Pairing | None = None
) -> str:
    """The backend and the plan of that call, in words. It may wait for the device, so ask once."""
    request = _request(module, scores, target, None, None)
    request.pairing = pairing
    return describe_request(request)


def _request(
    module: CrossEntropyLoss,
    scores: Tensor | Projection,
    target: Tensor,
    position_weight: Tensor | None,
    denominator: float | Tensor | None,
) -> Request:
    return Request(
        options=options_of(module),
        input=scores,
        target=target,
        dim=module.dim,
        position_weight=position_weight,
        denominator=denominator,
    )
