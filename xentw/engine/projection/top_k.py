"""Each position's likeliest classes, from a chunk of scores at a time."""

import torch
from torch import Tensor

from xentw._compat.torch import is_traced, needs_plain_torch
from xentw.checks import check_count, check_number
from xentw.engine.options import Options
from xentw.engine.projection import plans
from xentw.engine.projection.passes import no_autocast
from xentw.engine.projection.sides import new_buffer, scores_of, some_rows, with_flat_rows, with_head_in
from xentw.engine.shapes import extent_of, extent_of_second
from xentw.engine.sources import Ensemble, Projection, Source, TopK, mixed_logits, rows_of, tensors_of
from xentw.kernels import choose_backend, load_backend
from xentw.kernels.interface import arithmetic_dtype


@torch.no_grad()
def likeliest(input: Source | Ensemble, k: int, temperature: float) -> TopK:
    check_count("k", k)
    check_number("temperature", temperature, positive=True)
    members = list(input.members) if isinstance(input, Ensemble) else [input]
    if not members:
        raise ValueError("an ensemble needs at least one member")
    extent = extent_of(members[0], -1, Options())
    extent_of_second(Ensemble(members), extent, -1, Options(), any_classes=False)
    if k > extent.classes:
        raise ValueError(f"k must be at most the number of classes, {extent.classes}, not {k}")

    device, count = rows_of(input).device, extent.positions.numel()
    budget = plans.CPU_BUDGET if device.type == "cpu" else plans.DEVICE_BUDGET
    step = max(budget.block_bytes // (extent.classes * 4 * len(members)), budget.fewest_rows // len(members), 1)
    dtypes = [extent_of(member, -1, Options()).dtype for member in members]
    members = [with_head_in(with_flat_rows(member), dtype) for member, dtype in zip(members, dtypes, strict=True)]
    is_watched = needs_plain_torch() or is_traced(*tensors_of(input))
    buffer = None
    if isinstance(input, Projection) and not is_watched:
        buffer = new_buffer(min(step, count), extent.classes, extent.dtype, device)

    parts = []
    with no_autocast(device):
        for start in range(0, max(count, 1), step):
            rows = slice(start, start + step)
            pieces = [some_rows(member, rows, dtype) for member, dtype in zip(members, dtypes, strict=True)]
            if isinstance(input, Ensemble) or is_watched:
                scores = mixed_logits(Ensemble(pieces), temperature)
            else:
                scores = scores_of(pieces[0], buffer)
            parts.append(_of_scores(scores, k, temperature, is_watched=is_watched))
    shape = (*extent.positions, k)
    return TopK(
        classes=torch.cat([part.classes for part in parts]).view(shape),
        log_probs=torch.cat([part.log_probs for part in parts]).view(shape),
    )


def _of_scores(scores: Tensor, k: int, temperature: float, *, is_watched: bool) -> TopK:
    best, classes = scores.topk(k, dim=1)
    best = best.to(arithmetic_dtype(scores.dtype))
    if is_watched:
        return TopK(classes=classes, log_probs=best / temperature - (scores / temperature).logsumexp(1, keepdim=True))
    kernels = load_backend(choose_backend("auto", scores.device, scores.dtype, softmaxes=True))
    none_ignored = classes.new_zeros(len(scores))
    softmax = kernels.softmax_statistics(scores, none_ignored, softcap=0.0, scale=1 / temperature)
    return TopK(classes=classes, log_probs=(best - softmax.maximum[:, None]) / temperature - softmax.log_sum[:, None])
