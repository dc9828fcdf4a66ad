"""The kernels for scores whose classes lie side by side in memory. Lanes run along the classes."""

import math

import numpy as np
from numpy import ndarray

from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import (
    LANES,
    broadcast,
    exp2,
    if_equal,
    lane_numbers_from,
    larger,
    largest_of,
    load,
    multiply_add,
    prefetch,
    store,
    sum_of,
)
from xentw.kernels.cpu.threads import Layout, Worker, claim_task

_BLOCK = 1024  # classes that are read twice while they sit in the first-level cache
_LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float32).min)  # a finite first maximum, so that blocks of -inf give no inf - inf


@compiled
def statistics(
    worker: Worker,
    scores: ndarray,
    layout: Layout,
    target: ndarray,
    mass: ndarray,
    scale: float,
    normalize: bool,
    maximum: ndarray,
    log_sum: ndarray,
    nll: ndarray,
    smooth: ndarray,
    best: ndarray,
) -> None:
    _, positions, classes, group_stride, row_stride, _ = layout
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for position in range(first, last):
            index, row = group * positions + position, group * group_stride + position * row_stride
            y = target[index]
            if not 0 <= y < classes:
                maximum[index] = log_sum[index] = nll[index] = smooth[index] = 0.0 if y == classes else math.nan
                if best.size:
                    best[index] = 0
                continue

            # Sums are float32 within a block and float64 across blocks, relative to the maximum so far.
            top = _LOWEST
            top_block = 0
            exp_sum = distance_sum = mass_sum = 0.0
            for block in range(0, classes, _BLOCK):
                end = min(classes, block + _BLOCK)
                tops = broadcast(top)
                for c in range(block, end, LANES):
                    tops = larger(load(scores, row + c, end - c, -math.inf), tops)
                new_top = np.float64(largest_of(tops))
                if block and new_top > top:
                    exp_sum *= math.exp((top - new_top) * scale)
                    distance_sum += (new_top - top) * mass_sum
                    top_block = block
                top = new_top
                exps = distances = masses = broadcast(0)
                for c in range(block, end, LANES):
                    prefetch(scores, row + c + _BLOCK)
                    distance = top - load(scores, row + c, end - c, -math.inf)
                    exps = exps + exp2(distance * (-scale * _LOG2_E))  # a NaN, which `larger` drops, shows here
                    if mass.size:
                        share = load(mass, c, end - c, 0)
                        distances = multiply_add(share, if_equal(share, 0, 0, distance), distances)
                        masses = masses + share
                exp_sum += sum_of(exps)
                if mass.size:
                    distance_sum += sum_of(distances)
                    mass_sum += sum_of(masses)

            offset = math.log(exp_sum) if normalize else exp_sum * 0 - top
            maximum[index], log_sum[index] = top, offset
            nll[index] = (top - sum_of(load(scores, row + y, 1, 0))) * scale + offset
            smooth[index] = distance_sum * scale + offset * mass_sum
            if best.size:
                nearest = broadcast(-math.inf)  # indices are negated, so that the largest is the first
                for c in range(top_block, min(classes, top_block + _BLOCK), LANES):
                    x = load(scores, row + c, classes - c, -math.inf)
                    nearest = larger(if_equal(x, top, 0 - lane_numbers_from(c), nearest), nearest)
                best[index] = -largest_of(nearest) if largest_of(nearest) > -classes else 0


@compiled
def gradient(
    worker: Worker,
    scores: ndarray,
    layout: Layout,
    target: ndarray,
    mass: ndarray,
    scale: float,
    normalize: bool,
    maximum: ndarray,
    log_sum: ndarray,
    a: ndarray,
    b: ndarray,
    k: ndarray,
    out: ndarray,
    out_stride: int,
) -> None:
    _, positions, classes, group_stride, row_stride, _ = layout
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for position in range(first, last):
            index, row = group * positions + position, group * group_stride + position * row_stride
            y = target[index]
            if y == classes:
                for c in range(0, classes, LANES):
                    store(out, index * out_stride + c, classes - c, broadcast(0))
                continue
            top, shift = broadcast(maximum[index]), broadcast(-log_sum[index] * _LOG2_E)
            softmax_share, mass_share = broadcast(k[index]), broadcast(-b[index])
            base = broadcast(log_sum[index] - log_sum[index])  # 0, or NaN for a broken row
            for c in range(0, classes, LANES):
                value = multiply_add(mass_share, load(mass, c, classes - c, 0), base) if mass.size else base
                if normalize:
                    prefetch(scores, row + c + _BLOCK)
                    x = load(scores, row + c, classes - c, -math.inf)
                    value = multiply_add(softmax_share, exp2(multiply_add(x - top, scale * _LOG2_E, shift)), value)
                if c <= y < c + LANES:
                    value = if_equal(lane_numbers_from(c), y, value - a[index], value)
                store(out, index * out_stride + c, classes - c, value)
