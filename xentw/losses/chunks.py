"""One pass over the rows of an output projection, a chunk of logits at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from xentw.kernels import Coefficients, load_backend
from xentw.kernels.memory import allocate
from xentw.losses.formula import Formula, gradient_coefficients, position_loss, position_slopes
from xentw.losses.scores import rows_of

# Bytes of logits in a chunk, and the fewest rows. Each chunk reads the whole weight and rewrites its gradient, so thin
# chunks leave the matmuls waiting for memory.
_CPU_CHUNK = (96 << 20, 256)
_DEVICE_CHUNK = (256 << 20, 1024)
_FLOAT16_CEILING = 2.0**14


class Projection(NamedTuple):
    hidden: Tensor  # positions x width
    weight: Tensor  # classes x width
    bias: Tensor | None = None


def chunk_rows(rows: int, classes: int, dtype: torch.dtype, device: torch.device) -> int:
    """The rows in a chunk, evened out so that the last chunk is no sliver."""
    budget, floor = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
    chunks = -(-rows // max(floor, budget // (classes * dtype.itemsize)))
    return -(-rows // chunks) if rows else 1


def run_chunks(
    projection: Projection,
    index: Tensor,
    formula: Formula,
    upstream: Tensor,
    wanted: list[bool],
    find_best: bool,
    dtype: torch.dtype,
    backend: str,
) -> list[Tensor]:
    """Each position's loss, nll and best class, then the gradients of `sum(upstream * loss)` for the projection.

    Logits have `dtype`; gradients are float32 or better, and empty unless `wanted`.
    """
    hidden, device, classes = projection.hidden, index.device, projection.weight.shape[0]
    weight = projection.weight.to(dtype)
    bias = None if projection.bias is None else projection.bias.to(dtype)
    kernels = load_backend(backend)
    results = empty_results(projection, index, upstream, wanted, find_best)
    losses, nll, best, hidden_gradient, weight_gradient, bias_gradient = results

    # Only on a CPU is it free to learn how many rows are kept.
    kept = (index != classes).nonzero().squeeze(1) if device.type == "cpu" else None
    rows = len(index if kept is None else kept)
    step = chunk_rows(rows, classes, dtype, device)
    buffer = allocate((min(rows, step), _row_length(classes, device)), dtype, device)[:, :classes]
    for result in (losses, nll, best, hidden_gradient, bias_gradient) if rows else results:
        result.zero_()

    for start in range(0, rows, step):
        chunk = slice(start, start + step) if kept is None else kept[start : start + step]
        features, target = hidden[chunk].to(dtype), index[chunk]
        if kept is None:  # a NaN in an ignored row would reach the weight's gradient through 0 * NaN
            features = features.masked_fill((target == classes)[:, None], 0)
        logits = buffer[: len(target)]
        if bias is None:
            torch.mm(features, weight.T, out=logits)
        else:
            torch.addmm(bias, features, weight.T, out=logits)

        part = formula._replace(a=formula.a[chunk], b=formula.b[chunk])
        scores = rows_of(logits[None], target, part)
        statistics = kernels.statistics(scores, find_best)
        losses[chunk], nll[chunk] = position_loss(part, statistics), statistics.nll
        if find_best:
            best[chunk] = statistics.best
        if not any(wanted):
            continue

        a, b, z = position_slopes(part, statistics)
        share = upstream[chunk]
        coefficients = gradient_coefficients(scores, share * a, share * b, None if z is None else share * z)
        coefficients, unit = _fit_to_dtype(coefficients, dtype)
        kernels.gradient(scores, statistics.maximum, statistics.log_sum, coefficients, out=scores.scores)
        if wanted[0]:
            hidden_gradient[chunk] = _wide_product(logits, weight, unit)
        if wanted[1]:
            _add_product(weight_gradient, logits.T, features, unit, first=start == 0)
        if wanted[2]:
            total = logits.sum(0, dtype=bias_gradient.dtype)
            bias_gradient += total if unit is None else total * unit
    return results


def empty_results(
    projection: Projection, index: Tensor, upstream: Tensor, wanted: list[bool], find_best: bool
) -> list[Tensor]:
    results = [upstream.new_empty(index.shape), upstream.new_empty(index.shape)]
    results.append(index.new_empty(index.shape if find_best else 0))
    for tensor, want in zip(projection, wanted, strict=True):
        shape = tensor.shape if tensor is not None and want else (0,)
        results.append(allocate(shape, upstream.dtype, upstream.device))
    return results


def _row_length(classes: int, device: torch.device) -> int:
    """On a CPU, an odd number of cache lines: rows a power of two apart evict each other, which slows a matmul."""
    return (-(-classes // 16) | 1) * 16 if device.type == "cpu" else classes


def _fit_to_dtype(coefficients: Coefficients, dtype: torch.dtype) -> tuple[Coefficients, Tensor | None]:
    """Measure the gradient in a `unit` that puts its largest possible entry near the top of float16's range.

    The loss scale arrives only with the backward pass, too late to keep small probabilities from underflowing.
    """
    if dtype != torch.float16:
        return coefficients, None
    a, b, k = coefficients
    bound = (a.abs() + b.abs() + k.abs()).amax()
    unit = (bound / _FLOAT16_CEILING).clamp(min=2.0**-100).log2().ceil().exp2()
    return Coefficients(a / unit, b / unit, k / unit), unit


def _add_product(total: Tensor, left: Tensor, right: Tensor, unit: Tensor | None, first: bool) -> None:
    """`total += left @ right * unit`. The first call overwrites, which saves zeroing a weight-sized tensor."""
    if left.dtype != total.dtype:
        (total.copy_ if first else total.add_)(_wide_product(left, right, unit))
    elif first:
        torch.mm(left, right, out=total)
    else:
        total.addmm_(left, right)


def _wide_product(left: Tensor, right: Tensor, unit: Tensor | None) -> Tensor:
    """`left @ right * unit` in float32 or better. A scaled float16 product would overflow in its own dtype."""
    if left.dtype.itemsize > 2:
        return left @ right
    if left.is_cuda:
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        product = (left @ right).float() if unit is None else left.float() @ right.float()
    return product if unit is None else product.mul_(unit)
