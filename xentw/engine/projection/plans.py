"""Which rows of a fused call are projected, in which blocks, and how their gradient is carried back.

With N rows, V classes and width H in 16 bits, beyond the gradients' `2VH + 2NH` bytes:

    plan        matmuls  memory
    keep        3        2NV: the logits, which their gradient overwrites
    accumulate  3        4VH + 4NH: the gradients in float32, summed over chunks of rows during the forward pass
    recompute   4        4NH, and a block of classes whose logits are made again
    sample      1        a chunk, and the classes that were drawn
    measure     1        a chunk: no gradient is wanted

Unless an option asks for another, a call takes "keep" or "accumulate", whichever has the lower peak. Where the latter
cannot serve, "recompute" stands in. Other dtypes and frozen tensors change these sums, so they are computed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from xentw.engine.call import Call, Plan, Side
from xentw.engine.sharded.collectives import summed
from xentw.kernels.interface import arithmetic_dtype

# A sync idles a GPU for about 0.2 ms. In a batch with little padding, skipping the padding saves that from here on.
WORTH_A_WAIT = 10**13  # operations
_MIXING_COPIES = 4  # of a chunk in float32, while an ensemble's members are mixed


@dataclass(kw_only=True, frozen=True)
class Budget:
    """Each chunk reads the whole weight, and may rewrite its gradient, so thin ones leave a matmul waiting."""

    block_bytes: int  # of one side's logits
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


def choose(call: Call, sides: list[Side]) -> None:
    """Set the call's kept rows and its plan. Ranks with shards of the same rows choose alike."""
    needs_no_sync = call.may_read_values or (call.backend == "lean" and call.target.is_cpu and not call.is_spread)
    if needs_no_sync or (call.may_wait and _operations(call, sides) > WORTH_A_WAIT):
        call.kept = _find_kept_rows(call)
    else:
        call.projects_ignored = call.ignore_index is not None
    call.projected = (call.target if call.kept is None else call.kept).shape[0]
    call.plan = plan_of(call, sides)


def plan_of(call: Call, sides: list[Side]) -> Plan:
    if not call.wants_gradients:
        return "measure"
    if call.gradient_samples is not None and call.gradient_samples < call.classes:
        return "sample"
    if call.recompute:
        return "recompute"
    if call.may_keep_logits and _keeping_takes_less(call, sides):
        return "keep"
    # Gradients that are made early are scaled later. That takes one upstream number, which only a sum or a mean has,
    # and a range that holds them before the loss scale is known, which float16 lacks.
    is_symmetric = call.comparison is not None and call.comparison.symmetric
    has_float16 = call.dtype == torch.float16 or (is_symmetric and sides[1].dtype == torch.float16)
    return "recompute" if call.reduction == "none" or has_float16 else "accumulate"


def ignored_rows(call: Call) -> Tensor | None:
    """A mask of the positions that the call ignores, or None if it can ignore none."""
    if call.ignore_index is None:
        return None
    return call.target == call.ignore_index if call.chosen is None else (call.chosen == call.ignore_index).all(1)


def rows_in_a_chunk(call: Call, sides: list[Side]) -> int:
    """Evened out, so that the last chunk is no sliver."""
    rows = max(call.projected, 1)
    chunks = -(-rows // _most_rows(call, sides, call.plan))
    return -(-rows // chunks)


def classes_in_a_block(call: Call, sides: list[Side]) -> int:
    budget = CPU_BUDGET if call.target.is_cpu else DEVICE_BUDGET
    most = budget.block_bytes // max(call.projected * _bytes_a_score(call, sides), 1)
    most = max(most // budget.class_multiple, 1) * budget.class_multiple
    blocks = max(-(-call.classes // most), 1)
    return max(-(-call.classes // (blocks * budget.class_multiple)), 1) * budget.class_multiple


def has_second_buffer(call: Call, second: Side) -> bool:
    """Whether the second scores are made in a buffer. A teacher's logits are read where they are."""
    return second.weight is not None or (call.comparison is not None and call.comparison.symmetric)


def _find_kept_rows(call: Call) -> Tensor | None:
    ignored = ignored_rows(call)
    if ignored is None and not call.is_spread:
        return None
    is_kept = torch.ones_like(call.target, dtype=torch.bool) if ignored is None else ~ignored
    if call.shard is not None and call.is_spread:  # Ranks must make the same chunks, even if their targets differ.
        is_kept = summed(is_kept.to(torch.int32), call.shard.groups)
    kept = is_kept.nonzero().squeeze(1)
    return None if kept.shape == call.target.shape else kept


def _operations(call: Call, sides: list[Side]) -> int:
    width = 0
    for side in sides:
        if side.weight is not None:
            width += side.weight.shape[1]
    matmuls = 3 if call.wants_gradients else 1
    classes = call.classes if call.shard is None else call.shard.widest
    return 2 * matmuls * call.target.shape[0] * classes * width


def _keeping_takes_less(call: Call, sides: list[Side]) -> bool:
    """Whether "keep" has no higher peak than "accumulate"."""
    budget = CPU_BUDGET if call.target.is_cpu else DEVICE_BUDGET
    rows, row_bytes = call.projected, _row_bytes(call, sides)
    if rows * row_bytes <= budget.block_bytes:  # One chunk would hold them all.
        return True
    gradients = _gradient_bytes(call, sides, rows)
    chunk = min(rows, _most_rows(call, sides, "accumulate"))
    keeping = gradients.final + rows * row_bytes
    accumulating = gradients.sums + max(chunk * row_bytes, gradients.casts)
    return keeping <= accumulating


def _most_rows(call: Call, sides: list[Side], plan: Plan) -> int:
    budget = CPU_BUDGET if call.target.is_cpu else DEVICE_BUDGET
    row_bytes = max(_row_bytes(call, sides), 1)
    allowed = budget.block_bytes * min(len(sides), 2)
    fewest = budget.fewest_rows
    if plan == "accumulate":  # The last cast sets the peak, so a chunk of its size is free.
        allowed += _gradient_bytes(call, sides, 0).weight_casts
    elif call.recompute:  # The gradients are yet to be made, so until then their room is free.
        fewest = min(fewest, (allowed + _gradient_bytes(call, sides, 0).final) // row_bytes)
    return max(allowed // row_bytes, fewest, 1)


def _row_bytes(call: Call, sides: list[Side]) -> int:
    return (call.classes if call.shard is None else call.shard.widest) * _bytes_a_score(call, sides)


def _bytes_a_score(call: Call, sides: list[Side]) -> int:
    """For one class of one row, in a block of all sides."""
    if len(sides) > 2:
        return call.dtype.itemsize + _MIXING_COPIES * call.loss_dtype.itemsize
    if len(sides) == 2 and has_second_buffer(call, sides[1]):
        return call.dtype.itemsize + sides[1].dtype.itemsize
    return call.dtype.itemsize


def _gradient_bytes(call: Call, sides: list[Side], rows: int) -> _GradientBytes:
    found = _GradientBytes()
    classes = call.classes if call.shard is None else call.shard.widest

    def add(count: int, dtype: torch.dtype, sum_dtype: torch.dtype) -> int:
        cast = 0 if dtype == sum_dtype else count * dtype.itemsize
        found.final += count * dtype.itemsize
        found.sums += count * sum_dtype.itemsize
        found.casts += cast
        return cast

    for side in sides:
        sum_dtype = arithmetic_dtype(side.dtype)
        if side.wants_rows:
            add(rows * (classes if side.weight is None else side.rows.shape[1]), side.rows.dtype, sum_dtype)
        if side.weight is not None and side.wants_weight and (side is sides[0] or not call.shares_head):
            found.weight_casts += add(classes * side.weight.shape[1], side.weight.dtype, sum_dtype)
    return found
