"""The kernel that draws a systematic sample of each row's classes.

Only the running sum's fraction is kept, in float64. A stretch of classes is summed in lanes, and searched only if it
would carry that fraction to 1; so is each vector of that stretch. A chance of 1 always does, and none does twice.
"""

import math

import numpy as np

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Drawing, Fields, Layout, Scores
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Lanes,
    Pointer,
    broadcast,
    exp2,
    floats_on_the_stack,
    if_equal,
    if_greater,
    lane_numbers_from,
    load,
    prefetch,
    store,
    sum_of,
)
from xentw.kernels.cpu.pieces import (
    AHEAD,
    Softmax,
    capped,
    floats,
    integers,
    is_in_lanes,
    log2_probability,
    row_of,
    softmax_of,
)
from xentw.kernels.cpu.threads import Worker, claim_task

_VECTORS = 8  # in a stretch
_STRETCH = _VECTORS * LANES


@inlined
def _chances_of(x: Lanes, softmax: Softmax, samples: int) -> Lanes:
    expected = exp2(log2_probability(x, softmax)) * samples
    return if_greater(expected, 1, 1, expected)


@inlined
def _fill(chances: Pointer, row: Pointer, start: int, end: int, y: int, softmax: Softmax, drawing: Drawing) -> float:
    """Write the chances of a stretch, and return their sum."""
    sums = broadcast(0)
    if end - start == _STRETCH and not drawing.softcap and not start <= y < end:  # this loop has no branch
        for offset in range(0, _STRETCH, LANES):
            prefetch(row, start + offset + AHEAD)
            vector = _chances_of(load(row, start + offset, LANES, 0), softmax, drawing.samples)
            store(chances, offset, LANES, vector)
            sums = sums + vector
        return sum_of(sums)
    for c in range(start, end, LANES):
        prefetch(row, c + AHEAD)
        vector = _chances_of(capped(load(row, c, end - c, -math.inf), drawing.softcap).value, softmax, drawing.samples)
        if is_in_lanes(y, c):
            vector = if_equal(lane_numbers_from(c), y, 0, vector)
        store(chances, c - start, LANES, vector)
        sums = sums + vector
    return sum_of(sums)


@inlined
def _draw_row(
    out: Pointer, row: Pointer, classes: int, y: int, uniform: float, softmax: Softmax, drawing: Drawing
) -> int:
    """Returns how many classes it has written."""
    chances = floats_on_the_stack(_VECTORS)
    fraction = uniform
    found = 0
    for start in range(0, classes, _STRETCH):
        end = min(classes, start + _STRETCH)
        after_stretch = fraction + _fill(chances, row, start, end, y, softmax, drawing)
        if after_stretch < 1:
            fraction = after_stretch
            continue
        for offset in range(0, end - start, LANES):
            after_vector = fraction + sum_of(load(chances, offset, LANES, 0))
            if after_vector < 1:
                fraction = after_vector
                continue
            for lane in range(offset, min(offset + LANES, end - start)):
                fraction += chances[lane]
                if fraction >= 1 and found < drawing.samples:
                    out[found] = start + lane
                    found += 1
                    fraction -= 1
    return found


@compiled
def draw(worker: Worker, of_layout: Fields, of_scores: Fields, of_drawing: Fields) -> None:
    layout, scores, drawing = Layout(*of_layout), Scores(*of_scores), Drawing(*of_drawing)
    classes, table = layout.classes, scores.table
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for index in range(first, last):
            out = integers(drawing.drawn + 8 * index * drawing.samples)
            y = integers(drawing.checked_target)[index]
            found = 0
            if y != classes:
                softmax = softmax_of(table, lines.SOFTMAX_MAXIMUM, lines.SOFTMAX_LOG_SUM, index, layout, drawing.scale)
                uniform = np.float64(floats(drawing.uniform)[index])
                found = _draw_row(out, row_of(scores, group, index), classes, y, uniform, softmax, drawing)
            for place in range(found, drawing.samples):
                out[place] = classes
