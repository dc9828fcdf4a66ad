"""The CPU backend: Numba kernels, on a pool of our own threads."""

import platform

import llvmlite.binding
import numba
import numpy as np
import torch
from torch import Tensor

from xentw.kernels.cpu import compiling, pairs, pieces, planes, rows
from xentw.kernels.cpu.lanes import LANES, LARGEST_INDEX
from xentw.kernels.cpu.pieces import Addressed, Factors, Positions, Scores
from xentw.kernels.cpu.threads import Layout, run_shared
from xentw.kernels.interface import Measures, Pair, Rule, Upstream, is_planar
from xentw.kernels.memory import empty_gradient, empty_measures

# Numba has no 16-bit floats, so they travel as integers, whose sign tells `lanes.load` which kind they are.
_CARRIERS = {torch.float32: (np.float32(0), 4), torch.bfloat16: (np.uint16(0), 2), torch.float16: (np.int16(0), 2)}
_TASK_ELEMENTS = 1 << 15


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if dtype == torch.float16 and platform.machine().lower() in ("x86_64", "amd64"):
        features = numba.config.CPU_FEATURES
        if "+f16c" not in (llvmlite.binding.get_host_cpu_features().flatten() if features is None else features):
            return "float16 needs a processor with F16C"
    return compiling.obstacle()


def statistics(scores: Tensor, target: Tensor, position_weight: Tensor | None, rule: Rule, predict: bool) -> Measures:
    measures = table, slot, best, _, _ = empty_measures(target, predict)
    scores, planar = _readable(scores)
    positions = Positions(target.data_ptr(), _address(position_weight), slot.data_ptr(), _address(best))
    arguments = (_layout(scores, planar), _describe(scores, planar, table), positions, _addressed(rule))
    run_shared(planes.statistics if planar else rows.statistics, arguments, scores.numel())
    return measures


def gradient(scores: Tensor, measures: Measures, rule: Rule, upstream: Upstream, overwrite: bool) -> Tensor:
    scores, planar = _readable(scores)
    out = scores if overwrite else empty_gradient(scores)
    described = _describe(scores, planar, measures.table, out)
    arguments = (_layout(scores, planar), described, _factors(measures, upstream), _addressed(rule))
    run_shared(planes.gradient if planar else rows.gradient, arguments, scores.numel())
    return out


def pair_statistics(first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair) -> Tensor:
    table = torch.empty_like(measures.table)
    sides = _describe(first, False, measures.table), _describe(second, False, measures.second_table)
    arguments = (_layout(first, False), *sides, measures.slot.data_ptr(), table.data_ptr(), _addressed(rule), pair)
    run_shared(pairs.statistics, arguments, 2 * first.numel())
    return table


def pair_gradients(
    first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    outs = [scores if overwrite else empty_gradient(scores) for scores in (first, second)[: 1 + pair.both]]
    sides = _describe(first, False, measures.table, outs[0]), _describe(second, False, measures.second_table, outs[-1])
    others = _factors(measures, upstream), _address(measures.pair_table), _addressed(rule), pair
    run_shared(pairs.gradients, (_layout(first, False), *sides, *others), 2 * first.numel())
    return outs


def mean(losses: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    result, reciprocal = losses.new_empty(()), losses.new_empty(())
    vectors = losses.data_ptr(), losses.numel(), divisors.data_ptr(), divisors.numel()
    pieces.mean(*vectors, result.data_ptr(), reciprocal.data_ptr())
    return result, reciprocal


def _readable(scores: Tensor) -> tuple[Tensor, bool]:
    planar = is_planar(scores)
    return scores if planar or scores.stride(2) == 1 else scores.contiguous(), planar


def _layout(scores: Tensor, planar: bool) -> Layout:
    groups, positions, classes = scores.shape
    if classes + 1 >= LARGEST_INDEX:
        raise ValueError(f"the CPU kernels take under {LARGEST_INDEX - 1} classes, not {classes}: use backend='lean'")
    if planar:  # a task is small enough for its second pass to find it in the cache
        return Layout(groups, positions, classes, max(4, _TASK_ELEMENTS // classes // LANES) * LANES)
    return Layout(groups, positions, classes, max(1, 4 * _TASK_ELEMENTS // classes))


def _describe(scores: Tensor, planar: bool, table: Tensor | None, out: Tensor | None = None) -> Scores:
    strides, axis = scores.stride(), 2 if planar else 1
    written = (0, 0) if out is None else (out.data_ptr(), out.stride(axis))
    return Scores(*_CARRIERS[scores.dtype], scores.data_ptr(), strides[0], strides[axis], _address(table), *written)


def _factors(measures: Measures, upstream: Upstream) -> Factors:
    each, common = upstream.each, 1.0 if upstream.factor is None else upstream.factor.item()
    if each is not None and each.numel() == 1:
        each, common = None, common * each.item()
    return Factors(measures.slot.data_ptr(), _address(each), common)


def _addressed(rule: Rule) -> Addressed:
    return tuple.__new__(Rule, (_address(rule.class_weight), _address(rule.prior), *rule[2:]))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
