"""What library.py times. xentw has smoothing and class weights, and so has each peer that takes them."""

import importlib.util
import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from measuring import Step
from problems import (
    COMPILE,
    PAD,
    SMOOTHING,
    Case,
    Head,
    Labels,
    Loss,
    Setting,
    bare_matmuls,
    compiled,
    log_softmax,
    smoothed,
    with_backward,
)
from results import SAMPLED, SAMPLES
from torch import Tensor

import xentw

PLAIN = "plain torch"
ALPHA = 0.5
SAVED_CLASSES = 32
SOFTCAP, FOCAL_GAMMA, Z_LOSS = 30.0, 2.0, 1e-2


def _plain_loss(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    losses = smoothed(log_softmax(logits), target)
    if weight is not None:
        losses = losses * weight[target]
    return losses.masked_fill(target == PAD, 0).sum()


def _stock_loss() -> tuple[str, Loss]:
    if importlib.util.find_spec("fairseq") is None:
        return "stock fairseq's formula", _plain_loss
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
    from fairseq.utils import log_softmax

    def stock(logits: Tensor, target: Tensor) -> Tensor:
        loss, _ = label_smoothed_nll_loss(log_softmax(logits, -1), target, SMOOTHING, PAD)
        return loss

    logging.getLogger().setLevel(logging.WARNING)  # fairseq leaves it at DEBUG
    return "stock fairseq", stock


def loss(setting: Setting) -> Case:
    rows, classes = setting.shape
    x = setting.randn(rows, classes).requires_grad_()
    labels = Labels(setting, [rows], classes)
    stock_name, stock = _stock_loss()
    fast = compiled(_plain_loss, setting)
    losses = {
        stock_name: lambda: stock(x, labels.target),
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), labels.target, **labels.options),
        COMPILE: lambda: fast(x, labels.target, labels.weight),
        "xentw": lambda: xentw.cross_entropy(x, labels.target, backend=setting.backend, **labels.options),
    }
    steps = with_backward(losses, x)
    if setting.device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        scratch = x.detach().clone().requires_grad_()  # Liger overwrites the logits

        def liger() -> Tensor:
            from liger_kernel.transformers import LigerCrossEntropyLoss

            return LigerCrossEntropyLoss(**labels.options)(scratch, labels.target)

        steps |= with_backward({"Liger": liger}, scratch)
    return Case(steps=steps | {"limit: one copy": x.detach().clone})


def sizes(setting: Setting) -> Case:
    rows, classes = setting.shape
    x = setting.randn(rows, classes).requires_grad_()
    labels = Labels(setting, [rows], classes, "mean")
    target, options = labels.target, labels.options
    our_options = options | {"convention": "torch", "backend": setting.backend}
    module = xentw.CrossEntropyLoss(**our_options)
    losses = {
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), target, **options),
        "xentw": lambda: xentw.cross_entropy(x, target, **our_options),
        "xentw's module": lambda: module(x, target),
    }
    return Case(steps=with_backward(losses, x))


def images(setting: Setting) -> Case:
    batch, classes, *pixels = setting.shape
    x = setting.randn(*setting.shape).requires_grad_()
    labels = Labels(setting, [batch, *pixels], classes, "mean")
    our_options = labels.options | {"convention": "torch", "backend": setting.backend}
    losses = {
        "`F.cross_entropy`": lambda: F.cross_entropy(x.float(), labels.target, **labels.options),
        "xentw": lambda: xentw.cross_entropy(x, labels.target, dim=1, **our_options),
    }
    return Case(steps=with_backward(losses, x) | {"limit: one copy": x.detach().clone})


def _fused_loss(head: Head, labels: Labels, setting: Setting, **options: object) -> Callable[[], Tensor]:
    options |= labels.options | {"backend": setting.backend}
    return lambda: xentw.linear_cross_entropy(head.hidden, head.weight, labels.target, **options)


def _plain_fused_loss(head: Head, labels: Labels) -> Callable[[], Tensor]:
    return lambda: labels.weighted_sum(smoothed(head.kept_log_softmax(labels), labels.kept_target))


def fused(setting: Setting) -> Case:
    head = Head(setting)
    labels = Labels(setting, [head.rows], head.classes)
    stock_name, stock = _stock_loss()
    plain = _plain_fused_loss(head, labels)

    def not_fused() -> Tensor:
        logits = F.linear(head.hidden, head.weight)
        return xentw.cross_entropy(logits, labels.target, backend=setting.backend, **labels.options)

    losses = {
        stock_name: lambda: stock(F.linear(head.hidden, head.weight), labels.target),
        COMPILE: compiled(plain, setting),
        "xentw, not fused": not_fused,
        "xentw": _fused_loss(head, labels, setting),
        "xentw, `recompute=True`": _fused_loss(head, labels, setting, recompute=True),
        SAMPLED: _fused_loss(head, labels, setting, gradient_samples=SAMPLES),
    }
    steps = with_backward(losses, head.hidden, head.weight)
    steps |= bare_matmuls(head, labels, forward=1, backward=1)
    steps |= bare_matmuls(head, labels, forward=1, backward=0)
    return Case(
        steps=steps,
        reference=lambda: torch.autograd.grad(plain(), (head.hidden, head.weight)),
    )


def _sampled(head: Head, labels: Labels, setting: Setting) -> Case:
    losses = {
        "xentw": _fused_loss(head, labels, setting),
        SAMPLED: _fused_loss(head, labels, setting, gradient_samples=SAMPLES),
    }
    steps = with_backward(losses, head.hidden, head.weight)
    return Case(
        steps=steps | bare_matmuls(head, labels, forward=1, backward=0),
        subject=SAMPLED,
        reference=lambda: torch.autograd.grad(_plain_fused_loss(head, labels)(), (head.hidden, head.weight)),
    )


def sampled_flat(setting: Setting) -> Case:
    """As at the start of training: a class is about as likely in one row as in another."""
    head = Head(setting, spread=0.1)
    return _sampled(head, Labels(setting, [head.rows], head.classes), setting)


def sampled_confident(setting: Setting) -> Case:
    """As late in training: the target mostly leads, and a few classes hold most of the rest."""
    head = Head(setting, spread=3.0)
    labels = Labels(setting, [head.rows], head.classes)
    with torch.no_grad():
        head.hidden += 16 * head.weight[labels.target]
    return _sampled(head, labels, setting)


def _beside_plain_torch(plain: Loss, ours: Loss, setting: Setting, *leaves: Tensor, others: dict[str, Step]) -> Case:
    steps = with_backward({PLAIN: plain, COMPILE: compiled(plain, setting), "xentw": ours}, *leaves)
    return Case(steps=steps | others, reference=steps[PLAIN])


def _with_options(setting: Setting, plain_losses: Loss, **options: object) -> Case:
    """`plain_losses` gives each position's loss, from float32 logits and the target."""
    head = Head(setting, spread=2.0)
    labels = Labels(setting, [head.rows], head.classes)

    def plain() -> Tensor:
        return labels.weighted_sum(plain_losses(head.kept_logits(labels).float(), labels.kept_target))

    ours = _fused_loss(head, labels, setting, convention="fairseq", **options)
    limit = bare_matmuls(head, labels, forward=1, backward=1)
    return _beside_plain_torch(plain, ours, setting, head.hidden, head.weight, others=limit)


def capped(setting: Setting) -> Case:
    """With Gemma 2's soft cap."""

    def losses(logits: Tensor, target: Tensor) -> Tensor:
        return smoothed(log_softmax(SOFTCAP * torch.tanh(logits / SOFTCAP)), target)

    return _with_options(setting, losses, softcap=SOFTCAP)


def focal_and_z_loss(setting: Setting) -> Case:
    def losses(logits: Tensor, target: Tensor) -> Tensor:
        logsumexp = logits.logsumexp(-1)
        log_p = logits - logsumexp[:, None]
        of_target = log_p.gather(-1, target[:, None]).squeeze(-1).exp()
        return (1 - of_target) ** FOCAL_GAMMA * smoothed(log_p, target) + Z_LOSS * logsumexp**2

    return _with_options(setting, losses, focal_gamma=FOCAL_GAMMA, z_loss=Z_LOSS)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _with_divergence(log_s: Tensor, divergence: Tensor, labels: Labels) -> Tensor:
    return labels.weighted_sum((1 - ALPHA) * smoothed(log_s, labels.kept_target) + ALPHA * divergence)


def _distilled(
    student: Head, teacher: xentw.Projection | xentw.TopK, labels: Labels, setting: Setting, **options: object
) -> Tensor:
    options |= labels.options | {"alpha": ALPHA, "convention": "fairseq", "backend": setting.backend}
    return xentw.distillation_loss(xentw.Projection(student.hidden, student.weight), teacher, labels.target, **options)


def _live_teacher(setting: Setting, name: str, divergence: Callable[[Tensor, Tensor], Tensor]) -> Case:
    student, teacher = Head(setting), Head(setting, learns=False)
    labels = Labels(setting, [student.rows], student.classes)

    def plain() -> Tensor:
        log_s, log_t = student.kept_log_softmax(labels), teacher.kept_log_softmax(labels)
        return _with_divergence(log_s, divergence(log_t, log_s), labels)

    def ours() -> Tensor:
        return _distilled(student, xentw.Projection(teacher.hidden, teacher.weight), labels, setting, divergence=name)

    limit = bare_matmuls(student, labels, forward=2, backward=1)
    return _beside_plain_torch(plain, ours, setting, student.hidden, student.weight, others=limit)


def distillation(setting: Setting) -> Case:
    return _live_teacher(setting, "forward_kl", _kl)


def jsd(setting: Setting) -> Case:
    def divergence(log_t: Tensor, log_s: Tensor) -> Tensor:
        t, s = log_t.exp(), log_s.exp()
        log_m = ((t + s) / 2).log()
        return (t * (log_t - log_m) + s * (log_s - log_m)).sum(-1) / 2

    return _live_teacher(setting, "jsd", divergence)


def saved_teacher(setting: Setting) -> Case:
    student = Head(setting)
    labels = Labels(setting, [student.rows], student.classes)
    # Distinct classes in each row, which hold about nine tenths of the teacher's probability.
    count = min(SAVED_CLASSES, student.classes // 2)
    shares = torch.linspace(0, 1, count + 1, dtype=torch.float64)
    spare = student.classes - count
    edges = torch.arange(count + 1) + ((spare + 1) ** shares - 1 if setting.zipf else spare * shares).round().long()
    classes = (edges[:-1] + torch.randint(2**31, (student.rows, count)) % edges.diff()).to(setting.device)
    log_probs = (2 * torch.randn(student.rows, count, device=setting.device)).log_softmax(-1) - 0.1

    def with_the_rest(chosen: Tensor) -> Tensor:
        return torch.cat([chosen, (-chosen.exp().sum(-1, keepdim=True)).log1p()], -1)

    def plain() -> Tensor:
        log_s = student.kept_log_softmax(labels)
        chosen = log_s.gather(-1, labels.kept_rows(classes))
        return _with_divergence(log_s, _kl(with_the_rest(labels.kept_rows(log_probs)), with_the_rest(chosen)), labels)

    def ours(**options: object) -> Tensor:
        return _distilled(student, xentw.TopK(classes, log_probs), labels, setting, **options)

    leaves = student.hidden, student.weight
    others = with_backward({SAMPLED: lambda: ours(gradient_samples=SAMPLES)}, *leaves)
    others |= bare_matmuls(student, labels, forward=1, backward=1)
    return _beside_plain_torch(plain, ours, setting, *leaves, others=others)


def token_scores(setting: Setting) -> Case:
    """A policy gradient with a bonus for entropy. The logits are not kept, so backward projects them again."""
    head = Head(setting)
    labels = Labels(setting, [head.rows], head.classes)
    advantage = torch.randn(head.rows, device=setting.device)

    def plain() -> Tensor:
        log_p = head.kept_log_softmax(labels)
        chosen = log_p.gather(-1, labels.kept_target[:, None]).squeeze(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        return -(labels.kept_rows(advantage) * chosen + 0.1 * entropy).sum()

    def ours() -> Tensor:
        scores = xentw.token_scores(
            xentw.Projection(head.hidden, head.weight),
            labels.target,
            entropy=True,
            ignore_index=PAD,
            backend=setting.backend,
        )
        return -(advantage * scores.log_probs + 0.1 * scores.entropy).sum()

    limit = bare_matmuls(head, labels, forward=2, backward=1)
    return _beside_plain_torch(plain, ours, setting, head.hidden, head.weight, others=limit)


def rdrop(setting: Setting) -> Case:
    """Two passes of one model, which share the output matrix."""
    head = Head(setting)
    second = (head.hidden.detach() + 0.3 * torch.randn_like(head.hidden)).requires_grad_()
    labels = Labels(setting, [head.rows], head.classes)

    def plain() -> Tensor:
        log_p = head.kept_log_softmax(labels)
        log_q = log_softmax(F.linear(labels.kept_rows(second), head.weight))
        divergence = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2
        own = smoothed(log_p, labels.kept_target) + smoothed(log_q, labels.kept_target)
        return labels.weighted_sum(own + ALPHA * divergence)

    def ours() -> Tensor:
        passes = xentw.Projection(head.hidden, head.weight), xentw.Projection(second, head.weight)
        options = labels.options | {"alpha": ALPHA, "convention": "fairseq", "backend": setting.backend}
        return xentw.rdrop_loss(*passes, labels.target, **options)

    limit = bare_matmuls(head, labels, forward=2, backward=2)
    return _beside_plain_torch(plain, ours, setting, head.hidden, second, head.weight, others=limit)
