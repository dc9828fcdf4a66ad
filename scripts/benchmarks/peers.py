"""A language model's head: xentw beside the other libraries that fuse a projection with its loss.

All compute the plain cross entropy, since some peers have no smoothing or class weights. A peer has every advantage
that xentw takes: it is given only the rows that are not padding, and a vocabulary that is padded to a multiple of 64.
"""

import importlib.util
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from problems import COMPILE, PAD, Case, Head, Labels, Setting, bare_matmuls, compiled, relative_error, with_backward
from results import SAMPLED, SAMPLES
from torch import Tensor

import xentw

Peer = Callable[[Tensor, Tensor, Tensor], Tensor]  # the summed loss of hidden states, an output matrix and a target
_ALIGNMENT = 64
_CHECKED = 256  # the positions whose gradient is compared with a reference, as is that of their likeliest classes
_REFERENCE_ROWS = 512


def _plain(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction="sum")


def _chunked_by_torch(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()  # without them it does not fuse
    return F.linear_cross_entropy(hidden, weight, target, reduction="sum", options=options)


def _liger(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, target)


def _cut(implementation: str) -> Peer:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy(hidden, weight, target, reduction="sum", impl=implementation)

    return loss


def _peers_at_hand(setting: Setting) -> dict[str, Peer]:
    found = {"plain torch": _plain, COMPILE: compiled(_plain, setting)}
    if hasattr(F, "linear_cross_entropy"):
        found["`F.linear_cross_entropy`"] = _chunked_by_torch
    if importlib.util.find_spec("liger_kernel"):
        found["Liger"] = _liger
    if importlib.util.find_spec("cut_cross_entropy"):
        found["Cut Cross-Entropy"] = _cut("cce")  # which drops the smallest entries of the gradient
        found["Cut Cross-Entropy, exact"] = _cut("cce_exact")
    return found


def _error_against_float32(head: Head, labels: Labels) -> Callable[[Sequence[Tensor]], float]:
    """The larger relative error of the two gradients, in some of their rows. Few logits are held at a time."""
    hidden, weight = labels.kept_rows(head.hidden.detach()), head.weight.detach()

    def of_logits(rows: Tensor, target: Tensor) -> Tensor:
        gradient = F.linear(rows, weight).float().softmax(-1)
        gradient[torch.arange(len(target)), target] -= 1
        return gradient

    first_rows = of_logits(hidden[:_CHECKED], labels.kept_target[:_CHECKED])
    blocks = zip(first_rows.split(8192, dim=1), weight.split(8192), strict=True)
    of_hidden = sum(block @ part.float() for block, part in blocks)
    classes = torch.cat([labels.kept_target[:_CHECKED], first_rows.argmax(-1)]).unique()  # each has a large gradient
    chunks = zip(hidden.split(_REFERENCE_ROWS), labels.kept_target.split(_REFERENCE_ROWS), strict=True)
    of_weight = sum(of_logits(rows, target)[:, classes].T @ rows.float() for rows, target in chunks)

    def error_of(gradients: Sequence[Tensor]) -> float:
        found_of_hidden, found_of_weight = gradients
        found = found_of_hidden[labels.kept[:_CHECKED]], found_of_weight[classes]
        return relative_error(found, [of_hidden, of_weight])

    return error_of


def peers(setting: Setting) -> Case:
    head = Head(setting, spread=3.0)  # with flat logits, an error in the softmax would not show in the gradient
    labels = Labels(setting, [head.rows], head.classes)
    aligned = head.weight
    if padding := -head.classes % _ALIGNMENT:
        aligned = F.pad(head.weight.detach(), (0, 0, 0, padding)).requires_grad_()
    losses = {
        name: lambda peer=peer: peer(labels.kept_rows(head.hidden), aligned, labels.kept_target)
        for name, peer in _peers_at_hand(setting).items()
    }
    steps = with_backward(losses, head.hidden, aligned)

    options = {"ignore_index": PAD, "reduction": "sum", "backend": setting.backend}
    exact = xentw.CrossEntropyLoss(**options)
    modules = {
        "xentw": exact,
        "xentw, `recompute=True`": xentw.CrossEntropyLoss(recompute=True, **options),
        SAMPLED: xentw.CrossEntropyLoss(gradient_samples=SAMPLES, **options),
    }

    def not_fused() -> Tensor:
        return exact(F.linear(labels.kept_rows(head.hidden), aligned), labels.kept_target)

    projection = xentw.Projection(head.hidden, head.weight)
    fused = {name: lambda module=module: module(projection, labels.target) for name, module in modules.items()}
    steps |= with_backward({"xentw, not fused": not_fused}, head.hidden, aligned)
    steps |= with_backward(fused, head.hidden, head.weight)
    return Case(steps=steps | _limit_if_it_fits(head, labels), error_of=_error_against_float32(head, labels))


def _limit_if_it_fits(head: Head, labels: Labels) -> dict[str, Callable[[], object]]:
    """The limit holds all the logits throughout, which must not be why another step runs out of memory."""
    if head.hidden.is_cuda:
        _, total_bytes = torch.cuda.mem_get_info()
        if head.rows * head.classes * head.hidden.itemsize > total_bytes / 16:
            return {}
    return bare_matmuls(head, labels, forward=1, backward=1)
