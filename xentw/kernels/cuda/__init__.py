"""The GPU backend: Triton kernels. With TRITON_INTERPRET=1 they run on CPU tensors, slowly, for tests."""

import torch
import triton
from torch import Tensor

from xentw.kernels.cuda import launching, softmaxes, tile_pairs, tiles
from xentw.kernels.cuda.launching import Arguments, Load, Tiling, strides_of
from xentw.kernels.interface import (
    Gradients,
    GradOutput,
    Mean,
    Pair,
    RowFormula,
    RowStatistics,
    ShardStatistics,
    chance_bits,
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
) -> Gradients:
    out = pair.first if overwrite else empty_gradient(pair.first, False)
    second_out = out  # unless the pair is symmetric, nothing is written through it
    if pair.formula.symmetric:
        second_out = pair.second if overwrite else empty_gradient(pair.second, False)
    Tiling.of([pair.first, pair.second], Load.HEAVY, written=[out, second_out]).launch_blocks(
        tile_pairs.gradients,
        table=rows.table.buffer,
        checked_target=rows.checked_target,
        pair_table=table.buffer,
        out=out,
        out_stride=out.stride(-2),
        second_out=second_out,
        second_out_stride=second_out.stride(-2),
        **_formula_arguments(formula),
        **_pair_arguments(pair, second_rows, formula),
        **_grad_arguments(grad_output),
    )
    return Gradients(first=out, second=second_out if pair.formula.symmetric else None)


def softmax_statistics(scores: Tensor, checked_target: Tensor, *, softcap: float, scale: float) -> SoftmaxTable:
    buffer = checked_target.new_empty(SoftmaxTable.height, checked_target.numel(), dtype=torch.float32)
    Tiling.of([scores], Load.MEDIUM).launch_rows(
        softmaxes.statistics,
        table=buffer,
        checked_target=checked_target,
        scale=float(scale),
        softcap=float(softcap) or None,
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
    return _gradient(scores, rows, formula, GradOutput(), extra=extra, extra_scale=extra_scale, overwrite=overwrite)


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
    drawn = checked_target.new_empty(checked_target.numel(), count)
    bits = chance_bits(count)
    Tiling.of([scores], Load.HEAVY).launch_rows(
        softmaxes.draw,
        table=softmax.buffer,
        checked_target=checked_target,
        scale=float(scale),
        softcap=float(softcap) or None,
        uniform=uniform,
        drawn=drawn,
        SAMPLES=count,
        BITS=bits,
        UNIT=2.0**bits,
    )
    return drawn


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


def _statistics(
    scores: Tensor, target: Tensor, position_weight: Tensor | None, formula: RowFormula, predict: bool, finishes: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    buffer, checked_target, prediction = empty_statistics(target, predict)
    Tiling.of([_readable(scores)], _load_of(formula, predict)).launch_rows(
        tiles.statistics,
        table=buffer,
        checked_target=checked_target,
        prediction=prediction,
        target=target,
        position_weight=position_weight,
        class_weight=formula.class_weight,
        ignore_index=formula.ignore_index,
        confidence=formula.confidence,
        SMOOTH=formula.share != 0,
        DIVIDES_BY_MASS=formula.divides_by_mass,
        WEIGHS_SMOOTHING=formula.weighs_smoothing,
        FINISHES=finishes,
        **_formula_arguments(formula),
    )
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
    load = _load_of(formula, rows.prediction is not None) if extra is None else Load.MEDIUM
    Tiling.of([scores], load, written=[out]).launch_blocks(
        tiles.gradient,
        table=rows.table.buffer,
        checked_target=rows.checked_target,
        extra=None if extra is None else extra.buffer,
        extra_scale=float(extra_scale),
        out=out,
        out_stride=strides_of(out).inner,
        READS_SCORES=formula.normalize or extra is not None,
        **_formula_arguments(formula),
        **_grad_arguments(grad_output),
    )
    return out


def _pair_statistics(
    pair: Pair, checked_target: Tensor, rows: RowTable | None, second_rows: RowTable | None, formula: RowFormula
) -> Tensor:
    """Without `rows`, the table is a shard's."""
    buffer = checked_target.new_empty(PairTable.height, checked_target.numel(), dtype=torch.float32)
    Tiling.of([pair.first, pair.second], Load.HEAVY).launch_rows(
        tile_pairs.statistics,
        table=None if rows is None else rows.buffer,
        checked_target=checked_target,
        softcap=formula.softcap or None,
        pair_table=buffer,
        FINISHES=rows is not None,
        **_pair_arguments(pair, second_rows, formula),
    )
    return buffer


def _readable(scores: Tensor) -> Tensor:
    return scores if is_planar(scores) or scores.stride(-1) == 1 else scores.contiguous()


def _within_a_tile(vector: Tensor) -> Tensor:
    return vector if 0 < vector.numel() <= _MEAN_TILE else vector.sum()


def _load_of(formula: RowFormula, predict: bool) -> Load:
    return Load.MEDIUM if formula.softcap or formula.prior is not None or predict else Load.LIGHT


def _formula_arguments(formula: RowFormula) -> Arguments:
    return {
        "prior": formula.prior,
        "share": formula.share,
        "pad": formula.pad,
        "scale": formula.scale,
        "softcap": formula.softcap or None,
        "NORMALIZE": formula.normalize,
    }


def _grad_arguments(grad_output: GradOutput) -> Arguments:
    is_one_a_position = grad_output.values is not None and grad_output.values.numel() > 1
    return {
        "grad_values": grad_output.values,
        "grad_values_stride": int(is_one_a_position),
        "factor": grad_output.factor,
    }


def _pair_arguments(pair: Pair, second_rows: RowTable | None, formula: RowFormula) -> Arguments:
    strides = strides_of(pair.second)
    return {
        "second": pair.second,
        "second_group_stride": strides.group,
        "second_stride": strides.inner,
        "second_table": None if second_rows is None else second_rows.buffer,
        "second_softcap": (formula.softcap if pair.formula.symmetric else pair.formula.second_softcap) or None,
        "pair_scale": pair.formula.scale,
        "forward_share": pair.formula.forward,
        "reverse_share": pair.formula.reverse,
        "own_share": pair.formula.own_share,
        "alpha": pair.formula.alpha,
    }
