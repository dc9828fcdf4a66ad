"""What the CPU kernels are given. Tensors come as addresses, and 0 stands for None.

Numba takes a plain tuple seven times as fast as a named one. So each record has a function beside it that packs its
fields in order, and a kernel begins by naming them again, as in `Layout(*of_layout)`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xentw.kernels.cpu.lanes import LANES, LARGEST_INDEX
from xentw.kernels.interface import GradOutput, PairFormula, RowFormula

Fields = tuple  # of one of the records below

# Numba has no 16-bit floats, so they travel as integers, whose sign tells `lanes.load` which kind they are.
_CARRIERS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
_ROW_TASK_ELEMENTS = 1 << 17
_PLANE_TASK_ELEMENTS = 1 << 15  # few enough for a task's second pass to find them in the cache


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Layout(NamedTuple):
    groups: int
    positions: int
    classes: int
    span: int  # the positions in a task


def pack_layout(scores: Tensor, planar: bool) -> Fields:
    shape = scores.shape
    groups, positions, classes = shape if len(shape) == 3 else (1, *shape)
    if classes + 1 >= LARGEST_INDEX:
        raise ValueError(f"the CPU kernels take under {LARGEST_INDEX - 1} classes, not {classes}: use backend='lean'")
    if planar:
        return groups, positions, classes, max(4, _PLANE_TASK_ELEMENTS // classes // LANES) * LANES
    return groups, positions, classes, _ROW_TASK_ELEMENTS // classes or 1


def element_count(of_layout: Fields) -> int:
    groups, positions, classes, _ = of_layout
    return groups * positions * classes


class Scores(NamedTuple):
    kind: np.number  # a number of the type that carries them
    size: int  # its bytes
    address: int
    group_stride: int
    stride: int  # between rows, or between planes
    table: int
    out: int
    out_stride: int


def pack_scores(scores: Tensor, planar: bool, table: Tensor | None, out: Tensor | None) -> Fields:
    dtype = scores.dtype
    strides = scores.stride()
    axis = -1 if planar else -2
    return (
        _CARRIERS[dtype],
        dtype.itemsize,
        scores.data_ptr(),
        strides[0] if len(strides) == 3 else 0,
        strides[axis],
        0 if table is None else table.data_ptr(),
        0 if out is None else out.data_ptr(),
        0 if out is None else out.stride()[axis],
    )


class Positions(NamedTuple):
    target: int
    weight: int
    checked_target: int
    prediction: int


def pack_positions(target: Tensor, weight: Tensor | None, checked_target: Tensor, prediction: Tensor | None) -> Fields:
    return (
        target.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        checked_target.data_ptr(),
        0 if prediction is None else prediction.data_ptr(),
    )


class Factors(NamedTuple):
    checked_target: int
    values: int  # the upstream gradient of each position
    common: float


def pack_factors(checked_target: Tensor, grad_output: GradOutput) -> Fields:
    values = grad_output.values
    common = 1.0 if grad_output.factor is None else float(grad_output.factor)
    if values is not None and values.numel() == 1:
        return checked_target.data_ptr(), 0, common * values.item()
    return checked_target.data_ptr(), address_of(values), common


class Formula(NamedTuple):
    """A `RowFormula`."""

    class_weight: int
    prior: int
    ignore_index: int
    pad: int
    confidence: float
    share: float
    scale: float
    softcap: float
    normalize: bool
    divides_by_mass: bool
    weighs_smoothing: bool


def pack_formula(formula: RowFormula) -> Fields:
    return (
        0 if formula.class_weight is None else formula.class_weight.data_ptr(),
        0 if formula.prior is None else formula.prior.data_ptr(),
        formula.ignore_index,
        formula.pad,
        formula.confidence,
        formula.share,
        formula.scale,
        formula.softcap,
        formula.normalize,
        formula.divides_by_mass,
        formula.weighs_smoothing,
    )


class PairShares(NamedTuple):
    """A `PairFormula`."""

    scale: float
    forward: float
    reverse: float
    own_share: float
    alpha: float
    symmetric: bool


def pack_pair_shares(formula: PairFormula) -> Fields:
    return formula.scale, formula.forward, formula.reverse, formula.own_share, formula.alpha, formula.symmetric


class Drawing(NamedTuple):
    checked_target: int
    uniform: int
    drawn: int  # int64, positions x samples
    samples: int
    softcap: float
    scale: float


def pack_drawing(checked_target: Tensor, uniform: Tensor, drawn: Tensor, softcap: float, scale: float) -> Fields:
    _, samples = drawn.shape
    return checked_target.data_ptr(), uniform.data_ptr(), drawn.data_ptr(), samples, float(softcap), float(scale)
