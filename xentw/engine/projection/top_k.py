"""Each position's likeliest classes, from a chunk of scores at a time."""

import math

import torch
from torch import Tensor

from xentw._compat.torch import is_traced, needs_plain_torch
from xentw.checks import check_count, check_number
from xentw.engine.arranging import as_matrix, check_temperature, extent_of, members_of, side_of, tensors_of
from xentw.engine.call import Side
from xentw.engine.projection import plans
from xentw.engine.projection.products import hidden_states, new_buffer, no_autocast, scores_of, with_head
from xentw.engine.route import MOST_CPU_CLASSES
from xentw.engine.sources import Ensemble, Source, TopK, logits_of, mixed
from xentw.kernels import choose_backend, load_backend
from xentw.kernels.arithmetic import capped
from xentw.kernels.interface import arithmetic_dtype


@torch.no_grad()
def likeliest(input: Source | Ensemble, k: int, temperature: float, softcap: float | None) -> TopK:
    check_count("k", k)
    check_temperature("temperature", temperature)
    if softcap is not None:
        check_number("softcap", softcap, positive=True)
    shape, heads = _checked_heads(input)
    *positions, classes = shape
    if k > classes:
        raise ValueError(f"k must be at most the number of classes, {classes}, not {k}")
    if softcap and len(heads) > 1:
        raise ValueError("an ensemble takes no soft cap: cap each member's logits")

    first = heads[0]
    count = first.rows.shape[0]
    budget = plans.CPU_BUDGET if first.rows.is_cpu else plans.DEVICE_BUDGET
    step = max(budget.block_bytes // (classes * 4 * len(heads)), budget.fewest_rows // len(heads), 1)
    is_watched = needs_plain_torch() or is_traced(*tensors_of(input))
    buffer = None if is_watched or len(heads) > 1 else new_buffer(first, min(step, count), classes)
    parts = []
    with no_autocast(first.rows):
        for start in range(0, max(count, 1), step):
            rows = slice(start, start + step)
            if buffer is None:
                members = [Side(hidden_states(head, rows), head.weight, head.bias, head.dtype) for head in heads]
                scores = logits_of(mixed(members, temperature))
            else:
                scores = scores_of(first, rows, buffer)
            of_scores = _in_plain_torch if is_watched else _with_kernels
            parts.append(of_scores(scores, k, temperature, float(softcap or 0)))
    found, log_probs, log_rest = (torch.cat(lines) for lines in zip(*parts, strict=True))
    return TopK(found.view(*positions, k), log_probs.view(*positions, k), log_rest.view(positions), float(temperature))


def _checked_heads(input: Source | Ensemble) -> tuple[torch.Size, list[Side]]:
    """The shape of the scores, and each member as a side with one axis of positions."""
    members, heads = members_of(input), []
    shape, _, _ = extent_of(members[0], -1)
    for member in members:
        own_shape, axis, dtype = extent_of(member, -1)
        if own_shape != shape:
            raise ValueError(f"an ensemble's members must have one shape, not {tuple(shape)} and {tuple(own_shape)}")
        side = side_of(member, axis, dtype)
        heads.append(with_head(Side(as_matrix(side.rows), side.weight, side.bias, dtype)))
    return shape, heads


def _with_kernels(scores: Tensor, k: int, temperature: float, softcap: float) -> tuple[Tensor, Tensor, Tensor]:
    """The classes, their log-probabilities, and that of the rest. The scores are overwritten."""
    name = "lean" if scores.is_cpu and scores.shape[1] > MOST_CPU_CLASSES else "auto"
    kernels = load_backend(choose_backend(name, scores.device, scores.dtype, scores.shape[1], ["softmaxes"]))
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    best, classes = scores.topk(k, dim=1)
    best = capped(best.to(arithmetic_dtype(scores.dtype)), softcap)
    none_ignored = classes.new_zeros(len(scores))
    whole = kernels.softmax_statistics(scores, none_ignored, softcap=softcap, scale=1 / temperature)
    # The rest is summed from its own scores. One less the sum of the others would cancel for a confident teacher.
    scores.scatter_(1, classes, -math.inf)
    rest = kernels.softmax_statistics(scores, none_ignored, softcap=softcap, scale=1 / temperature)
    log_probs = (best - whole.maximum[:, None]) / temperature - whole.log_sum[:, None]
    return classes, log_probs, (rest.maximum - whole.maximum) / temperature + rest.log_sum - whole.log_sum


def _in_plain_torch(scores: Tensor, k: int, temperature: float, softcap: float) -> tuple[Tensor, Tensor, Tensor]:
    """As `_with_kernels`, for a tracer."""
    _, classes = scores.topk(k, dim=1)
    log_probs = (capped(scores.to(arithmetic_dtype(scores.dtype)), softcap) / temperature).log_softmax(1)
    return classes, log_probs.gather(1, classes), log_probs.scatter(1, classes, -math.inf).logsumexp(1)
