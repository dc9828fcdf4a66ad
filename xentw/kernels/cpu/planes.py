"""The kernels for scores stored one class after another, as in N x C x H x W. Lanes run along the positions."""

import math

from xentw.kernels.cpu.compiling import compiled
from xentw.kernels.cpu.lanes import LANES, broadcast, exp2, if_equal, larger, load, log, multiply_add, pointer, store
from xentw.kernels.cpu.pieces import (
    LOG2_E,
    LOWEST,
    Factors,
    Fields,
    Positions,
    Scores,
    capped,
    finish,
    floats,
    integers,
    line,
    look_up,
    mass_of,
)
from xentw.kernels.cpu.threads import Layout, Worker, claim_task
from xentw.kernels.interface import DISTANCE, LOG_SUM, MASS, MAXIMUM, SPREAD, A, B, K, Rule

_STREAMS = 4  # planes read from memory at once; with many more, the hardware stops prefetching
_BLOCK = 64  # classes summed apart, which keeps float32 sums over many classes accurate


@compiled
def statistics(worker: Worker, of_layout: Fields, of_scores: Fields, of_positions: Fields, of_rule: Fields) -> None:
    layout, scores, positions, rule = Layout(*of_layout), Scores(*of_scores), Positions(*of_positions), Rule(*of_rule)
    classes, table, values = layout.classes, scores.table, pointer(scores.address, scores.kind)
    maximum = line(table, MAXIMUM, layout)
    mass_sum = 0.0
    for c in range(classes):
        mass_sum += float(mass_of(c, rule))
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        start, before = group * scores.group_stride, group * layout.positions
        look_up(before + first, before + last, table, layout, positions, rule)

        for block in range(0, classes, _STREAMS):
            for p in range(first, last, LANES):
                peak = load(maximum, before + p, last - p, 0) if block else broadcast(LOWEST)
                for c in range(block, min(classes, block + _STREAMS)):
                    peak = larger(load(values, start + c * scores.stride + p, last - p, 0), peak)
                store(maximum, before + p, last - p, peak)

        for p in range(first, last, LANES):
            index, count = before + p, last - p
            peak, y = load(maximum, index, count, 0), load(integers(positions.slot), index, count, 0)
            top = capped(peak, rule.softcap)[0]
            exp_sum = spread = picked = broadcast(0)
            for block in range(0, classes, _BLOCK):
                exps = distances = broadcast(0)
                for c in range(block, min(classes, block + _BLOCK)):
                    distance = top - capped(load(values, start + c * scores.stride + p, count, 0), rule.softcap)[0]
                    exps = exps + exp2(distance * (-rule.scale * LOG2_E))
                    picked = if_equal(y, c, distance, picked)
                    mass = mass_of(c, rule)
                    if mass:
                        distances = multiply_add(mass, distance, distances)
                exp_sum, spread = exp_sum + exps, spread + distances
            store(maximum, index, count, top)
            store(line(table, LOG_SUM, layout), index, count, log(exp_sum))
            store(line(table, DISTANCE, layout), index, count, picked * rule.scale)
            store(line(table, SPREAD, layout), index, count, spread * rule.scale)
            store(line(table, MASS, layout), index, count, broadcast(mass_sum))
            if positions.best:
                winner = broadcast(0)
                for c in range(classes - 1, -1, -1):
                    winner = if_equal(load(values, start + c * scores.stride + p, count, -math.inf), peak, c, winner)
                store(integers(positions.best), index, count, if_equal(y, classes, 0, winner))
        if not rule.partial:
            finish(before + first, before + last, table, layout, positions, rule)


@compiled
def gradient(worker: Worker, of_layout: Fields, of_scores: Fields, of_factors: Fields, of_rule: Fields) -> None:
    layout, scores, factors, rule = Layout(*of_layout), Scores(*of_scores), Factors(*of_factors), Rule(*of_rule)
    classes, table = layout.classes, scores.table
    values, out = pointer(scores.address, scores.kind), pointer(scores.out, scores.kind)
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        start = group * scores.group_stride
        for block in range(0, classes, _STREAMS):
            for p in range(first, last, LANES):
                index, count = group * layout.positions + p, last - p
                y = load(integers(factors.slot), index, count, 0)
                factor = broadcast(factors.common * rule.scale)
                if factors.each:
                    factor = factor * load(floats(factors.each), index, count, 0)
                top = load(line(table, MAXIMUM, layout), index, count, 0)
                shift = load(line(table, LOG_SUM, layout), index, count, 0) * -LOG2_E
                a = load(line(table, A, layout), index, count, 0) * factor
                b = load(line(table, B, layout), index, count, 0) * factor
                k = load(line(table, K, layout), index, count, 0) * factor
                for c in range(block, min(classes, block + _STREAMS)):
                    softmax, slope = broadcast(0), broadcast(1)
                    if rule.normalize:
                        x, slope = capped(load(values, start + c * scores.stride + p, count, 0), rule.softcap)
                        softmax = exp2(multiply_add(x - top, rule.scale * LOG2_E, shift))
                    value = multiply_add(k, softmax, b * -mass_of(c, rule)) - if_equal(y, c, a, 0)
                    place = (group * classes + c) * scores.out_stride + p
                    store(out, place, count, if_equal(y, classes, 0, value * slope))
