"""The public losses of two distributions: a student's and a teacher's, or one model's under two dropouts."""

from typing import Any

from torch import Tensor

from xentw.checks import check_choice, check_number, check_tensor
from xentw.engine.options import DIVERGENCES, Divergence, Options, check_options
from xentw.losses.engine import evaluate
from xentw.losses.inputs import Projection

_OF_THE_CALL = ("dim", "position_weight", "denominator")
_OF_CROSS_ENTROPY = Options._fields[: Options._fields.index("divergence")]


def distillation_loss(
    student: Tensor | Projection,
    teacher: Tensor | Projection,
    target: Tensor | None = None,
    *,
    alpha: float = 0.5,
    divergence: Divergence = "forward_kl",
    distillation_temperature: float = 1.0,
    **options: Any,
) -> Tensor:
    """`(1 - alpha) * cross entropy + alpha * weight[y] * T ** 2 * KL`, in nats (Hinton et al., 2015).

    `T` is `distillation_temperature`. With `s = softmax(student / T)` and `t = softmax(teacher / T)`, "forward_kl" is
    `sum(t * log(t / s))`, and "reverse_kl" is `sum(s * log(s / t))`. The teacher gets no gradient. Without `target`
    the loss is `T ** 2 * KL` alone, at every position. `options` are those of `cross_entropy`; `temperature` belongs
    to the cross entropy only, and `softcap` to the student only.

    >>> import torch
    >>> distillation_loss(torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]]), distillation_temperature=2)
    tensor(0.8821)
    """
    check_number("alpha", alpha, most=1)
    check_choice("divergence", divergence, DIVERGENCES)
    chosen, call = _split(
        options, divergence=divergence, alpha=alpha, distillation_temperature=distillation_temperature
    )
    if target is None:
        check_options(chosen)
        chosen = chosen._replace(
            alpha=1.0, weight=None, ignore_index=None, label_smoothing=0.0, focal_gamma=0.0, z_loss=0.0
        )
    return evaluate(chosen, [student, teacher], target, *call).loss


def rdrop_loss(
    first: Tensor | Projection, second: Tensor | Projection, target: Tensor, *, alpha: float = 1.0, **options: Any
) -> Tensor:
    """Both cross entropies `+ alpha * weight[y] * (KL(p, q) + KL(q, p)) / 2`, in nats (Liang et al., 2021).

    `p` and `q` are the two softmaxes, and both get a gradient. `options` are those of `cross_entropy`. A mean counts
    each position once.

    >>> import torch
    >>> rdrop_loss(torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]]), torch.tensor([0]), alpha=5)
    tensor(7.1293)
    """
    check_tensor("target", target)
    chosen, call = _split(options, divergence="rdrop", alpha=alpha)
    return evaluate(chosen, [first, second], target, *call).loss


def _split(options: dict[str, Any], **of_the_pair: Any) -> tuple[Options, list[Any]]:
    call = [options.pop(name, None) for name in _OF_THE_CALL]
    for name in options:
        if name not in _OF_CROSS_ENTROPY:
            raise TypeError(f"{name!r} is not an option of cross_entropy")
    return Options(**options, **of_the_pair), call
