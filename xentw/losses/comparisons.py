"""The losses that compare two distributions: a student's and a teacher's, or one model's under two dropouts."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xentw.checks import check_number
from xentw.engine.arranging import check_options, extent_of
from xentw.engine.call import Call, Comparison
from xentw.engine.entry import evaluate
from xentw.engine.options import Options
from xentw.engine.sources import Projection, TopK, rows_of
from xentw.losses.keywords import Keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPTION_NAMES = tuple(Keywords.__annotations__)


def distillation_loss(
    student: Tensor | Projection,
    teacher: Tensor | Projection | TopK,
    target: Tensor | None = None,
    *,
    alpha: float = 0.5,
    divergence: str = "forward_kl",
    distillation_temperature: float = 1.0,
    jsd_beta: float = 0.5,
    dim: int | None = None,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    **options: "Unpack[Keywords]",
) -> Tensor:
    """`(1 - alpha) * cross entropy + alpha * weight[y] * T ** 2 * divergence`, in nats (Hinton et al., 2015).

    With `s = softmax(student / T)`, `t = softmax(teacher / T)` and `m = jsd_beta * t + (1 - jsd_beta) * s`:

        forward_kl  KL(t, s) = sum(t * log(t / s))
        reverse_kl  KL(s, t)
        jsd         jsd_beta * KL(t, m) + (1 - jsd_beta) * KL(s, m)

    Args:
        student: scores with the classes on axis `dim`, or a `Projection`.
        teacher: the same shape, though a `Projection` may have another width. It gets no gradient. For a `TopK`, saved
            at `T`, the outcomes are its K classes and all the others together.
        target: integers in the positions' shape. Without it the loss is `T ** 2 * divergence`, at every position.
        alpha: the teacher's share, in [0, 1].
        divergence: one of those above.
        distillation_temperature: `T`.
        jsd_beta: the teacher's share of the mixture, in (0, 1).
        dim: as for `cross_entropy`, and so are `position_weight`, `denominator` and the other `options`. `temperature`
            belongs to the cross entropy only, and `softcap` to the student only.

    Returns:
        One number, or one a position with `reduction="none"`.

    >>> import torch
    >>> distillation_loss(torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]]), distillation_temperature=2)
    tensor(0.8821)
    """
    _check_names(options)
    if target is None:  # The divergence alone, with a stand-in target that neither weighs nor ignores a position.
        check_options(Options(**options))
        check_number("alpha", alpha, most=1)
        shape, axis, _ = extent_of(student, dim, options.get("input_kind", "logits"))
        target = torch.zeros(shape[:axis] + shape[axis + 1 :], dtype=torch.int64, device=rows_of(student).device)
        alpha = 1.0
        options.update(
            {"weight": None, "ignore_index": None, "label_smoothing": 0.0, "focal_gamma": 0.0, "z_loss": 0.0}
        )
    call = Call(target=target, dim=dim, position_weight=position_weight, denominator=denominator, **options)
    call.comparison = Comparison(
        alpha=alpha, divergence=divergence, jsd_beta=jsd_beta, temperature=distillation_temperature
    )
    loss, _ = evaluate(call, student, teacher)
    return loss


def rdrop_loss(
    first: Tensor | Projection,
    second: Tensor | Projection,
    target: Tensor,
    *,
    alpha: float = 1.0,
    dim: int | None = None,
    position_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    **options: "Unpack[Keywords]",
) -> Tensor:
    """Both cross entropies `+ alpha * weight[y] * (KL(p, q) + KL(q, p)) / 2`, in nats (Liang et al., 2021).

    Args:
        first: scores with the classes on axis `dim`, or a `Projection`. Their softmax is `p`.
        second: the same shape. Their softmax is `q`, and they get a gradient too.
        target: integers in the positions' shape.
        alpha: the weight of the divergence.
        dim: as for `cross_entropy`, and so are `position_weight`, `denominator` and the other `options`.

    Returns:
        One number, or one a position with `reduction="none"`. A mean counts each position once.

    >>> import torch
    >>> rdrop_loss(torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]]), torch.tensor([0]), alpha=5)
    tensor(7.1293)
    """
    _check_names(options)
    call = Call(target=target, dim=dim, position_weight=position_weight, denominator=denominator, **options)
    call.comparison = Comparison(alpha=alpha, symmetric=True)
    loss, _ = evaluate(call, first, second)
    return loss


def _check_names(keywords: Keywords) -> None:
    for name in keywords:
        if name not in _OPTION_NAMES:
            raise TypeError(f"{name!r} is not an option of cross_entropy")
