"""The cross entropy as a function."""

from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.entry import evaluate
from xentw.engine.options import Convention, InputKind, Reduction
from xentw.engine.sources import Projection
from xentw.kernels.choice import BackendName


def cross_entropy(
    input: Tensor | Projection,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    position_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    denominator: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    convention: Convention = "nonpad",
    smoothing_prior: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    focal_gamma: float = 0.0,
    z_loss: float = 0.0,
    dim: int | None = None,
    input_kind: InputKind = "logits",
    backend: BackendName = "auto",
    recompute: bool = False,
    gradient_samples: int | None = None,
) -> Tensor:
    """Label-smoothed cross entropy with class weights, in nats.

    With `nll = -log_softmax(input / temperature)`, smoothing `e` and target `y`, a position's loss is by default
    `weight[y] * ((1 - e) * nll[y] + e * mean of nll over the classes other than ignore_index)`.

    Args:
        input: scores, with the classes on axis `dim`; or a `Projection`, which stands for logits. With many rows,
            its gradients may be made during the forward pass, so evaluate under `torch.no_grad()`.
        target: integers in `input`'s shape less the class axis, or floating-point distributions in `input`'s shape.
        weight: (classes,), each at least 0.
        position_weight: multiplies each position's loss, and is at least 0; it broadcasts to the positions.
        ignore_index: the target whose positions give no loss and no gradient. None ignores nothing.
        reduction: "mean" divides by the sum of `position_weight * weight[y]`, and gives 0 when that is 0.
        denominator: replaces that divisor, so that the means of a batch's shards add up to the batch's mean.
        label_smoothing: `e`, in [0, 1].
        convention: how smoothing and weights combine. "fairseq" and "torch" are those libraries' forms.
        smoothing_prior: (classes,), weights for the mean over classes, such as unigram counts; for "nonpad" only.
        temperature: divides the logits.
        softcap: first replaces the logits by `softcap * tanh(logits / softcap)`; -inf stays -inf.
        focal_gamma: multiplies the loss by `(1 - p[y]) ** focal_gamma`.
        z_loss: adds `z_loss * weight[y] * logsumexp ** 2`; for logits only.
        dim: the class axis, required when `input` has more than two.
        input_kind: what `input` holds.
        backend: "auto" takes the fastest that can serve the call.
        recompute: for a `Projection`, use the least memory, at the price of a fourth matmul.
        gradient_samples: for a `Projection`, draw an unbiased gradient from about this many classes a position, which
            saves two matmuls of three. The loss stays exact. It draws from torch's generator, as dropout does.

    Returns:
        One number, or one a position with `reduction="none"`: float32, or float64 for float64 input.

    >>> import torch
    >>> logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    >>> cross_entropy(logits, torch.tensor([3]), ignore_index=1, label_smoothing=0.2)
    tensor(1.0279)
    """
    call = Call(
        target=target,
        dim=dim,
        position_weight=position_weight,
        denominator=denominator,
        weight=weight,
        smoothing_prior=smoothing_prior,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        convention=convention,
        temperature=temperature,
        softcap=softcap,
        focal_gamma=focal_gamma,
        z_loss=z_loss,
        input_kind=input_kind,
        backend=backend,
        recompute=recompute,
        gradient_samples=gradient_samples,
    )
    loss, _ = evaluate(call, input)
    return loss


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    position_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    denominator: float | Tensor | None = None,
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
) -> Tensor:
    """`cross_entropy(Projection(hidden, linear_weight, linear_bias), target, ...)`, whose options it takes.

    A "sum" or a "mean" of many rows makes its gradients during the forward pass, so evaluate under `torch.no_grad()`.

    Args:
        hidden: (..., width).
        linear_weight: (classes, width).
        target: (...) integers.
        linear_bias: (classes,).

    Returns:
        One number, or one a position with `reduction="none"`.

    >>> import torch
    >>> linear_cross_entropy(torch.zeros(5, 8), torch.ones(4, 8), torch.tensor([0, 1, 2, 3, 0]))
    tensor(1.3863)
    """
    return cross_entropy(
        Projection(hidden, linear_weight, linear_bias),
        target,
        position_weight=position_weight,
        denominator=denominator,
        weight=weight,
        smoothing_prior=smoothing_prior,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        convention=convention,
        temperature=temperature,
        softcap=softcap,
        focal_gamma=focal_gamma,
        z_loss=z_loss,
        backend=backend,
        recompute=recompute,
        gradient_samples=gradient_samples,
    )
