"""The GPU backend: Triton kernels. With TRITON_INTERPRET=1 they run on CPU tensors, slowly, for tests."""

import torch
import triton
from torch import Tensor

from xentw.kernels.cuda import launching, softmaxes, tile_pairs, tiles
from xentw.kernels.cuda.bags import sample_product as sample_product
from xentw.kernels.cuda.bags import transposed_sample_products as transposed_sample_products
from xentw.kernels.cuda.drawing import draw_entries as draw_entries
from xentw.kernels.cuda.drawing import take_entries as take_entries
from xentw.kernels.cuda.launching import Arguments, launch_blocks, launch_rows, strides_of
from xentw.kernels.interface import (
    GradOutput,
    Mean,
    Pair,
    PairFormula,
    RowFormula,
    RowStatistics,
    ShardStatistics,
    is_planar,
)
from xentw.kernels.memory import empty_gradient, empty_statistics
from xentw.kernels.tables import (
    ExtraGradientTable,
    LossTable,
    PairTable,
    RowTable,
    ShardPairTable,
    ShardTable,
    SoftmaxTable,
)

_MEAN_TILE = 16384


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why these kernels cannot take such scores, or None."""
    interpreted = not isinstance(tiles.statistics, triton.JITFunction)
    if device.type == "cuda" or (interpreted and device.type == "cpu"):
        return None
    return f"it runs on CUDA, and the input is on {device}"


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
    return _gradient(scores, rows, formula, grad_output, extra=None, extra_scale=1.0, overwrite=overwrite)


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
    second_out = out  # unless the pair is symmetric, nothing is written through it
    if pair.formula.symmetric:
        second_out = pair.second if overwrite else empty_gradient(pair.second, False)
    arguments: Arguments = {
        "table": rows.table.buffer,
        "checked_target": rows.checked_target,
        "pair_table": table.buffer,
        "compared": None if pair.second.shape == pair.first.shape else pair.second.shape[-1],
        "out": out,
        "out_stride": out.stride(-2),
        "second_out": second_out,
        "second_out_stride": second_out.stride(-2),
        **gradient_arguments(formula, grad_output),
        **_pair_arguments(pair, second_rows, formula),
    }
    launch_blocks(tile_pairs.gradients, [pair.first, pair.second, second_out, out], 2, arguments)
    return [out, second_out] if pair.formula.symmetric else [out]


def softmax_statistics(scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float) -> SoftmaxTable:
    return softmax_of_kept_rows(scores, checked_target, scores.shape[-1], softcap, scale)


def softmax_of_kept_rows(
    scores: Tensor, target: Tensor | None, ignore_index: int, softcap: float, scale: float
) -> SoftmaxTable:
    """`softmax_statistics`, for a target that is not checked. Without one, every row is kept."""
    buffer = scores.new_empty(SoftmaxTable.height, scores.shape[0], dtype=torch.float32)
    arguments: Arguments = {
        "table": buffer,
        "target": target,
        "ignore_index": ignore_index,
        "scale": float(scale),
        "softcap": float(softcap) or None,
    }
    launch_rows(softmaxes.statistics, [scores], 2, arguments)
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
    return _gradient(scores, rows, formula, GradOutput(), extra=extra, extra_scale=extra_scale, overwrite=overwrite)


def mean(losses: LossTable, rows: RowTable, denominator: Tensor | None) -> Mean:
    summands = _within_a_tile(losses.loss)
    divisors = _within_a_tile(rows.weight if denominator is None else denominator)
    result, reciprocal = summands.new_empty(()), summands.new_empty(())
    arguments: Arguments = {
        "losses": summands,
        "loss_count": summands.numel(),
        "divisors": divisors,
        "divisor_count": divisors.numel(),
        "result": result,
        "reciprocal": reciprocal,
        "BLOCK": _MEAN_TILE,
    }
    launching.run(tiles.mean, arguments, beside=summands, programs=1, warps=16)
    return Mean(value=result, reciprocal=reciprocal)


def gradient_arguments(formula: RowFormula, grad_output: GradOutput) -> Arguments:
    """What every kernel takes that computes the gradient of the rows' own losses."""
    values = grad_output.values
    return {
        "prior": formula.prior,
        "share": formula.share,
        "pad": formula.pad,
        "scale": formula.scale,
        "softcap": formula.softcap or None,
        "NORMALIZE": formula.normalize,
        "grad_values": values,
        "grad_values_stride": int(values is not None and values.numel() > 1),
        "factor": grad_output.factor,
    }


def divergence_arguments(formula: PairFormula) -> Arguments:
    """What every kernel takes that computes a divergence."""
    return {
        "pair_scale": formula.scale,
        "forward_share": formula.forward,
        "reverse_share": formula.reverse,
        "mixture": formula.mixture or None,
        "own_share": formula.own_share,
        "alpha": formula.alpha,
    }


def _statistics(
    scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, predict: bool, finishes: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    buffer, checked_target, prediction = empty_statistics(target, predict)
    arguments: Arguments = {
        "table": buffer,
        "checked_target": checked_target,
        "prediction": prediction,
        "target": target,
        "position_weight": position_weight,
        "class_weight": formula.class_weight,
        "prior": formula.prior,
        "ignore_index": formula.ignore_index,
        "pad": formula.pad,
        "confidence": formula.confidence,
        "share": formula.share,
        "scale": formula.scale,
        "softcap": formula.softcap or None,
        "NORMALIZE": formula.normalize,
        "SMOOTH": formula.share != 0,
        "DIVIDES_BY_MASS": formula.divides_by_mass,
        "WEIGHS_SMOOTHING": formula.weighs_smoothing,
        "FINISHES": finishes,
    }
    launch_rows(tiles.statistics, [_readable(scores)], 1, arguments)
    return buffer, checked_target, prediction


def _gradient(
    scores: Tensor,
    rows: RowStatistics,
    formula: RowFormula,
    grad_output: GradOutput,
    *,
    extra: ExtraGradientTable | None,
    extra_scale: float,
    overwrite: bool,
) -> Tensor:
    scores = _readable(scores)
    out = scores if overwrite else empty_gradient(scores, is_planar(scores))
    _, out_stride = strides_of(out)
    arguments: Arguments = {
        "table": rows.table.buffer,
        "checked_target": rows.checked_target,
        "extra": None if extra is None else extra.buffer,
        "extra_scale": float(extra_scale),
        "out": out,
        "out_stride": out_stride,
        "READS_SCORES": formula.normalize or extra is not None,
        **gradient_arguments(formula, grad_output),
    }
    launch_blocks(tiles.gradient, [scores] if overwrite else [scores, out], 2 if formula.softcap else 1, arguments)
    return out


def _pair_statistics(
    pair: Pair, checked_target: Tensor, rows: RowTable | None, second_rows: RowTable | None, formula: RowFormula
) -> Tensor:
    """Without `rows`, the table is a shard's."""
    buffer = checked_target.new_empty(PairTable.height, checked_target.numel(), dtype=torch.float32)
    arguments: Arguments = {
        "table": None if rows is None else rows.buffer,
        "checked_target": checked_target,
        "softcap": formula.softcap or None,
        "pair_table": buffer,
        "IGNORED": pair.first.shape[-1],
        "FINISHES": rows is not None,
        **_pair_arguments(pair, second_rows, formula),
    }
    launch_rows(tile_pairs.statistics, [pair.compared(), pair.second], 2, arguments)
    return buffer


def _pair_arguments(pair: Pair, second_rows: RowTable | None, formula: RowFormula) -> Arguments:
    group_stride, stride = strides_of(pair.second)
    return {
        "second": pair.second,
        "second_group_stride": group_stride,
        "second_stride": stride,
        "second_table": None if second_rows is None else second_rows.buffer,
        "second_softcap": pair.second_softcap(formula) or None,
        **divergence_arguments(pair.formula),
    }


def _readable(scores: Tensor) -> Tensor:
    return scores if scores.stride(-1) == 1 or is_planar(scores) else scores.contiguous()


def _within_a_tile(vector: Tensor) -> Tensor:
    return vector if 0 < vector.numel() <= _MEAN_TILE else vector.sum()
