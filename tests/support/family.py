"""One call of each kind of loss, for tests that run them all in some other way."""

from types import SimpleNamespace

import torch

import xentw

_ALL = {"ignore_index": 1, "label_smoothing": 0.1, "temperature": 2.0, "focal_gamma": 2.0, "z_loss": 0.01, "softcap": 3}
_MODULE = xentw.CrossEntropyLoss(torch.arange(1.0, 6), dim=-1, label_smoothing=0.1, convention="weighted")


def _tensors(t):
    return {"weight": t.weight, "smoothing_prior": t.weight, "position_weight": t.position_weight}


def _saved_teacher(t):
    classes = torch.stack([t.target, (t.target + 2) % 5], -1)
    return xentw.TopK(classes, (t.position_weight[..., None] / 2).expand(classes.shape).log())


def _token_scores(t):
    scores = xentw.token_scores(xentw.Projection(t.logits, t.matrix), t.target, entropy=True, ignore_index=1)
    log_probs, entropy = scores
    return log_probs + entropy + scores.logsumexp


FAMILY = {
    "plain": lambda t: xentw.cross_entropy(t.logits[0], t.target[0].int(), ignore_index=None, denominator=3),
    "smoothed": lambda t: xentw.cross_entropy(t.logits, t.target, dim=-1, ignore_index=1, label_smoothing=0.1),
    "every option": lambda t: xentw.cross_entropy(t.logits, t.target, dim=-1, **_tensors(t), **_ALL),
    "probs": lambda t: xentw.cross_entropy(
        t.logits.softmax(-1), t.target, dim=-1, input_kind="probs", reduction="none"
    ),
    "soft": lambda t: xentw.cross_entropy(
        t.logits, t.logits.detach().flip(0).softmax(-1), dim=2, **_tensors(t), **_ALL
    ),
    "module": lambda t: _MODULE(t.logits, t.target),
    "fairseq": lambda t: sum(xentw.label_smoothed_nll_loss(t.logits.log_softmax(-1), t.target, 0.1, 1)),
    "spatial": lambda t: xentw.spatial_softmax_with_loss(
        t.logits.mT.contiguous()[:, :, None], t.target[:, None] - 1, scale=2
    )[1],
    "fused": lambda t: xentw.linear_cross_entropy(
        t.logits, t.matrix, t.target, linear_bias=t.matrix[0], **_tensors(t), **_ALL
    ),
    "distillation": lambda t: xentw.distillation_loss(
        t.logits, t.logits.flip(0), t.target, dim=-1, distillation_temperature=3, **_tensors(t), **_ALL
    ),
    "rdrop, fused": lambda t: xentw.rdrop_loss(
        xentw.Projection(t.logits, t.matrix), t.logits.flip(0), t.target, dim=-1, **_tensors(t), **_ALL
    ),
    "fused, recomputed": lambda t: xentw.linear_cross_entropy(t.logits, t.matrix, t.target, recompute=True, **_ALL),
    "jsd": lambda t: xentw.distillation_loss(t.logits, t.logits.flip(0), t.target, dim=-1, divergence="jsd", **_ALL),
    "saved teacher, fused": lambda t: xentw.distillation_loss(
        xentw.Projection(t.logits, t.matrix), _saved_teacher(t), t.target, distillation_temperature=3, **_ALL
    ),
    "token scores, fused": _token_scores,
    "top k": lambda t: xentw.distillation_loss(t.logits, xentw.top_k(t.logits.flip(0), 2), t.target, dim=-1),
    "fused, none": lambda t: xentw.linear_cross_entropy(t.logits, t.matrix, t.target, ignore_index=1, reduction="none"),
}


def inputs(rows, device="cpu"):
    torch.manual_seed(rows)
    return SimpleNamespace(
        logits=torch.randn(2, rows, 5).to(device).requires_grad_(),
        matrix=torch.randn(5, 5).to(device).requires_grad_(),
        target=torch.randint(5, (2, rows)).to(device),
        weight=torch.rand(5).to(device),
        position_weight=torch.rand(2, rows).to(device),
    )


def results(function, tensors):
    """The loss and its gradients."""
    loss = function(tensors)
    return loss, *torch.autograd.grad(3 * loss.sum(), (tensors.logits, tensors.matrix), materialize_grads=True)
