"""Numbers for each position that a loss of one's own can be built from, without all the logits in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from xentw._compat.torch import needs_plain_torch
from xentw.engine.call import Call
from xentw.engine.entry import evaluate, holds_dtensor
from xentw.engine.projection.top_k import likeliest
from xentw.engine.sources import Ensemble, Projection, TopK
from xentw.kernels.choice import BackendName


class _ScoreFields(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None


class TokenScores(_ScoreFields):
    """All have a gradient, and are float32, or float64 for float64 input. It unpacks into the first two.

    Args:
        log_probs: in the shape of the classes that were asked for.
        entropy: in the positions' shape, if it was asked for.
        logsumexp: in the positions' shape, of the logits after the cap and the temperature.
    """

    logsumexp: Tensor | None = None

    def __new__(cls, log_probs: Tensor, entropy: Tensor | None, logsumexp: Tensor | None = None) -> "TokenScores":
        scores = super().__new__(cls, log_probs, entropy)
        scores.logsumexp = logsumexp
        return scores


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
    """The log-probabilities of chosen classes, and each position's logsumexp and entropy, in nats.

    Args:
        input: logits with the classes on axis `dim`, or a `Projection`.
        classes: integers in the positions' shape, or with one more axis of K classes a position.
        entropy: also give the entropy.
        ignore_index: an entry of `classes` that gives 0. A position with nothing else has 0 for all three.
        temperature: as for `cross_entropy`, and so are `softcap`, `dim`, `backend` and `recompute`.

    >>> import torch
    >>> logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    >>> token_scores(logits, torch.tensor([[3, 0]]), entropy=True)
    TokenScores(log_probs=tensor([[-0.9163, -2.3026]]), entropy=tensor([1.2799]))
    """
    call = Call(
        target=classes,
        gives_scores=True,
        entropy=entropy,
        dim=dim,
        ignore_index=ignore_index,
        reduction="none",
        temperature=temperature,
        softcap=softcap,
        backend=backend,
        recompute=recompute,
    )
    lines, _ = evaluate(call, input)
    # The backward pass of a split is one `cat`. The unsafe one lets the caller change its parts, but `vmap` lacks it.
    split = torch.split_with_sizes if needs_plain_torch() else torch.unsafe_split_with_sizes
    others = [1, 1] if entropy else [1]
    log_probs, logsumexp, *entropies = split(lines, [lines.shape[0] - len(others), *others])
    found = entropies[0].reshape(call.positions) if entropy else None
    return TokenScores(log_probs.T.reshape(classes.shape), found, logsumexp.reshape(call.positions))


def top_k(
    input: Tensor | Projection | Ensemble, k: int, *, temperature: float = 1.0, softcap: float | None = None
) -> TopK:
    """Each position's `k` likeliest classes, likeliest first, as a teacher for `distillation_loss`. No gradient.

    Args:
        input: (..., classes) logits, or a `Projection`, whose logits are computed a chunk at a time.
        k: at most the number of classes.
        temperature: divides the logits. Distil at the same one.
        softcap: first caps them, as for `cross_entropy`.

    Returns:
        `classes` in int64 and `log_probs` in float32, each (..., k), with the `log_rest` and the `temperature`.

    >>> import torch
    >>> top_k(torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), 2)
    TopK(classes=tensor([[3, 2]]), log_probs=tensor([[-0.9163, -1.2040]]))
    """
    if holds_dtensor(input):
        raise ValueError("top_k takes no DTensors: give it each rank's own rows, with all their classes")
    return likeliest(input, k, temperature, softcap)
