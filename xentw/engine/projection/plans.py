"""How a call's scores are made and their gradient carried back, chosen from its sizes.

With N rows, V classes and width H in 16 bits, beyond the gradients' `2VH + 2NH` bytes:

    plan        matmuls  memory
    keep        3        2NV: the logits, which their gradient overwrites
    accumulate  3        4VH + 4NH: the gradients in float32, summed over chunks of rows during the forward pass
    recompute   4        4NH, and a block of classes whose logits are made again
    sample      1        a chunk, and the classes that were drawn

Other dtypes and frozen tensors change these sums, so they are computed.
"""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.engine.projection.sides import Side
from xentw.engine.sources import Projection
from xentw.kernels.interface import arithmetic_dtype


class Plan(enum.Enum):
    KEEP = "keep"
    ACCUMULATE = "accumulate"
    RECOMPUTE = "recompute"
    SAMPLE = "sample"
    MEASURE = "measure"  # no gradient is wanted


@dataclass(kw_only=True, frozen=True)
class Budget:
    """Each chunk reads the whole weight, and may rewrite its gradient, so thin ones leave a matmul waiting."""

    block_bytes: int  # of one source's logits
    fewest_rows: int
    class_multiple: int = 256


CPU_BUDGET = Budget(block_bytes=96 << 20, fewest_rows=256)
DEVICE_BUDGET = Budget(block_bytes=192 << 20, fewest_rows=1024)


@dataclass(kw_only=True)
class _GradientBytes:
    final: int = 0  # in their tensors' dtypes
    sums: int = 0  # in float32
    casts: int = 0  # those of `final` that are not their own sums
    weight_casts: int = 0


def choose_plan(call: Call, sides: list[Side], rows: int, *, may_keep: bool = True) -> Plan:
    """`rows` is the number that are projected. Ranks with shards of the same rows choose alike."""
    options = call.options
    if not call.wants_gradients():
        return Plan.MEASURE
    if options.gradient_samples is not None and options.gradient_samples < call.classes:
        return Plan.SAMPLE
    if options.recompute:
        return Plan.RECOMPUTE
    if may_keep and _keeping_takes_less(call, sides, rows):
        return Plan.KEEP
    # Only a sum has one upstream number, by which gradients that are made early can be scaled later.
    return Plan.RECOMPUTE if options.reduction == "none" else Plan.ACCUMULATE


def rows_in_a_chunk(call: Call, sides: list[Side], rows: int, plan: Plan) -> int:
    """Evened out, so that the last chunk is no sliver."""
    if not rows:
        return 1
    most = rows if plan is Plan.KEEP else _most_rows(call, sides, plan)
    chunks = -(-rows // most)
    return -(-rows // chunks)


def classes_in_a_block(call: Call, sides: list[Side], rows: int) -> int:
    budget = _budget(call)
    most = budget.block_bytes // max(rows * sum(side.bytes_a_score() for side in sides), 1)
    most = max(most // budget.class_multiple, 1) * budget.class_multiple
    blocks = max(-(-call.classes // most), 1)
    return max(-(-call.classes // (blocks * budget.class_multiple)), 1) * budget.class_multiple


def _keeping_takes_less(call: Call, sides: list[Side], rows: int) -> bool:
    gradients, row_bytes = _gradient_bytes(call, sides, rows), _row_bytes(call, sides)
    chunk = min(rows, _most_rows(call, sides, Plan.ACCUMULATE))
    keeping = gradients.final + rows * row_bytes
    accumulating = gradients.sums + max(chunk * row_bytes, gradients.casts)
    return keeping <= accumulating


def _most_rows(call: Call, sides: list[Side], plan: Plan) -> int:
    budget, row_bytes = _budget(call), max(_row_bytes(call, sides), 1)
    allowed = budget.block_bytes * len(sides)
    gradients = _gradient_bytes(call, sides, 0)
    fewest = budget.fewest_rows
    if plan is Plan.ACCUMULATE:  # The last cast sets the peak, so a chunk of its size is free.
        allowed += gradients.weight_casts
    elif call.options.recompute:  # The gradients are yet to be made, so until then their room is free.
        fewest = min(fewest, (allowed + gradients.final) // row_bytes)
    return max(allowed // row_bytes, fewest, 1)


def _budget(call: Call) -> Budget:
    return CPU_BUDGET if call.target.is_cpu else DEVICE_BUDGET


def _widest(call: Call) -> int:
    return call.classes if call.shard is None else call.shard.widest


def _row_bytes(call: Call, sides: list[Side]) -> int:
    return _widest(call) * sum(side.bytes_a_score() for side in sides)


def _gradient_bytes(call: Call, sides: list[Side], rows: int) -> _GradientBytes:
    found, classes = _GradientBytes(), _widest(call)

    def add(count: int, dtype: torch.dtype, sum_dtype: torch.dtype) -> int:
        cast = 0 if dtype == sum_dtype else count * dtype.itemsize
        found.final += count * dtype.itemsize
        found.sums += count * sum_dtype.itemsize
        found.casts += cast
        return cast

    for side in sides:
        source, sum_dtype = side.source, arithmetic_dtype(side.dtype)
        if isinstance(source, Tensor) and side.wanted.rows:
            add(rows * classes, source.dtype, sum_dtype)
        if isinstance(source, Projection) and side.wanted.rows:
            add(rows * source.hidden.shape[1], source.hidden.dtype, sum_dtype)
        if isinstance(source, Projection) and side.wanted.weight:
            found.weight_casts += add(classes * source.weight.shape[1], source.weight.dtype, sum_dtype)
    return found
