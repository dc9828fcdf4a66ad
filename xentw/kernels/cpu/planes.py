"""The kernels for scores stored one class after another, as in N x C x H x W. Lanes run along the positions."""

import math

from numpy import ndarray

from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import LANES, broadcast, exp2, if_equal, if_greater, larger, load, log, multiply_add, store
from xentw.kernels.cpu.threads import Layout, Worker, claim_task

_LOG2_E = math.log2(math.e)
_STREAMS = 4  # planes read from memory at once; with many more, the hardware stops prefetching
_BLOCK = 64  # classes summed apart, which keeps float32 sums over many classes accurate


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
    _, positions, classes, group_stride, plane_stride, _ = layout
    mass_sum = 0.0
    for share in mass:
        mass_sum += share
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        start, vectors = group * group_stride, group * positions

        for block in range(0, classes, _STREAMS):
            for p in range(first, last, LANES):
                top = load(maximum, vectors + p, last - p, 0) if block else broadcast(-math.inf)
                for c in range(block, min(classes, block + _STREAMS)):
                    top = larger(load(scores, start + c * plane_stride + p, last - p, 0), top)
                store(maximum, vectors + p, last - p, top)

        for p in range(first, last, LANES):
            index, count = vectors + p, last - p
            top, y = load(maximum, index, count, 0), load(target, index, count, 0)
            if not normalize:
                top = broadcast(0)
            exp_sum = distance_sum = broadcast(0)
            target_distance = broadcast(math.nan)  # it stays so for a target outside the classes
            for block in range(0, classes, _BLOCK):
                exps = distances = broadcast(0)
                for c in range(block, min(classes, block + _BLOCK)):
                    distance = top - load(scores, start + c * plane_stride + p, count, 0)
                    # Unnormalised scores need no sum, but one that is NaN or +inf must still show.
                    exps = exps + (exp2(distance * (-scale * _LOG2_E)) if normalize else larger(0, 0 - distance))
                    target_distance = if_equal(y, c, distance, target_distance)
                    if mass.size and mass[c] != 0:
                        distances = multiply_add(mass[c], distance, distances)
                exp_sum, distance_sum = exp_sum + exps, distance_sum + distances
            offset = if_greater(classes, y, log(exp_sum) if normalize else exp_sum * 0, math.nan)
            store(log_sum, index, count, if_equal(y, classes, 0, offset))
            store(nll, index, count, if_equal(y, classes, 0, multiply_add(target_distance, scale, offset)))
            store(smooth, index, count, if_equal(y, classes, 0, multiply_add(distance_sum, scale, offset * mass_sum)))
            top = load(maximum, index, count, 0)
            store(maximum, index, count, if_equal(y, classes, 0, top))
            if best.size:
                winner = broadcast(0)
                for c in range(classes - 1, -1, -1):
                    winner = if_equal(load(scores, start + c * plane_stride + p, count, 0), top, c, winner)
                store(best, index, count, if_equal(y, classes, 0, winner))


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
    _, positions, classes, group_stride, plane_stride, _ = layout
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for block in range(0, classes, _STREAMS):
            for p in range(first, last, LANES):
                index, count = group * positions + p, last - p
                y, top = load(target, index, count, 0), load(maximum, index, count, 0)
                shift = load(log_sum, index, count, 0) * -_LOG2_E
                target_share, mass_share = load(a, index, count, 0), load(b, index, count, 0)
                softmax_share = load(k, index, count, 0)
                for c in range(block, min(classes, block + _STREAMS)):
                    if normalize:
                        x = load(scores, group * group_stride + c * plane_stride + p, count, 0)
                        value = softmax_share * exp2(multiply_add(x - top, scale * _LOG2_E, shift))
                    else:
                        value = shift - shift  # 0, or NaN for a broken position
                    if mass.size:
                        value = multiply_add(mass_share, -mass[c], value)
                    value = if_equal(y, classes, 0, value - if_equal(y, c, target_share, 0))
                    store(out, (group * classes + c) * out_stride + p, count, value)
