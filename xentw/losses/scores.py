"""Numbers for each position that a loss of one's own can be built from, without all the logits in memory."""

from typing import NamedTuple

from torch import Tensor

from xentw.checks import check_tensor
from xentw.engine.call import Request
from xentw.engine.entry import compute_scores, has_dtensor
from xentw.engine.options import Options
from xentw.engine.projection.top_k import likeliest
from xentw.engine.sources import Distillation, Ensemble, Projection, TopK, rows_of
from xentw.kernels.choice import BackendName


class TokenScores(NamedTuple):
    """Both have a gradient, and are float32, or float64 for float64 input."""

    log_probs: Tensor  # in the shape of the classes that were asked for
    entropy: Tensor | None  # in the positions' shape, if it was asked for


def token_scores(
    input: Tensor | Projection,
    classes: Tensor,
    *,
    entropy: bool = False,
    ignore_index: int | None = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    dim: int | None = None,
    backend: BackendName = "auto",
    recompute: bool = False,
) -> TokenScores:
    """The log-probabilities of chosen classes, and each position's entropy, in nats.

    Args:
        input: logits with the classes on axis `dim`, or a `Projection`.
        classes: integers in the positions' shape, or with one more axis of K classes a position.
        entropy: also give the entropy.
        ignore_index: an entry of `classes` that gives 0. A position with nothing else has an entropy of 0 too.
        temperature: as for `cross_entropy`, and so are `softcap`, `dim`, `backend` and `recompute`.

    >>> import torch
    >>> logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    >>> token_scores(logits, torch.tensor([[3, 0]]), entropy=True)
    TokenScores(log_probs=tensor([[-0.9163, -2.3026]]), entropy=tensor([1.2799]))
    """
    options = Options(
        ignore_index=ignore_index,
        reduction="none",
        temperature=temperature,
        softcap=softcap,
        backend=backend,
        recompute=recompute,
    )
    check_tensor("classes", classes)
    lines, positions = compute_scores(Request(options=options, input=input, dim=dim, chosen=classes, entropy=entropy))
    if not entropy:
        return TokenScores(log_probs=lines.T.reshape(classes.shape), entropy=None)
    return TokenScores(log_probs=lines[:-1].T.reshape(classes.shape), entropy=lines[-1].reshape(positions))


def top_k(input: Tensor | Projection | Ensemble, k: int, *, temperature: float = 1.0) -> TopK:
    """Each position's `k` likeliest classes, likeliest first, as a teacher for `distillation_loss`. No gradient.

    Args:
        input: (..., classes) logits, or a `Projection`, whose logits are computed a chunk at a time.
        k: at most the number of classes.
        temperature: divides the logits. Distil at the same one.

    Returns:
        `classes` in int64 and `log_probs` in float32, each (..., k).

    >>> import torch
    >>> top_k(torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), 2)
    TopK(classes=tensor([[3, 2]]), log_probs=tensor([[-0.9163, -1.2040]]))
    """
    if has_dtensor(Request(options=Options(), input=rows_of(input), pairing=Distillation(teacher=input))):
        raise ValueError("top_k takes no DTensors: give it each rank's own rows, with all their classes")
    return likeliest(input, k, temperature)
