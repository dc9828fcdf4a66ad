"""Units in which the gradient of float16 scores is measured.

A unit is a power of two that puts the largest possible entry near the top of float16's range, so that small
probabilities do not underflow, even before a loss scale is known.
"""

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.objectives.objective import Objective
from xentw.engine.statistics import ComparisonTable, Statistics
from xentw.kernels import arithmetic
from xentw.kernels.interface import GradOutput

_CEILING = 2.0**15


def needs_a_unit(call: Call) -> bool:
    return torch.float16 in (call.dtype, call.second_dtype) and len(call.target) > 0


def unit_of_a_call(objective: Objective) -> Tensor:
    """From the weights alone. The weight's gradient is summed in it; a chunk may turn out to need a larger one."""
    call, formula = objective.call, objective.formula
    classes = call.classes if call.shard is None else call.shard.all_classes
    checked_target = arithmetic.check_targets(call.target, classes, formula.ignore_index)
    position_weight = torch.ones_like(checked_target, dtype=torch.float32)
    if call.position_weight is not None:
        position_weight = call.position_weight
    position_weight = position_weight.masked_fill(checked_target == classes, 0)
    weight = position_weight * arithmetic.target_weight(checked_target, classes, formula, torch.float32)
    mass = arithmetic.class_mass(formula, classes, weight).sum()
    a, b = arithmetic.coefficients(weight, position_weight, mass, formula)
    bound = (weight + 2 * a.abs() + b * mass) * formula.scale
    return _unit(bound + _of_the_divergence(call, weight))


def unit_of_rows(objective: Objective, statistics: Statistics, grad_output: GradOutput) -> Tensor:
    call, table = objective.call, statistics.rows.table
    bound = table.weight + table.a.abs() + table.k.abs()
    if call.chosen is not None and statistics.entropy is not None:
        bound += statistics.entropy
    if statistics.second_rows is not None:
        bound += statistics.second_rows.a.abs() + statistics.second_rows.k.abs()
    bound = bound * objective.formula.scale + _of_the_divergence(call, table.weight)
    if call.comparison is not None and statistics.term is not None:
        bound += ComparisonTable(statistics.term).loss.abs().nan_to_num(posinf=0) / call.comparison.pair_temperature
    if grad_output.values is not None:
        upstream = grad_output.values.abs()
        by_row = upstream.sum(0) if call.chosen is not None else upstream
        bound = (bound * by_row).masked_fill(statistics.rows.checked_target == call.classes, 0)
    return _unit(bound if grad_output.factor is None else (bound * grad_output.factor).abs())


def in_unit(grad_output: GradOutput, unit: Tensor) -> GradOutput:
    factor = 1.0 if grad_output.factor is None else grad_output.factor
    return GradOutput(values=grad_output.values, factor=factor / unit)


def _of_the_divergence(call: Call, weight: Tensor) -> Tensor | float:
    comparison = call.comparison
    if comparison is None:
        return 0.0
    gain = 1.0 if comparison.symmetric else comparison.pair_temperature**2
    return weight * (2 * comparison.alpha * gain / comparison.pair_temperature)


def _unit(bounds: Tensor) -> Tensor:
    return (bounds.amax() / _CEILING).clamp(min=2.0**-100).log2().ceil().exp2()
