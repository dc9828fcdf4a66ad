"""The public loss functions."""

import torch
from torch import Tensor

from xentw.checks import check_number
from xentw.engine.options import Convention, InputKind, Options, Reduction
from xentw.kernels.choice import BackendName
from xentw.kernels.interface import arithmetic_dtype
from xentw.kernels.tracing import detached
from xentw.losses.engine import evaluate
from xentw.losses.inputs import Projection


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
) -> Tensor:
    """Label-smoothed cross entropy with class weights, in nats.

    With `nll = -log_softmax(input / temperature)`, smoothing `e` and target `y`, a position's loss is by default
    `weight[y] * ((1 - e) * nll[y] + e * mean of nll over the classes other than ignore_index)`.

    Args:
        input: scores, with the classes on axis `dim`; or a `Projection`, which stands for logits.
        target: integers in `input`'s shape less the class axis, or floating-point distributions in `input`'s shape.
        weight: one weight a class.
        position_weight: multiplies each position's loss, and is at least 0; it broadcasts to the positions.
        ignore_index: the target whose positions give no loss and no gradient. None ignores nothing.
        reduction: "mean" divides by the sum of `position_weight * weight[y]`, and gives 0 when that is 0.
        denominator: replaces that divisor, so that the means of a batch's shards add up to the batch's mean.
        label_smoothing: `e`, in [0, 1].
        convention: how smoothing and weights combine. "fairseq" and "torch" are those libraries' forms.
        smoothing_prior: weights for the mean over classes, such as unigram counts; for "nonpad" only.
        temperature: divides the logits.
        softcap: first replaces the logits by `softcap * tanh(logits / softcap)`; -inf stays -inf.
        focal_gamma: multiplies the loss by `(1 - p[y]) ** focal_gamma`.
        z_loss: adds `z_loss * logsumexp ** 2`; for logits only.
        dim: the class axis, required when `input` has more than two.
        input_kind: what `input` holds.
        backend: "auto" takes the fastest that can serve the call.

    Returns:
        A float32 tensor, or float64 for float64 input.

    >>> logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    >>> cross_entropy(logits, torch.tensor([3]), ignore_index=1, label_smoothing=0.2)
    tensor(1.0279)
    """
    options = Options(
        weight, smoothing_prior, ignore_index, reduction, label_smoothing, convention, temperature, softcap,
        focal_gamma, z_loss, backend, input_kind,
    )  # fmt: skip
    return evaluate(options, [input], target, dim, position_weight, denominator).loss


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
) -> Tensor:
    """`cross_entropy(Projection(hidden, linear_weight, linear_bias), target, ...)`: a chunk of logits at a time.

    `hidden` is (..., width), `linear_weight` is (classes, width), and the options are those of `cross_entropy`.
    "sum" and "mean" make the gradients during the forward pass, so evaluate under `torch.no_grad()`.

    >>> linear_cross_entropy(torch.zeros(5, 8), torch.ones(4, 8), torch.tensor([0, 1, 2, 3, 0]))
    tensor(1.3863)
    """
    options = Options(
        weight, smoothing_prior, ignore_index, reduction, label_smoothing, convention, temperature, softcap,
        focal_gamma, z_loss, backend,
    )  # fmt: skip
    projection = Projection(hidden, linear_weight, linear_bias)
    return evaluate(options, [projection], target, None, position_weight, denominator).loss


def label_smoothed_nll_loss(
    lprobs: Tensor,
    target: Tensor,
    epsilon: float,
    ignore_index: int | None = None,
    reduce: bool = True,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """fairseq's function of this name, with class weights. Returns `(loss, nll_loss)`; only `loss` is weighted.

    `target` may have a last axis of length 1. Unreduced results have it if `ignore_index` is given, as fairseq's do.

    >>> label_smoothed_nll_loss(torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([3]), 0.2)
    (tensor(1.0741), tensor(0.9163))
    """
    options = Options(
        weight=weight,
        ignore_index=ignore_index,
        reduction="sum" if reduce else "none",
        label_smoothing=epsilon,
        convention="fairseq",
        input_kind="log_probs",
    )
    if target.dim() == lprobs.dim() and not target.is_floating_point():
        target = target.squeeze(-1)
    loss, nll = evaluate(options, [lprobs], target, -1, details=True)[:2]
    if lprobs.requires_grad and type(nll) is not Tensor:  # a DTensor, which cannot be indexed by class
        unweighted = options._replace(weight=None, reduction="none", label_smoothing=0.0)
        nll = evaluate(unweighted, [lprobs], target, -1).loss
    elif lprobs.requires_grad and not nll.requires_grad:  # the kernels' nll has no gradient
        picked = lprobs.gather(-1, target.long().clamp(0, lprobs.shape[-1] - 1)[..., None])[..., 0]
        nll = torch.where((nll == nll) & (ignore_index is None or target.long() != ignore_index), -picked, nll)
    if reduce:
        return loss, nll.sum()
    return (loss, nll) if ignore_index is None else (loss.unsqueeze(-1), nll.unsqueeze(-1))


def spatial_softmax_with_loss(
    logits: Tensor, labels: Tensor, position_weight: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Caffe2's SpatialSoftmaxWithLoss: `(probabilities, loss)` for N x C x H x W logits and N x H x W labels.

    The loss is the mean over `position_weight`, a label of -1 means "don't care", and `scale` multiplies the loss's
    gradient but not its value. `cross_entropy(..., dim=1, ignore_index=-1)` is the loss without the probabilities.

    >>> probabilities, loss = spatial_softmax_with_loss(torch.zeros(1, 2, 1, 2), torch.tensor([[[1, -1]]]))
    >>> loss
    tensor(0.6931)
    """
    check_number("scale", scale)
    loss = cross_entropy(logits, labels, position_weight=position_weight, ignore_index=-1, dim=1)
    if scale != 1:  # in plain torch, which an exporter keeps
        loss = detached(loss) + scale * torch.where(loss.isinf(), loss, loss - detached(loss))
    return logits.softmax(1, dtype=arithmetic_dtype(logits.dtype)), loss
