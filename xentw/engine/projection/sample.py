"""The plan "sample": an unbiased estimate of the scores' gradient that has few entries, and its sparse products.

A row's gradient is `k * p - a * onehot(y) - b * mass`, and only `p` is dense:

- The target's entry is exact.
- Any other class is drawn with the chance `q = min(1, K * p)`, and then counts as `p / q = max(p, 1 / K)`.
- The smoothing term is an outer product, so its share of each gradient is exact and cheap. A cap's slope breaks
  that, and then K of its entries are drawn too.
- A saved teacher's own classes are exact, and its pull on the others is one more softmax to draw from.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from xentw._compat.torch import in_memory
from xentw.engine.call import Call, FlatTensors, Side
from xentw.engine.objectives.objective import Block, Objective, Statistics
from xentw.engine.projection.products import in_callers_rows
from xentw.kernels.interface import GradOutput, RowFormula
from xentw.kernels.sample import CERTAIN, SampledGradient, SoftmaxGradient, TeacherEntries, write_entries
from xentw.kernels.tables import TopKTable

_GOLDEN_STEP = (5**0.5 - 1) / 2  # Its multiples spread evenly over [0, 1), however many there are.


def new_uniforms(call: Call) -> Tensor:
    """One number in [0, 1) a position for each of three draws: the softmax, the smoothing and a teacher."""
    uniforms = torch.rand(3, call.target.shape[0], dtype=call.loss_dtype, device=call.target.device)
    # Trainers seed all ranks alike. With the same numbers, the ranks' errors would add up in place of cancelling.
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return (uniforms + rank * _GOLDEN_STEP % 1).frac() if rank else uniforms


def new_sample(call: Call) -> list[Tensor]:
    """Room for the classes and the values of every position."""
    shape, target = (call.target.shape[0], sum(_widths(call))), call.target
    return [target.new_empty(shape, dtype=torch.int32), target.new_empty(shape, dtype=call.loss_dtype)]


def draw(objective: Objective, block: Block, statistics: Statistics, drawn: list[Tensor]) -> None:
    """Write a block's rows of the sample. With a teacher, the block's scores are overwritten."""
    call, formula, table = objective.call, objective.formula, statistics.rows.table
    assert call.uniforms is not None
    of_softmax, of_smoothing, of_teacher = call.uniforms.unbind()
    widths = _widths(call)
    own, smoothing, named, others = zip(*(part.split_with_sizes(widths, 1) for part in drawn), strict=True)
    gradient = SoftmaxGradient(
        maximum=table.maximum,
        log_sum=table.log_sum,
        k=table.k,
        a=table.a,
        softcap=formula.softcap,
        scale=formula.scale,
        gain=_gain(objective),
    )
    checked_target = statistics.rows.checked_target
    objective.kernels.draw_entries(block.first, gradient, checked_target, block.own(of_softmax), *own)
    if _draws_smoothing(call):
        _draw_smoothing(objective, block, table.b, block.own(of_smoothing), *smoothing)
    if call.top_classes is not None:
        teacher, of_others = _teachers_gradient(objective, block, statistics)
        objective.kernels.take_entries(block.first, teacher, *named)
        objective.kernels.draw_entries(block.first, of_others, checked_target, block.own(of_teacher), *others)


def backward_from_sample(
    objective: Objective, side: Side, statistics: Statistics, drawn: list[Tensor], grad_output: GradOutput
) -> FlatTensors:
    """`statistics` and `grad_output` are those of the kept rows. The products run in the weight's own dtype."""
    call, formula, kernels = objective.call, objective.formula, objective.kernels
    assert side.weight is not None
    is_ignored = statistics.rows.checked_target == call.classes
    assert grad_output.values is not None
    upstream = grad_output.values if grad_output.factor is None else grad_output.values * grad_output.factor
    upstream = upstream.masked_fill(is_ignored, 0)
    classes, values = drawn
    sample = SampledGradient(classes=classes, values=values * upstream.unsqueeze(1))
    if call.projects_ignored:
        sample.is_ignored = is_ignored
    if formula.share and not _draws_smoothing(call):
        sample.by_position = statistics.rows.table.b * upstream
        sample.by_class = _mass(formula, -_gain(objective), call.classes, values)

    of_weight, of_bias = _into_head(objective, side, sample)
    of_rows = None
    if side.wants_rows:  # last, so that it is not in memory beside the temporaries of the others
        of_rows = in_callers_rows(kernels.sample_product(sample, in_memory(side.weight).contiguous()), call, side)
    return [of_rows, of_weight, of_bias]


def _into_head(objective: Objective, side: Side, sample: SampledGradient) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the weight and the bias, where they are wanted."""
    call, tables = objective.call, []
    assert side.weight is not None
    if side.wants_weight:
        hidden = side.rows if call.kept is None else side.rows[call.kept]
        tables.append(in_memory(hidden.to(side.weight.dtype)).contiguous())
    if side.wants_bias:
        tables.append(sample.values.new_ones(sample.values.shape[0], 1))
    products = objective.kernels.transposed_sample_products(sample, call.classes, tables) if tables else []
    of_bias = products.pop().squeeze(1).to(side.bias.dtype) if side.wants_bias and side.bias is not None else None
    return products.pop() if side.wants_weight else None, of_bias


def _widths(call: Call) -> list[int]:
    """How many columns each part has: the softmax with the target, the smoothing, a teacher's classes, the others."""
    samples = call.gradient_samples
    assert samples is not None
    teacher = [0, 0] if call.top_classes is None else [call.top_classes.shape[1], samples]
    return [1 + samples, samples if _draws_smoothing(call) else 0, *teacher]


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
    write_entries(block.first, columns, each[:, None].expand(columns.shape), objective.formula.softcap, classes, values)


def _teachers_gradient(
    objective: Objective, block: Block, statistics: Statistics
) -> tuple[TeacherEntries, SoftmaxGradient]:
    """The divergence's gradient at the teacher's own classes, and at the others."""
    call, softcap = objective.call, objective.formula.softcap
    assert call.comparison is not None
    assert call.top_classes is not None
    assert call.top_log_probs is not None
    assert statistics.term is not None
    assert statistics.per_entry is not None
    table = TopKTable(statistics.term)
    named = TeacherEntries(
        classes=block.own(call.top_classes),
        log_probs=block.own(call.top_log_probs),
        gradient=statistics.per_entry,
        loss=table.loss,
        softcap=softcap,
    )
    others = SoftmaxGradient(
        maximum=table.others_maximum,
        log_sum=table.others_log_sum,
        k=table.others_slope,
        a=None,
        softcap=softcap,
        scale=1 / call.comparison.temperature,
        gain=1.0,
    )
    return named, others
