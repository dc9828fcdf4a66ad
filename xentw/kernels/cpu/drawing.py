"""The kernel that draws a sample in two levels. `kernels/sample.py` defines the sample.

The chances of a block of classes are summed in lanes, and the block is searched only if it holds a point. The distance
to the next point is a float64 under 1, so a chance of 1 always reaches it, and none reaches two.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Pointer,
    broadcast,
    exp2,
    floats_on_the_stack,
    if_greater,
    larger,
    load,
    pointer,
    prefetch,
    running_sum,
    store,
    sum_of,
)
from xentw.kernels.cpu.launching import Fields, Layout, Scores, Worker, claim_task, launch, pack_scores
from xentw.kernels.cpu.pieces import AHEAD, LOG2_E, Softmax, capped, floats, integers, log2_probability, row_of
from xentw.kernels.sample import SoftmaxGradient

_VECTORS = 8  # in a block
_BLOCK = _VECTORS * LANES


class _Drawing(NamedTuple):
    """A `SoftmaxGradient`, and the other arguments of `draw_entries`."""

    maximum: int
    log_sum: int
    k: int
    a: int
    softcap: float
    scale: float
    gain: float
    checked_target: int
    uniform: int
    classes: int
    values: int
    columns: int
    stride: int  # between the rows of `classes` and of `values`


def draw_entries(
    scores: Tensor, gradient: SoftmaxGradient, checked_target: Tensor, uniform: Tensor, classes: Tensor, values: Tensor
) -> None:
    drawing = _Drawing(
        maximum=gradient.maximum.data_ptr(),
        log_sum=gradient.log_sum.data_ptr(),
        k=gradient.k.data_ptr(),
        a=0 if gradient.a is None else gradient.a.data_ptr(),
        softcap=float(gradient.softcap),
        scale=float(gradient.scale),
        gain=float(gradient.gain),
        checked_target=checked_target.data_ptr(),
        uniform=uniform.data_ptr(),
        classes=classes.data_ptr(),
        values=values.data_ptr(),
        columns=classes.shape[1],
        stride=classes.stride(0),
    )
    owners = [scores, gradient, checked_target, uniform, classes, values]
    launch(_draw, scores.shape, pack_scores(scores, None), tuple(drawing), owners=owners)


@inlined
def _fill(
    chances: Pointer, row: Pointer, start: int, length: int, softmax: Softmax, softcap: float, samples: int
) -> float:
    """Write the chances of a block, and return their sum. A NaN becomes 1."""
    sums = broadcast(0)
    for step in range(0, length, LANES):
        prefetch(row, start + step + AHEAD)
        x = load(row, start + step, LANES if length == _BLOCK else length - step, -math.inf)
        expected = exp2(log2_probability(capped(x, softcap).value, softmax)) * samples
        vector = if_greater(1, expected, expected, 1)
        store(chances, step, LANES, vector)
        sums = sums + vector
    return sum_of(sums)


@inlined
def _classes_before(point: float, chances: Pointer, length: int) -> int:
    """How many of a block's chances end at or before a point. It has no branch to mispredict."""
    ahead, passed = broadcast(point), broadcast(0)
    for step in range(0, length, LANES):
        vector = load(chances, step, LANES, 0)
        passed = passed + if_greater(running_sum(vector), ahead, 0, 1)
        ahead = ahead - sum_of(vector)
    return int(sum_of(passed))


@inlined
def _draw_row(
    out: Pointer, row: Pointer, classes: int, uniform: float, softmax: Softmax, softcap: float, samples: int
) -> int:
    """Write the classes that are drawn, and return how many they are."""
    chances = floats_on_the_stack(_VECTORS)
    ahead = np.float64(uniform)
    found = 0
    for start in range(0, classes, _BLOCK):
        length = min(_BLOCK, classes - start)
        if length == _BLOCK and not softcap:  # as constants, these leave the loop no branch
            block_sum = _fill(chances, row, start, _BLOCK, softmax, 0.0, samples)
        else:
            block_sum = _fill(chances, row, start, length, softmax, softcap, samples)
        if block_sum <= ahead:
            ahead -= block_sum
            continue
        if block_sum < 1:  # one point, and no class that is certain
            lane = _classes_before(ahead, chances, length)
            if lane < length and found < samples:
                out[found] = start + lane
                found += 1
            ahead += 1 - block_sum
            continue
        for step in range(0, length, LANES):
            vector_sum = sum_of(load(chances, step, LANES, 0))
            if vector_sum <= ahead:
                ahead -= vector_sum
                continue
            for lane in range(step, min(step + LANES, length)):
                ahead -= chances[lane]
                if ahead < 0 and found < samples:
                    out[found] = start + lane
                    found += 1
                    ahead += 1
    return found


@compiled
def _draw(worker: Worker, of_layout: Fields, of_scores: Fields, of_drawing: Fields) -> None:
    layout, scores, drawing = Layout(*of_layout), Scores(*of_scores), _Drawing(*of_drawing)
    exact = 1 if drawing.a else 0  # the columns before the drawn ones
    samples = drawing.columns - exact
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for index in range(first, last):
            row, y = row_of(scores, group, index), integers(drawing.checked_target)[index]
            offset = 4 * index * drawing.stride
            classes, values = pointer(drawing.classes + offset, np.int32(0)), floats(drawing.values + offset)
            filled = 0
            if y != layout.classes:
                softmax = Softmax(
                    top=broadcast(floats(drawing.maximum)[index]),
                    scale=broadcast(drawing.scale * LOG2_E),
                    shift=broadcast(floats(drawing.log_sum)[index] * -LOG2_E),
                )
                classes[0] = min(y, layout.classes - 1)  # drawn over, unless the target is exact
                drawn = pointer(drawing.classes + offset + 4 * exact, np.int32(0))
                uniform = floats(drawing.uniform)[index]
                filled = exact + _draw_row(drawn, row, layout.classes, uniform, softmax, drawing.softcap, samples)
                _write_values(values, classes, filled, row, index, softmax, drawing)
            for place in range(drawing.columns):
                if place >= filled or (0 < exact <= place and classes[place] == y):
                    classes[place], values[place] = layout.classes, 0


@inlined
def _write_values(
    values: Pointer, classes: Pointer, count: int, row: Pointer, index: int, softmax: Softmax, drawing: _Drawing
) -> None:
    for place in range(count):
        values[place] = sum_of(load(row, classes[place], 1, 0))
    k = floats(drawing.k)[index]
    exact = 1 if drawing.a else 0
    if exact:
        x, slope = capped(broadcast(values[0]), drawing.softcap)
        value = exp2(log2_probability(x, softmax)) * k - floats(drawing.a)[index]
        store(values, 0, 1, value * slope * drawing.gain)
    for place in range(exact, count, LANES):
        x, slope = capped(load(values, place, count - place, 0), drawing.softcap)
        value = larger(1 / (drawing.columns - exact), exp2(log2_probability(x, softmax))) * k
        store(values, place, count - place, value * slope * drawing.gain)
