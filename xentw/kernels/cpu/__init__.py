"""The CPU backend: Numba kernels, on a pool of our own threads."""

import platform

import llvmlite.binding
import numba
import torch
from torch import Tensor

from xentw.kernels.cpu import compiling, drawing, planes, positions, row_pairs, softmaxes
from xentw.kernels.cpu import rows as row_kernels
from xentw.kernels.cpu.arguments import (
    address_of,
    pack_drawing,
    pack_factors,
    pack_formula,
    pack_layout,
    pack_pair_shares,
    pack_positions,
    pack_scores,
)
from xentw.kernels.cpu.threads import run_shared
from xentw.kernels.interface import (
    Gradients,
    GradOutput,
    Mean,
    Pair,
    RowFormula,
    RowStatistics,
    ShardStatistics,
)
from xentw.kernels.memory import allocate, empty_gradient, empty_statistics
from xentw.kernels.tables import (
    ExtraGradientTable,
    LossTable,
    PairTable,
    RowTable,
    ShardPairTable,
    ShardTable,
    SoftmaxTable,
)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why these kernels cannot take such scores, or None."""
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if dtype == torch.float16 and platform.machine().lower() in ("x86_64", "amd64"):
        features = numba.config.CPU_FEATURES
        if "+f16c" not in (llvmlite.binding.get_host_cpu_features().flatten() if features is None else features):
            return "float16 needs a processor with F16C"
    return compiling.obstacle()


def row_statistics(
    scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, *, predict: bool
) -> RowStatistics:
    buffer, checked_target, prediction = _statistics(scores, target, position_weight, formula, predict, finishes=True)
    return RowStatistics(table=RowTable(buffer), checked_target=checked_target, prediction=prediction)


def shard_statistics(scores: Tensor, target: Tensor, formula: RowFormula, *, predict: bool) -> ShardStatistics:
    buffer, checked_target, prediction = _statistics(scores, target, None, formula, predict, finishes=False)
    return ShardStatistics(table=ShardTable(buffer), checked_target=checked_target, prediction=prediction)


def row_gradient(
    scores: Tensor, rows: RowStatistics, formula: RowFormula, grad_output: GradOutput, *, overwrite: bool
) -> Tensor:
    scores, planar = _readable(scores)
    out = scores if overwrite else empty_gradient(scores, planar)
    run_shared(
        planes.gradient if planar else row_kernels.gradient,
        pack_layout(scores, planar),
        pack_scores(scores, planar, rows.table.buffer, out),
        pack_factors(rows.checked_target, grad_output),
        pack_formula(formula),
        owners=[scores, rows, formula, grad_output, out],
    )
    return out


def pair_statistics(pair: Pair, rows: RowStatistics, second_rows: RowTable | None, formula: RowFormula) -> PairTable:
    return PairTable(_pair_statistics(pair, rows.checked_target, rows.table, second_rows, formula))


def shard_pair_statistics(pair: Pair, checked_target: Tensor, formula: RowFormula) -> ShardPairTable:
    return ShardPairTable(_pair_statistics(pair, checked_target, None, None, formula))


def pair_gradients(
    pair: Pair,
    rows: RowStatistics,
    second_rows: RowTable | None,
    table: PairTable,
    formula: RowFormula,
    grad_output: GradOutput,
    *,
    overwrite: bool,
) -> Gradients:
    out = pair.first if overwrite else empty_gradient(pair.first, False)
    second_out = None
    if pair.formula.symmetric:
        second_out = pair.second if overwrite else empty_gradient(pair.second, False)
    run_shared(
        row_pairs.gradients,
        pack_layout(pair.first, False),
        pack_scores(pair.first, False, rows.table.buffer, out),
        pack_scores(pair.second, False, _buffer_of(second_rows), second_out),
        pack_factors(rows.checked_target, grad_output),
        table.buffer.data_ptr(),
        pack_formula(formula),
        pack_pair_shares(pair.formula),
        owners=[pair, rows, second_rows, table, formula, grad_output, out, second_out],
    )
    return Gradients(first=out, second=second_out)


def softmax_statistics(scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float) -> SoftmaxTable:
    buffer = checked_target.new_empty(SoftmaxTable.height, checked_target.numel(), dtype=torch.float32)
    run_shared(
        softmaxes.statistics,
        pack_layout(scores, False),
        pack_scores(scores, False, buffer, None),
        checked_target.data_ptr(),
        float(softcap),
        float(scale),
        owners=[scores, checked_target, buffer],
    )
    return SoftmaxTable(buffer)


def extended_gradient(
    scores: Tensor,
    rows: RowStatistics,
    formula: RowFormula,
    extra: ExtraGradientTable,
    *,
    extra_scale: float,
    overwrite: bool,
) -> Tensor:
    out = scores if overwrite else empty_gradient(scores, False)
    run_shared(
        softmaxes.extended_gradient,
        pack_layout(scores, False),
        pack_scores(scores, False, rows.table.buffer, out),
        rows.checked_target.data_ptr(),
        pack_formula(formula),
        extra.buffer.data_ptr(),
        float(extra_scale),
        owners=[scores, rows, formula, extra, out],
    )
    return out


def draw(
    scores: Tensor,
    softmax: SoftmaxTable,
    checked_target: Tensor,
    uniform: Tensor,
    *,
    softcap: float,
    scale: float,
    count: int,
) -> Tensor:
    drawn = allocate((checked_target.numel(), count), torch.int64, scores.device)
    run_shared(
        drawing.draw,
        pack_layout(scores, False),
        pack_scores(scores, False, softmax.buffer, None),
        pack_drawing(checked_target, uniform, drawn, softcap, scale),
        owners=[scores, softmax, checked_target, uniform, drawn],
    )
    return drawn


def mean(losses: LossTable, rows: RowTable, denominator: Tensor | None) -> Mean:
    buffer = rows.buffer
    value = buffer.new_empty(())
    count = buffer.numel() // RowTable.height
    reciprocal = positions.mean(
        losses.buffer.data_ptr(), buffer.data_ptr(), count, address_of(denominator), value.data_ptr()
    )
    return Mean(value=value, reciprocal=reciprocal)


def are_sound(*vectors: Tensor | None) -> bool:
    """Whether these contiguous float32 numbers are all finite and at least 0. It is quicker than asking torch."""
    for vector in vectors:
        if vector is not None and not positions.is_sound(vector.data_ptr(), vector.numel()):
            return False
    return True


def _statistics(
    scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, predict: bool, finishes: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    buffer, checked_target, prediction = empty_statistics(target, predict)
    scores, planar = _readable(scores)
    run_shared(
        planes.statistics if planar else row_kernels.statistics,
        pack_layout(scores, planar),
        pack_scores(scores, planar, buffer, None),
        pack_positions(target, position_weight, checked_target, prediction),
        pack_formula(formula),
        finishes,
        owners=[scores, target, position_weight, formula, buffer, checked_target, prediction],
    )
    return buffer, checked_target, prediction


def _pair_statistics(
    pair: Pair, checked_target: Tensor, rows: RowTable | None, second_rows: RowTable | None, formula: RowFormula
) -> Tensor:
    """Without `rows`, the table is a shard's."""
    buffer = checked_target.new_empty(PairTable.height, checked_target.numel(), dtype=torch.float32)
    run_shared(
        row_pairs.statistics,
        pack_layout(pair.first, False),
        pack_scores(pair.first, False, _buffer_of(rows), None),
        pack_scores(pair.second, False, _buffer_of(second_rows), None),
        checked_target.data_ptr(),
        buffer.data_ptr(),
        pack_formula(formula),
        pack_pair_shares(pair.formula),
        rows is not None,
        owners=[pair, checked_target, rows, second_rows, buffer],
    )
    return buffer


def _readable(scores: Tensor) -> tuple[Tensor, bool]:
    """Scores with either their classes or their positions side by side, and whether it is their positions."""
    strides = scores.stride()
    if strides[-1] == 1:
        return scores, False
    if strides[-2] == 1:
        return scores, True
    return scores.clone(memory_format=torch.contiguous_format), False


def _buffer_of(table: RowTable | None) -> Tensor | None:
    return None if table is None else table.buffer
