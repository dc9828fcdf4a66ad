"""The kernels for scores stored one class after another, as in N x C x H x W. Lanes run along the positions."""

import math

import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import LANES, broadcast, exp2, if_equal, larger, load, log, multiply_add, pointer, store
from xentw.kernels.cpu.launching import Factors, Fields, Formula, Layout, Positions, Scores, Worker, claim_task
from xentw.kernels.cpu.pieces import LOG2_E, LOWEST, capped, floats, integers, line
from xentw.kernels.cpu.positions import finish, look_up

_STREAMS = 4  # planes read from memory at once; with many more, the hardware stops prefetching
_BLOCK = 64  # classes summed apart, which keeps float32 sums over many classes accurate


@inlined
def _mass_of(c: int, formula: Formula) -> np.float32:
    if c == formula.pad:
        return np.float32(0)
    prior = floats(formula.prior)[c] if formula.prior else 1.0
    return np.float32(formula.share * prior)


@compiled
def statistics(
    worker: Worker, of_layout: Fields, of_scores: Fields, of_positions: Fields, of_formula: Fields, finishes: bool
) -> None:
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    positions, formula = Positions(*of_positions), Formula(*of_formula)
    classes, table, values = layout.classes, scores.table, pointer(scores.address, scores.kind)
    maximum = line(table, lines.MAXIMUM, layout)
    mass_sum = 0.0
    for c in range(classes):
        mass_sum += float(_mass_of(c, formula))
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        start, before = group * scores.group_stride, group * layout.positions
        look_up(before + first, before + last, table, layout, positions, formula)

        for block in range(0, classes, _STREAMS):
            for p in range(first, last, LANES):
                peak = load(maximum, before + p, last - p, 0) if block else broadcast(LOWEST)
                for c in range(block, min(classes, block + _STREAMS)):
                    peak = larger(load(values, start + c * scores.stride + p, last - p, 0), peak)
                store(maximum, before + p, last - p, peak)

        for p in range(first, last, LANES):
            index, count = before + p, last - p
            peak, y = load(maximum, index, count, 0), load(integers(positions.checked_target), index, count, 0)
            top = capped(peak, formula.softcap).value
            exp_sum = mass_distance = picked = broadcast(0)
            for block in range(0, classes, _BLOCK):
                exps = distances = broadcast(0)
                for c in range(block, min(classes, block + _BLOCK)):
                    distance = (
                        top - capped(load(values, start + c * scores.stride + p, count, 0), formula.softcap).value
                    )
                    exps = exps + exp2(distance * (-formula.scale * LOG2_E))
                    picked = if_equal(y, c, distance, picked)
                    mass = _mass_of(c, formula)
                    if mass:
                        distances = multiply_add(mass, distance, distances)
                exp_sum, mass_distance = exp_sum + exps, mass_distance + distances
            store(maximum, index, count, top)
            store(line(table, lines.LOG_SUM, layout), index, count, log(exp_sum))
            store(line(table, lines.TARGET_DISTANCE, layout), index, count, picked * formula.scale)
            store(line(table, lines.MASS_DISTANCE, layout), index, count, mass_distance * formula.scale)
            store(line(table, lines.MASS, layout), index, count, broadcast(mass_sum))
            if positions.prediction:
                winner = broadcast(0)
                for c in range(classes - 1, -1, -1):
                    winner = if_equal(load(values, start + c * scores.stride + p, count, -math.inf), peak, c, winner)
                store(integers(positions.prediction), index, count, if_equal(y, classes, 0, winner))
        if finishes:
            finish(before + first, before + last, table, layout, positions, formula)


@compiled
def gradient(worker: Worker, of_layout: Fields, of_scores: Fields, of_factors: Fields, of_formula: Fields) -> None:
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    factors, formula = Factors(*of_factors), Formula(*of_formula)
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
                y = load(integers(factors.checked_target), index, count, 0)
                factor = broadcast(factors.common * formula.scale)
                if factors.values:
                    factor = factor * load(floats(factors.values), index, count, 0)
                top = load(line(table, lines.MAXIMUM, layout), index, count, 0)
                shift = load(line(table, lines.LOG_SUM, layout), index, count, 0) * -LOG2_E
                a = load(line(table, lines.A, layout), index, count, 0) * factor
                b = load(line(table, lines.B, layout), index, count, 0) * factor
                k = load(line(table, lines.K, layout), index, count, 0) * factor
                for c in range(block, min(classes, block + _STREAMS)):
                    softmax, slope = broadcast(0), broadcast(1)
                    if formula.normalize:
                        x, slope = capped(load(values, start + c * scores.stride + p, count, 0), formula.softcap)
                        softmax = exp2(multiply_add(x - top, formula.scale * LOG2_E, shift))
                    value = multiply_add(k, softmax, b * -_mass_of(c, formula)) - if_equal(y, c, a, 0)
                    place = (group * classes + c) * scores.out_stride + p
                    store(out, place, count, if_equal(y, classes, 0, value * slope))
