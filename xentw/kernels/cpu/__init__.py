"""The CPU backend: Numba kernels, on a pool of our own threads.

They take the fields of `Layout`, `Scores` and the rest as plain tuples, which Numba unpacks seven times as fast.
"""

import platform
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from torch import Tensor

from xentw.kernels.cpu import compiling, pairs, pieces, planes, rows
from xentw.kernels.cpu.lanes import LANES, LARGEST_INDEX
from xentw.kernels.cpu.threads import run_shared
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
    scores, planar, layout, described = _describe(scores, table)
    positions = (target.data_ptr(), _address(position_weight), slot.data_ptr(), _address(best))
    run_shared(
        planes.statistics if planar else rows.statistics, layout, (*described, 0, 0), positions, _addressed(rule)
    )
    return measures


def gradient(scores: Tensor, measures: Measures, rule: Rule, upstream: Upstream, overwrite: bool) -> Tensor:
    scores, planar, layout, described = _describe(scores, measures.table)
    out = scores if overwrite else empty_gradient(scores, planar)
    described += (out.data_ptr(), out.stride(-1 if planar else -2))
    run_shared(
        planes.gradient if planar else rows.gradient, layout, described, _factors(measures, upstream), _addressed(rule)
    )
    return out


def pair_statistics(first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair) -> Tensor:
    table = torch.empty_like(measures.table)
    (*_, layout, u), (*_, v) = _describe(first, measures.table), _describe(second, measures.second_table)
    others = measures.slot.data_ptr(), table.data_ptr(), _addressed(rule), tuple(pair)
    run_shared(pairs.statistics, layout, (*u, 0, 0), (*v, 0, 0), *others)
    return table


def pair_gradients(
    first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    outs = [scores if overwrite else empty_gradient(scores, False) for scores in (first, second)[: 1 + pair.both]]
    (*_, layout, u), (*_, v) = _describe(first, measures.table), _describe(second, measures.second_table)
    u, v = (*u, outs[0].data_ptr(), outs[0].stride(-2)), (*v, outs[-1].data_ptr(), outs[-1].stride(-2))
    others = _factors(measures, upstream), _address(measures.pair_table), _addressed(rule), tuple(pair)
    run_shared(pairs.gradients, layout, u, v, *others)
    return outs


def mean(measures: Measures, denominator: Tensor | None) -> tuple[Tensor, float]:
    table = measures.table
    result, tables = table.new_empty(()), (measures.whole_table.data_ptr(), table.data_ptr())
    return result, pieces.mean(*tables, table.shape[1], _address(denominator), result.data_ptr())


def are_sound(*vectors: Tensor | None) -> bool:
    """Whether these contiguous float32 numbers are all finite and at least 0. It is quicker than asking torch."""
    for vector in vectors:
        if vector is not None and not pieces.is_sound(vector.data_ptr(), vector.numel()):
            return False
    return True


def _describe(scores: Tensor, table: Tensor | None) -> tuple[Tensor, bool, tuple[int, ...], tuple[Any, ...]]:
    """Scores that the kernels can read, whether they are planar, their `Layout`, and their `Scores` less `out`."""
    groups, positions, classes = (1, *scores.shape)[-3:]
    group_stride, row_stride, class_stride = (0, *scores.stride())[-3:]
    planar = class_stride != 1 and is_planar(scores)
    if not planar and class_stride != 1:
        return _describe(scores.clone(memory_format=torch.contiguous_format), table)
    if classes + 1 >= LARGEST_INDEX:
        raise ValueError(f"the CPU kernels take under {LARGEST_INDEX - 1} classes, not {classes}: use backend='lean'")
    # A task of planes is small enough for its second pass to find it in the cache.
    span = max(4, _TASK_ELEMENTS // classes // LANES) * LANES if planar else max(1, 4 * _TASK_ELEMENTS // classes)
    place = (scores.data_ptr(), group_stride, class_stride if planar else row_stride, _address(table))
    return scores, planar, (groups, positions, classes, span), _CARRIERS[scores.dtype] + place


def _factors(measures: Measures, upstream: Upstream) -> tuple[int, int, float]:
    each, common = upstream.each, 1.0 if upstream.factor is None else float(upstream.factor)
    if each is not None and each.numel() == 1:
        return measures.slot.data_ptr(), 0, common * each.item()
    return measures.slot.data_ptr(), _address(each), common


def _addressed(rule: Rule) -> tuple[Any, ...]:
    return (_address(rule.class_weight), _address(rule.prior), *rule[2:])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
