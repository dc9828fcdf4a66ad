"""The plan "sample": an unbiased estimate of the scores' gradient that has few entries, and its sparse products.

A row's gradient is `k * p - a * onehot(y) - b * mass`, and only `p` is dense:

- The target's entry is exact.
- Any other class is drawn with the chance `q = min(1, K * p)`, and then counts as `p / q = max(p, 1 / K)`.
- The smoothing term is an outer product, so its share of each gradient is exact and cheap. A cap's slope breaks
  that, and then K of its entries are drawn too.
- A saved teacher's own classes are exact, and its pull on the others is one more softmax to draw from.

Each of these parts has its own columns of the sample, in that order.
"""

import math

import torch
from torch import Tensor

from xentw._compat.torch import in_memory
from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives.objective import Block, Objective, Statistics
from xentw.engine.projection.products import in_callers_rows
from xentw.kernels.arithmetic import cap_slope
from xentw.kernels.interface import SAVED_PADDING, GradOutput, RowFormula, arithmetic_dtype
from xentw.kernels.sample import CERTAIN, SampledGradient, SoftmaxGradient
from xentw.kernels.tables import TopKTable


def new_uniforms(call: Call) -> Tensor:
    """One number in [0, 1) a position for each of three draws: the softmax, the smoothing and a teacher."""
    return torch.rand(3, call.target.shape[0], dtype=arithmetic_dtype(call.dtype), device=call.target.device)


def new_sample(call: Call) -> list[Tensor]:
    """Room for the classes and the values of every position."""
    assert call.gradient_samples is not None
    entries = 1 + call.gradient_samples
    if _draws_smoothing(call):
        entries += call.gradient_samples
    if call.top_classes is not None:
        entries += call.top_classes.shape[1] + call.gradient_samples
    shape, target = (call.target.shape[0], entries), call.target
    return [target.new_empty(shape, dtype=torch.int32), target.new_empty(shape, dtype=arithmetic_dtype(call.dtype))]


def draw(objective: Objective, block: Block, statistics: Statistics, drawn: list[Tensor]) -> None:
    """Write a block's rows of the sample. With a teacher, the block's scores are overwritten."""
    call, formula, table = objective.call, objective.formula, statistics.rows.table
    assert call.uniforms is not None
    assert call.gradient_samples is not None
    of_softmax, of_smoothing, of_teacher = call.uniforms.unbind()
    classes, values = drawn
    gradient = SoftmaxGradient(
        maximum=table.maximum,
        log_sum=table.log_sum,
        k=table.k,
        a=table.a,
        softcap=formula.softcap,
        scale=formula.scale,
        gain=_gain(objective),
    )
    end = 1 + call.gradient_samples
    objective.kernels.draw_entries(
        block.first, gradient, statistics.rows.checked_target, block.own(of_softmax), classes[:, :end], values[:, :end]
    )
    if _draws_smoothing(call):
        columns = slice(end, end + call.gradient_samples)
        _draw_smoothing(objective, block, table.b, block.own(of_smoothing), classes[:, columns], values[:, columns])
        end = columns.stop
    if call.top_classes is not None:
        _draw_teacher(objective, block, statistics, block.own(of_teacher), classes[:, end:], values[:, end:])


def backward_from_sample(
    objective: Objective, side: Side, statistics: Statistics, drawn: list[Tensor], grad_output: GradOutput
) -> FlatTensors:
    """`statistics` and `grad_output` are those of the kept rows. The products run in the weight's own dtype."""
    call, formula, kernels = objective.call, objective.formula, objective.kernels
    assert side.weight is not None
    is_ignored = statistics.rows.checked_target == call.classes
    upstream = _upstream(statistics, grad_output, is_ignored)
    classes, values = drawn
    sample = SampledGradient(classes=classes, values=values * upstream.unsqueeze(1))
    if formula.share and not _draws_smoothing(call):
        sample.by_position = statistics.rows.table.b * upstream
        sample.by_class = _mass(formula, -_gain(objective), call.classes, values)

    of_rows = None
    if side.wants_rows:
        weight = in_memory(side.weight.detach()).contiguous()
        of_rows = in_callers_rows(kernels.sample_product(sample, weight), call, side)
    tables = []
    if side.wants_weight:
        hidden = (side.rows if call.kept is None else side.rows[call.kept]).to(side.weight.dtype)
        if call.projects_ignored:  # A NaN there would reach the gradient through 0 * NaN.
            hidden = hidden.masked_fill(is_ignored.unsqueeze(1), 0)
        tables.append(in_memory(hidden.detach()).contiguous())
    if side.wants_bias:
        tables.append(values.new_ones(values.shape[0], 1))
    products = kernels.transposed_sample_products(sample, call.classes, tables) if tables else []
    of_bias = products.pop().squeeze(1).to(side.bias.dtype) if side.wants_bias and side.bias is not None else None
    of_weight = products.pop() if side.wants_weight else None
    return [of_rows, of_weight, of_bias]


def _gain(objective: Objective) -> float:
    """The factor of the cross entropy's gradient."""
    comparison = objective.call.comparison
    return objective.formula.scale * (1.0 if comparison is None else comparison.own_share())


def _draws_smoothing(call: Call) -> bool:
    return bool(call.softcap and call.label_smoothing)


def _mass(formula: RowFormula, factor: float, classes: int, like: Tensor) -> Tensor:
    """The smoothing mass of each class, times `factor`."""
    share = formula.share * factor
    mass = like.new_full((classes,), share) if formula.prior is None else formula.prior * share
    if formula.pad >= 0:
        mass[formula.pad].zero_()
    return mass


def _upstream(statistics: Statistics, grad_output: GradOutput, is_ignored: Tensor) -> Tensor:
    """The upstream gradient of each position: 0 where that is ignored, and NaN where a teacher spoils its loss."""
    upstream = grad_output.values
    assert upstream is not None
    if grad_output.factor is not None:
        upstream = upstream * grad_output.factor
    if statistics.term is not None:
        upstream = upstream.masked_fill(statistics.losses().loss.isnan(), math.nan)
    return upstream.masked_fill(is_ignored, 0)


def _draw_smoothing(
    objective: Objective, block: Block, b: Tensor, uniform: Tensor, classes: Tensor, values: Tensor
) -> None:
    """Estimate the smoothing term from points that are evenly spaced along the running sum of its mass."""
    class_count, samples = objective.call.classes, classes.shape[1]
    mass = _mass(objective.formula, 1.0, class_count, b)
    unit = mass.amax()
    ends = (mass / unit * CERTAIN).nan_to_num(0).long().cumsum(0)  # in integers, which add up alike on every device
    spacing = ends[-1] // samples
    points = (uniform * spacing).long()[:, None] + torch.arange(samples, device=b.device) * spacing
    columns = torch.searchsorted(ends, points, right=True).clamp_(max=class_count - 1)
    each = b * (spacing.to(b.dtype) / CERTAIN * unit * -_gain(objective))
    _write_entries(block.first, columns, each[:, None].expand(columns.shape), objective.formula, classes, values)


def _draw_teacher(
    objective: Objective, block: Block, statistics: Statistics, uniform: Tensor, classes: Tensor, values: Tensor
) -> None:
    """Write the exact entries of the teacher's classes, and then mask those to draw from the others."""
    call, formula, scores = objective.call, objective.formula, block.first
    assert call.comparison is not None
    assert call.top_classes is not None
    assert call.top_log_probs is not None
    assert statistics.term is not None
    assert statistics.per_entry is not None
    columns = block.own(call.top_classes).clamp(0, call.classes - 1)
    count = columns.shape[1]
    _write_entries(scores, columns, statistics.per_entry.t(), formula, classes[:, :count], values[:, :count])

    # The mask is added, so that padding changes nothing even where it repeats a class.
    is_present = block.own(call.top_log_probs) > SAVED_PADDING
    scores.scatter_add_(1, columns, scores.new_zeros(columns.shape).masked_fill_(is_present, -math.inf))
    table = TopKTable(statistics.term)
    others = SoftmaxGradient(
        maximum=table.others_maximum,
        log_sum=table.others_log_sum,
        k=table.others_slope,
        a=None,
        softcap=formula.softcap,
        scale=1 / call.comparison.temperature,
        gain=1.0,
    )
    checked_target = statistics.rows.checked_target
    objective.kernels.draw_entries(scores, others, checked_target, uniform, classes[:, count:], values[:, count:])


def _write_entries(
    scores: Tensor, columns: Tensor, gradient: Tensor, formula: RowFormula, classes: Tensor, values: Tensor
) -> None:
    """Write a gradient along the capped scores at `columns`. Where it is 0, the place is empty."""
    is_empty = gradient == 0
    if formula.softcap:
        slope = cap_slope(scores.gather(1, columns).to(gradient.dtype), formula.softcap)
        gradient = gradient * slope.masked_fill_(is_empty, 0)
    classes.copy_(columns).masked_fill_(is_empty, scores.shape[1])
    values.copy_(gradient)
