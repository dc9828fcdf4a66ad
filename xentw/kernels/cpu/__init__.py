"""The CPU backend: Numba kernels, on torch's OpenMP threads or a pool of our own."""

import platform

import llvmlite.binding
import numba
import torch
from torch import Tensor

from xentw.kernels.cpu import compiling, planes, positions, row_pairs, softmaxes
from xentw.kernels.cpu import rows as row_kernels
from xentw.kernels.cpu.drawing import draw_entries as draw_entries
from xentw.kernels.cpu.launching import (
    launch,
    pack_factors,
    pack_formula,
    pack_pair_shares,
    pack_positions,
    pack_scores,
)
from xentw.kernels.interface import (
    GradOutput,
    Mean,
    Pair,
    RowFormula,
    RowStatistics,
    ShardStatistics,
)
from xentw.kernels.memory import empty_gradient, empty_statistics
from xentw.kernels.sample import sample_product as sample_product
from xentw.kernels.sample import take_entries as take_entries
from xentw.kernels.sample import transposed_sample_products as transposed_sample_products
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
    arguments = (
        pack_scores(scores, rows.table.buffer, out, planar=planar),
        pack_factors(rows.checked_target, grad_output),
        pack_formula(formula),
    )
    owners = [scores, rows, formula, grad_output, out]
    if planar:
        launch(planes.gradient, scores.shape, *arguments, owners=owners, planar=True)
    else:
        launch(row_kernels.gradient, scores.shape, *arguments, None, 1.0, owners=owners)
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
) -> list[Tensor]:
    out = pair.first if overwrite else empty_gradient(pair.first, False)
    second_out = None
    if pair.formula.symmetric:
        second_out = pair.second if overwrite else empty_gradient(pair.second, False)
    launch(
        row_pairs.gradients,
        pair.first.shape,
        pack_scores(pair.first, rows.table.buffer, out),
        pack_scores(pair.second, _buffer_of(second_rows), second_out),
        pack_factors(rows.checked_target, grad_output),
        table.buffer.data_ptr(),
        pack_formula(formula),
        pack_pair_shares(pair.formula, formula),
        owners=[pair, rows, second_rows, table, formula, grad_output, out, second_out],
    )
    return [out] if second_out is None else [out, second_out]


def softmax_statistics(scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float) -> SoftmaxTable:
    buffer = checked_target.new_empty(SoftmaxTable.height, checked_target.numel(), dtype=torch.float32)
    launch(
        softmaxes.statistics,
        scores.shape,
        pack_scores(scores, buffer),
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
    launch(
        row_kernels.gradient,
        scores.shape,
        pack_scores(scores, rows.table.buffer, out),
        pack_factors(rows.checked_target, GradOutput()),
        pack_formula(formula),
        extra.buffer.data_ptr(),
        float(extra_scale),
        owners=[scores, rows, formula, extra, out],
    )
    return out


def mean(losses: LossTable, rows: RowTable, denominator: Tensor | None) -> Mean:
    buffer = rows.buffer
    value = buffer.new_empty(())
    count = buffer.numel() // RowTable.height
    divisor = 0 if denominator is None else denominator.data_ptr()
    reciprocal = positions.mean(losses.buffer.data_ptr(), buffer.data_ptr(), count, divisor, value.data_ptr())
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
    launch(
        planes.statistics if planar else row_kernels.statistics,
        scores.shape,
        pack_scores(scores, buffer, planar=planar),
        pack_positions(target, position_weight, checked_target, prediction),
        pack_formula(formula),
        finishes,
        owners=[scores, target, position_weight, formula, buffer, checked_target, prediction],
        planar=planar,
    )
    return buffer, checked_target, prediction


def _pair_statistics(
    pair: Pair, checked_target: Tensor, rows: RowTable | None, second_rows: RowTable | None, formula: RowFormula
) -> Tensor:
    """Without `rows`, the table is a shard's."""
    buffer = checked_target.new_empty(PairTable.height, checked_target.numel(), dtype=torch.float32)
    launch(
        row_pairs.statistics,
        pair.first.shape,
        pack_scores(pair.first, _buffer_of(rows)),
        pack_scores(pair.second, _buffer_of(second_rows)),
        checked_target.data_ptr(),
        buffer.data_ptr(),
        pack_formula(formula),
        pack_pair_shares(pair.formula, formula),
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
