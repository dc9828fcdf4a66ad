"""The kernel that draws a systematic sample of each row's classes.

Only the running sum's fraction is kept, in float64. A stretch of classes is summed in lanes, and searched only if it
would carry that fraction to 1; so is each vector of that stretch. A chance of 1 always does, and none does twice.
"""

import math

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.arguments import Drawing, Fields, Layout, Scores
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Lanes,
    Pointer,
    broadcast,
    exp2,
    if_equal,
    if_greater,
    lane_numbers_from,
    lane_of,
    load,
    prefetch,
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

_STRETCH = 8 * LANES


@inlined
def _chances_of(x: Lanes, softmax: Softmax, count: int) -> Lanes:
    expected = exp2(log2_probability(x, softmax)) * count
    return if_greater(expected, 1, 1, expected)


@inlined
def _plain_sum(row: Pointer, start: int, softmax: Softmax, count: int) -> float:
    """Of the chances in a whole stretch with no target and no cap. The loop has no branch."""
    sums = broadcast(0)
    for c in range(start, start + _STRETCH, LANES):
        prefetch(row, c + AHEAD)
        sums = sums + _chances_of(load(row, c, LANES, 0), softmax, count)
    return float(sum_of(sums))


@inlined
def _draw_row(row: Pointer, classes: int, y: int, softmax: Softmax, drawing: Drawing, index: int, out: Pointer) -> int:
    """Returns how many classes it has written."""
    fraction = 0.0 + floats(drawing.uniform)[index]
    found = 0
    for start in range(0, classes, _STRETCH):
        end = min(classes, start + _STRETCH)
        if end - start == _STRETCH and not drawing.softcap and not start <= y < end:
            after_stretch = fraction + _plain_sum(row, start, softmax, drawing.count)
            if after_stretch < 1:
                fraction = after_stretch
                continue
        for c in range(start, end, LANES):
            prefetch(row, c + AHEAD)
            x = capped(load(row, c, end - c, -math.inf), drawing.softcap).value
            chances = _chances_of(x, softmax, drawing.count)
            if is_in_lanes(y, c):
                chances = if_equal(lane_numbers_from(c), y, 0, chances)
            after_vector = fraction + sum_of(chances)
            if after_vector < 1:
                fraction = after_vector
                continue
            for lane in range(min(LANES, end - c)):
                fraction += lane_of(chances, lane)
                if fraction >= 1 and found < drawing.count:
                    out[found] = c + lane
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
            out = integers(drawing.drawn + 8 * index * drawing.count)
            y = integers(drawing.checked_target)[index]
            found = 0
            if y != classes:
                softmax = softmax_of(table, lines.SOFTMAX_MAXIMUM, lines.SOFTMAX_LOG_SUM, index, layout, drawing.scale)
                found = _draw_row(row_of(scores, group, index), classes, y, softmax, drawing, index, out)
            for place in range(found, drawing.count):
                out[place] = classes
