"""Functions with the calls of other libraries' losses."""

import torch
from torch import Tensor

from xentw._compat.torch import detached, needs_plain_torch
from xentw.checks import check_number
from xentw.engine.call import Call
from xentw.engine.entry import evaluate
from xentw.kernels.interface import arithmetic_dtype
from xentw.losses.functional import cross_entropy


def label_smoothed_nll_loss(
    lprobs: Tensor,
    target: Tensor,
    epsilon: float,
    ignore_index: int | None = None,
    reduce: bool = True,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """fairseq's function of this name, with class weights.

    Args:
        lprobs: (..., classes) log-probabilities.
        target: (...) or (..., 1) integers.
        epsilon: the smoothing, in fairseq's convention.
        ignore_index: the target whose positions give no loss.
        reduce: sum over the positions.
        weight: (classes,).

    Returns:
        `(loss, nll_loss)`, of which only `loss` is weighted. Unreduced, they have the positions' shape, and a last
        axis of length 1 if `ignore_index` is given, as fairseq's do.

    >>> label_smoothed_nll_loss(torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([3]), 0.2)
    (tensor(1.0741), tensor(0.9163))
    """
    if target.dim() == lprobs.dim() and not target.is_floating_point():
        target = target.squeeze(-1)
    call = Call(
        target=target,
        dim=-1,
        details=True,
        weight=weight,
        ignore_index=ignore_index,
        reduction="sum" if reduce else "none",
        label_smoothing=epsilon,
        convention="fairseq",
        input_kind="log_probs",
    )
    loss, output = evaluate(call, lprobs)
    assert output is not None
    nll = output.nll
    wants_gradient = lprobs.requires_grad or needs_plain_torch()  # An exported graph may be asked for one later.
    if wants_gradient and (type(nll) is not Tensor or target.is_floating_point()):  # Neither can be indexed by class.
        nll = cross_entropy(lprobs, target, ignore_index=ignore_index, reduction="none", dim=-1, input_kind="log_probs")
    elif wants_gradient:
        nll = _with_a_gradient(nll, lprobs, target.long(), ignore_index)
    if reduce:
        return loss, nll.sum()
    if ignore_index is None:
        return loss, nll
    return loss.unsqueeze(-1), nll.unsqueeze(-1)


def _with_a_gradient(nll: Tensor, lprobs: Tensor, target: Tensor, ignore_index: int | None) -> Tensor:
    """The engine's nll has none. Its zeros and its NaNs stay."""
    picked = lprobs.gather(-1, target.clamp(0, lprobs.shape[-1] - 1)[..., None])[..., 0]
    is_scored = nll == nll
    if ignore_index is not None:
        is_scored = is_scored & (target != ignore_index)
    return torch.where(is_scored, -picked, nll)


def spatial_softmax_with_loss(
    logits: Tensor, labels: Tensor, position_weight: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Caffe2's SpatialSoftmaxWithLoss. `cross_entropy(..., dim=1, ignore_index=-1)` is the loss alone, and faster.

    Args:
        logits: (N, C, H, W).
        labels: (N, H, W) integers, where -1 means "don't care".
        position_weight: (N, H, W). The loss is the mean over these weights.
        scale: multiplies the loss's gradient, but not its value.

    Returns:
        `(probabilities, loss)`: (N, C, H, W), and one number.

    >>> probabilities, loss = spatial_softmax_with_loss(torch.zeros(1, 2, 1, 2), torch.tensor([[[1, -1]]]))
    >>> loss
    tensor(0.6931)
    """
    check_number("scale", scale)
    loss = cross_entropy(logits, labels, position_weight=position_weight, ignore_index=-1, dim=1)
    if scale != 1:  # in plain torch, which an exporter keeps
        loss = detached(loss) + scale * torch.where(loss.isinf(), loss, loss - detached(loss))
    return logits.softmax(1, dtype=arithmetic_dtype(logits.dtype)), loss
