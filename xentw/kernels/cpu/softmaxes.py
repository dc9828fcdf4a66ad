"""The kernel for the statistics of a softmax apart from the loss's."""

import math
from typing import NamedTuple

from xentw.kernels.cpu import lines
from xentw.kernels.cpu.compiling import compiled, inlined
from xentw.kernels.cpu.lanes import (
    LANES,
    Pointer,
    broadcast,
    exp2,
    if_equal,
    load,
    multiply_add,
    prefetch,
    sum_of,
)
from xentw.kernels.cpu.launching import Fields, Layout, Scores, Worker, claim_task
from xentw.kernels.cpu.pieces import (
    AHEAD,
    BLOCK,
    LOG2_E,
    LOWEST,
    capped,
    capped_number,
    integers,
    line,
    peak_of,
    row_of,
)


class _Sums(NamedTuple):
    """Over a block of classes. A distance is the maximum so far less a capped score."""

    exp: float  # of exp(-distance * scale)
    exp_distance: float  # of that times the distance


@inlined
def _block_sums(row: Pointer, start: int, length: int, top: float, softcap: float, scale: float) -> _Sums:
    exps = exp_distances = broadcast(0)
    for step in range(0, length, LANES):
        c = start + step
        count = LANES if length == BLOCK else length - step
        prefetch(row, c + AHEAD)
        distance = top - capped(load(row, c, count, -math.inf), softcap).value
        power = exp2(distance * (-scale * LOG2_E))
        exps = exps + power
        exp_distances = multiply_add(power, if_equal(power, 0, 0, distance), exp_distances)
    return _Sums(exp=sum_of(exps), exp_distance=sum_of(exp_distances))


@compiled
def statistics(
    worker: Worker, of_layout: Fields, of_scores: Fields, checked_target: int, softcap: float, scale: float
) -> None:
    layout, scores = Layout(*of_layout), Scores(*of_scores)
    classes, table = layout.classes, scores.table
    while True:
        group, first, last = claim_task(worker, layout)
        if first == last:
            return
        for index in range(first, last):
            if integers(checked_target)[index] == classes:
                for number in range(lines.SOFTMAX_HEIGHT):
                    line(table, number, layout)[index] = 0
                continue
            row = row_of(scores, group, index)
            peak, top = LOWEST, capped_number(LOWEST, softcap)
            exp_sum = exp_distance = 0.0
            for block in range(0, classes, BLOCK):
                end = min(classes, block + BLOCK)
                new_peak = peak_of(row, block, end, peak)
                if new_peak > peak:
                    new_top = capped_number(new_peak, softcap)
                    decay = math.exp((top - new_top) * scale)
                    exp_distance = (exp_distance + exp_sum * (new_top - top)) * decay
                    exp_sum *= decay
                    peak, top = new_peak, new_top
                if end - block == BLOCK and not softcap:  # as constants, these leave the loop no branch
                    sums = _block_sums(row, block, BLOCK, top, 0.0, scale)
                else:
                    sums = _block_sums(row, block, end - block, top, softcap, scale)
                exp_sum += sums.exp
                exp_distance += sums.exp_distance

            log_sum = math.log(exp_sum)
            line(table, lines.SOFTMAX_MAXIMUM, layout)[index] = top
            line(table, lines.SOFTMAX_LOG_SUM, layout)[index] = log_sum
            line(table, lines.ENTROPY, layout)[index] = log_sum + scale * exp_distance / exp_sum if exp_sum else 0.0
