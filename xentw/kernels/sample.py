"""The kernels of a sampled gradient: what they compute, and their plain-torch form, which runs on any device.

A softmax `q` is replaced by a systematic sample of K classes. Class `c` has the chance `min(1, K * q[c])`, and is
drawn if the running sum of the chances passes one of `u, u + 1, ..., u + K - 1` there, for a uniform `u` in [0, 1).
So it is drawn at most once, and always if its chance is 1. It then counts as `q[c] / chance = max(q[c], 1 / K)`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.kernels.arithmetic import cap_slope, capped, poison
from xentw.kernels.interface import SAVED_PADDING

CERTAIN = 2**36  # a chance of 1 as an integer, in which a small chance counts the same wherever it stands
_DRAW_ELEMENTS = 1 << 21  # the chances that are in memory at a time, at 12 bytes each
_BAG = 256  # rows of a table that `embedding_bag` sums at a time


@dataclass(kw_only=True, slots=True)
class SoftmaxGradient:
    """`gain * (k * q - a * onehot(y))` times the cap's slope, with `log q = (capped - maximum) * scale - log_sum`.

    The tensors are contiguous, one number a position.
    """

    maximum: Tensor
    log_sum: Tensor
    k: Tensor
    a: Tensor | None  # None: the target is a class like any other
    softcap: float
    scale: float
    gain: float


@dataclass(kw_only=True, slots=True)
class SampledGradient:
    """A gradient of the scores: a few entries a row, plus `outer(by_position, by_class)` if those are given.

    Entries of one class add up. An empty place has the class count as its class, and the value 0.
    """

    classes: Tensor  # int32, positions x entries, contiguous
    values: Tensor  # of the same shape, in float32 or better
    by_position: Tensor | None = None
    by_class: Tensor | None = None
    is_ignored: Tensor | None = None  # rows whose gradient is 0, and whose hidden states may hold anything


@dataclass(kw_only=True, slots=True)
class TeacherEntries:
    """The classes that a saved teacher names, and the gradient along their capped scores. All is contiguous."""

    classes: Tensor  # positions x K
    log_probs: Tensor  # which mark the padding
    gradient: Tensor  # K x positions; 0 at padding and in ignored rows
    loss: Tensor  # one a position. Where it is NaN, so is the gradient
    softcap: float


def draw_entries(
    scores: Tensor, gradient: SoftmaxGradient, checked_target: Tensor, uniform: Tensor, classes: Tensor, values: Tensor
) -> None:
    """Write an unbiased estimate of `gradient` to `classes` and `values`, which are columns of a `SampledGradient`'s.

    With `gradient.a`, the first column is the target's exact entry, and the place that draws the target stays empty.
    All of an ignored row is empty. A row with a NaN may have any classes up to the class count. The scores are the
    engine's own buffer, and stay as they are.
    """
    class_count, target = scores.shape[1], checked_target[:, None]
    samples = classes.shape[1] - (gradient.a is not None)
    drawn = _systematic_sample(scores, gradient, uniform, samples)
    if gradient.a is not None:
        drawn = torch.cat([target.clamp(max=class_count - 1), drawn.masked_fill(drawn == target, class_count)], 1)
    drawn.masked_fill_(target == class_count, class_count)

    picked = scores.gather(1, drawn.clamp(max=class_count - 1)).to(values.dtype)
    probs = _softmax(picked, gradient, slice(None))
    found = probs.clamp(min=1 / samples) * gradient.k[:, None]
    if gradient.a is not None:
        found[:, 0] = probs[:, 0] * gradient.k - gradient.a
    if gradient.softcap:
        found *= cap_slope(picked, gradient.softcap)
    classes.copy_(drawn)
    values.copy_(found.mul_(gradient.gain).masked_fill_(drawn == class_count, 0))


def take_entries(scores: Tensor, teacher: TeacherEntries, classes: Tensor, values: Tensor) -> None:
    """Write a teacher's exact entries to `classes` and `values`, and set their scores to -inf."""
    columns = teacher.classes.clamp(0, scores.shape[1] - 1)
    gradient = teacher.gradient * poison(teacher.loss.isnan(), values.dtype)
    write_entries(scores, columns, gradient.T, teacher.softcap, classes, values)
    # The mask is added, so that padding changes nothing even where it repeats a class.
    mask = scores.new_zeros(columns.shape).masked_fill_(teacher.log_probs > SAVED_PADDING, -math.inf)
    scores.scatter_add_(1, columns, mask)


def write_entries(
    scores: Tensor, columns: Tensor, gradient: Tensor, softcap: float, classes: Tensor, values: Tensor
) -> None:
    """Write a gradient along the capped scores at `columns`. Where it is 0, the place is empty."""
    is_empty = gradient == 0
    if softcap:
        slope = cap_slope(scores.gather(1, columns).to(gradient.dtype), softcap)
        gradient = gradient * slope.masked_fill_(is_empty, 0)
    classes.copy_(columns).masked_fill_(is_empty, scores.shape[1])
    values.copy_(gradient)


def sample_product(sample: SampledGradient, weight: Tensor) -> Tensor:
    """`sample @ weight`, in the weight's dtype. The weight is contiguous."""
    classes, weight = sample.classes.clamp(max=len(weight) - 1), weight.detach()
    product = F.embedding_bag(classes, weight, per_sample_weights=sample.values.to(weight.dtype), mode="sum")
    return _with_outer_product(product, sample.by_position, sample.by_class, weight)


def transposed_sample_products(sample: SampledGradient, class_count: int, tables: Sequence[Tensor]) -> list[Tensor]:
    """`sample.T @ table` for each contiguous table of one row a position, in that table's dtype."""
    classes = sample.classes.flatten()
    # Empty places are spread over the classes: gathered in one, they would be a long sum for a single thread.
    spread = torch.arange(len(classes), dtype=classes.dtype, device=classes.device) % class_count
    ordered, order = torch.where(classes == class_count, spread, classes).sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(class_count, dtype=classes.dtype, device=classes.device))
    rows, values = order // sample.classes.shape[1], sample.values.flatten()[order]
    products = []
    for table in tables:
        if sample.is_ignored is not None:  # A NaN there would reach the product through 0 * NaN.
            table = table.masked_fill(sample.is_ignored[:, None], 0)
        product = F.embedding_bag(rows, table.detach(), starts, per_sample_weights=values.to(table.dtype), mode="sum")
        products.append(_with_outer_product(product, sample.by_class, sample.by_position, table))
    return products


def _softmax(scores: Tensor, gradient: SoftmaxGradient, rows: slice) -> Tensor:
    shifted = capped(scores.to(gradient.maximum.dtype), gradient.softcap) - gradient.maximum[rows, None]
    return shifted.mul_(gradient.scale).sub_(gradient.log_sum[rows, None]).exp_()


def _systematic_sample(scores: Tensor, gradient: SoftmaxGradient, uniform: Tensor, samples: int) -> Tensor:
    """Positions x samples. A point beyond the last chance gives the class count."""
    positions, class_count = scores.shape
    points = (uniform * CERTAIN).long()[:, None] + torch.arange(samples, device=scores.device) * CERTAIN
    step = max(1, _DRAW_ELEMENTS // class_count)
    for start in range(0, positions, step):
        rows = slice(start, start + step)
        chances = _softmax(scores[rows], gradient, rows).mul_(samples).clamp_(max=1).nan_to_num_(0)
        points[rows] = torch.searchsorted(chances.mul_(CERTAIN).long().cumsum_(1), points[rows], right=True)
    return points


def _with_outer_product(product: Tensor, left: Tensor | None, right: Tensor | None, table: Tensor) -> Tensor:
    """Add `outer(left, right) @ table` in place."""
    if left is None or right is None:
        return product
    unit = _largest(left)
    return product.addr_((left / unit).to(product.dtype), (_weighted_sum(right, table) * unit).to(product.dtype))


def _weighted_sum(weights: Tensor, table: Tensor) -> Tensor:
    """`weights @ table`, in the weights' dtype.

    `torch.mv` would overflow in float16, and on a CPU its bits depend on the number of threads.
    """
    unit = _largest(weights) * _BAG
    rows = torch.arange(len(table), device=table.device)
    shares = (weights / unit).to(table.dtype)
    bags = F.embedding_bag(rows, table, rows[::_BAG].contiguous(), per_sample_weights=shares, mode="sum")
    every_bag = rows[: math.ceil(len(table) / _BAG)]
    return F.embedding_bag(every_bag, bags.to(weights.dtype), rows.new_zeros(1), mode="sum")[0] * unit


def _largest(vector: Tensor) -> Tensor:
    """A positive unit, in which the vector neither overflows nor underflows float16."""
    return F.pad(vector.abs(), (0, 1), value=torch.finfo(vector.dtype).tiny).amax()
