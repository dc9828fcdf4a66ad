"""The plan "sample": an unbiased estimate of the scores' gradient that has few entries, and its sparse products.

A row's gradient is `k * p - a * onehot(y) - b * mass`, and only `p` is dense:

- The target's entry is exact.
- Any other class is drawn with the chance `q = min(1, K * p)`, and then counts as `p / q = max(p, 1 / K)`.
- The smoothing term is an outer product, so its share of each gradient is exact and cheap. A cap's slope breaks
  that, and then K of its entries are drawn too.
- A saved teacher's own classes are exact, and its pull on the others is one more softmax to draw from.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives.entries import log_probs_at
from xentw.engine.objectives.objective import Block, Objective, Statistics, row_factors
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.projection.products import hidden_states, in_callers_rows
from xentw.kernels.arithmetic import cap_slope, class_mass
from xentw.kernels.interface import GradOutput, arithmetic_dtype
from xentw.kernels.tables import SoftmaxTable, TopKTable

_MASS_STEPS = 2**40  # The smoothing mass is drawn in whole numbers, whose running sum is exact on every device.
_BAG = 256  # rows that are summed in one bag


@dataclass(kw_only=True)
class _Part:
    """Positions x entries of a gradient along the capped scores. An empty place has the class count."""

    classes: Tensor
    values: Tensor


def entries_a_row(call: Call) -> int:
    assert call.gradient_samples is not None
    count = 1 + call.gradient_samples
    if _draws_smoothing(call):
        count += call.gradient_samples
    if call.top_classes is not None:
        count += call.top_classes.shape[1] + call.gradient_samples
    return count


def new_uniforms(call: Call) -> Tensor:
    """One number in [0, 1) a position for each of three draws: the softmax, the smoothing and a teacher."""
    return torch.rand(3, call.target.shape[0], dtype=arithmetic_dtype(call.dtype), device=call.target.device)


def new_sample(call: Call) -> list[Tensor]:
    """Room for the classes and the values of every position."""
    shape = (call.target.shape[0], entries_a_row(call))
    return [call.target.new_empty(shape), call.target.new_empty(shape, dtype=arithmetic_dtype(call.dtype))]


def draw(objective: Objective, block: Block, statistics: Statistics, drawn: list[Tensor]) -> None:
    """Write a block's rows of the sample."""
    assert objective.call.uniforms is not None
    of_softmax, of_smoothing, of_teacher = objective.call.uniforms
    call, formula, scores = objective.call, objective.formula, block.first
    table, checked_target = statistics.rows.table, statistics.rows.checked_target
    gain = formula.scale * _own_share(call)
    softmax = SoftmaxTable.of(maximum=table.maximum, log_sum=table.log_sum, entropy=table.log_sum)

    target = checked_target.clamp(max=call.classes - 1)[:, None]
    of_target = log_probs_at(scores.gather(1, target), table.maximum, table.log_sum, formula.softcap, formula.scale)
    others = _from_softmax(objective, scores, softmax, checked_target, block.own(of_softmax), formula.scale)
    parts = [
        _Part(classes=target, values=(table.k[:, None] * of_target.exp() - table.a[:, None]) * gain),
        _Part(classes=others.classes, values=others.values * (table.k * gain)[:, None]),
    ]
    if _draws_smoothing(call):
        smoothing = _from_mass(objective, block.own(of_smoothing))
        parts.append(_Part(classes=smoothing.classes, values=smoothing.values * (table.b * -gain)[:, None]))
    if isinstance(objective, SavedTeacher):
        parts += _of_the_teacher(objective, block, statistics, block.own(of_teacher))

    classes = torch.cat([part.classes for part in parts], 1)
    values = torch.cat([part.values for part in parts], 1)
    if formula.softcap:
        values *= cap_slope(scores.gather(1, classes.clamp(max=call.classes - 1)).to(values.dtype), formula.softcap)
    for out, found in zip(drawn, (classes, values), strict=True):
        out.copy_(found)


def backward_from_sample(
    objective: Objective, side: Side, statistics: Statistics, drawn: list[Tensor], grad_output: GradOutput
) -> FlatTensors:
    """`statistics` and `grad_output` are those of the kept rows. The products run in the weight's own dtype."""
    call, formula = objective.call, objective.formula
    assert side.weight is not None
    weight = side.weight.detach()
    factors = row_factors(statistics, grad_output)
    is_ignored = statistics.rows.checked_target == call.classes
    classes, values = drawn
    is_empty = (classes == call.classes) | is_ignored[:, None]
    values = (values * factors[:, None]).masked_fill(is_empty, 0).contiguous()
    # Empty places are spread over the classes: gathered in one, they would be a long sum for a single thread.
    spread = torch.arange(classes.numel(), device=classes.device).view(classes.shape) % call.classes
    classes = torch.where(is_empty, spread, classes)

    mass = smoothing = None
    if formula.share and not _draws_smoothing(call):
        mass = class_mass(formula, call.classes, values)
        smoothing = (statistics.rows.table.b * factors * (-formula.scale * _own_share(call))).masked_fill(is_ignored, 0)

    of_hidden = of_weight = of_bias = None
    if side.wants_rows:
        of_rows = F.embedding_bag(classes, weight, per_sample_weights=values.to(weight.dtype), mode="sum")
        if mass is not None and smoothing is not None:
            _add_outer_product(of_rows, smoothing, _weighted_sum(mass, weight))
        of_hidden = in_callers_rows(of_rows, call, side)
    if not (side.wants_weight or side.wants_bias):
        return of_hidden, of_weight, of_bias

    ordered, order = classes.flatten().to(torch.int32).sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(call.classes, dtype=torch.int32, device=ordered.device))
    rows, values = order // classes.shape[1], values.flatten()[order]
    if side.wants_weight:
        hidden = hidden_states(Side(side.rows, None, None, weight.dtype), call.kept, is_ignored).detach()
        of_weight = F.embedding_bag(rows, hidden, starts, per_sample_weights=values.to(weight.dtype), mode="sum")
        if mass is not None and smoothing is not None:
            _add_outer_product(of_weight, mass, _weighted_sum(smoothing, hidden))
    if side.wants_bias and side.bias is not None:
        ones = values.new_ones(len(classes), 1)
        of_bias = F.embedding_bag(rows, ones, starts, per_sample_weights=values, mode="sum")
        if mass is not None and smoothing is not None:
            _add_outer_product(of_bias, mass, _weighted_sum(smoothing, ones))
        of_bias = of_bias.squeeze(1).to(side.bias.dtype)
    return of_hidden, of_weight, of_bias


def _own_share(call: Call) -> float:
    return 1.0 if call.comparison is None else call.comparison.own_share()


def _draws_smoothing(call: Call) -> bool:
    return bool(call.softcap and call.label_smoothing)


def _from_softmax(
    objective: Objective, scores: Tensor, softmax: SoftmaxTable, left_out: Tensor, uniform: Tensor, scale: float
) -> _Part:
    """An estimate of the softmax at all classes but the checked target `left_out`."""
    count, softcap = objective.call.gradient_samples, objective.formula.softcap
    assert count is not None
    classes = objective.kernels.draw(
        scores, softmax, left_out, uniform.contiguous(), softcap=softcap, scale=scale, count=count
    )
    drawn_scores = scores.gather(1, classes.clamp(max=objective.call.classes - 1))
    probs = log_probs_at(drawn_scores, softmax.maximum, softmax.log_sum, softcap, scale).exp()
    return _Part(classes=classes, values=probs_over_chances(probs, count))


def probs_over_chances(probs: Tensor, count: int) -> Tensor:
    """`p / q`, which makes the estimate unbiased."""
    return probs.clamp(min=1 / count)


def _from_mass(objective: Objective, uniform: Tensor) -> _Part:
    """An estimate of the smoothing mass: K points, evenly spaced along its running sum."""
    call, count = objective.call, objective.call.gradient_samples
    assert count is not None
    mass = class_mass(objective.formula, call.classes, uniform)
    total = _weighted_sum(mass, torch.ones_like(mass)[:, None])
    ends = (mass / total * _MASS_STEPS).nan_to_num(0).long().cumsum(0)
    spacing = ends[-1] // count
    points = (uniform * spacing).long()[:, None] + torch.arange(count, device=mass.device) * spacing
    classes = torch.searchsorted(ends, points, right=True)
    return _Part(classes=classes, values=(total / count).expand(classes.shape))


def _of_the_teacher(objective: SavedTeacher, block: Block, statistics: Statistics, uniform: Tensor) -> list[_Part]:
    assert statistics.term is not None
    assert statistics.per_entry is not None
    table, entries, classes = TopKTable(statistics.term), objective.entries(block), objective.call.classes
    softmax = SoftmaxTable.of(maximum=table.others_maximum, log_sum=table.others_log_sum, entropy=table.others_log_sum)
    none_left_out = torch.where(statistics.rows.checked_target == classes, classes, classes + 1)
    with objective.others_only(block) as scores:
        others = _from_softmax(objective, scores, softmax, none_left_out, uniform, objective.pair_scale)
    return [
        _Part(classes=entries.columns.masked_fill(~entries.present, classes), values=statistics.per_entry.T),
        _Part(classes=others.classes, values=others.values * table.others_slope[:, None]),
    ]


def _largest(vector: Tensor) -> Tensor:
    return F.pad(vector.abs(), (0, 1), value=torch.finfo(vector.dtype).tiny).amax()


def _weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """`weights @ rows`, in the weights' dtype, and in an order that does not depend on the number of threads."""
    unit = _largest(weights) * _BAG  # so that float16 neither underflows nor overflows
    numbers = torch.arange(len(rows), device=rows.device)
    shares = (weights / unit).to(rows.dtype)
    bags = F.embedding_bag(numbers, rows, numbers[::_BAG].contiguous(), per_sample_weights=shares, mode="sum")
    every_bag = numbers[: math.ceil(len(rows) / _BAG)]
    return F.embedding_bag(every_bag, bags.to(weights.dtype), numbers.new_zeros(1), mode="sum")[0] * unit


def _add_outer_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    unit = _largest(left)
    out.addr_((left / unit).to(out.dtype), (right * unit).to(out.dtype))
