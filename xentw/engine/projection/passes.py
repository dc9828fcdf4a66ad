"""The forward and the backward pass of a fused call: making blocks of scores, and carrying their gradient back.

The forward pass goes by chunks of whole rows. The plan "accumulate" makes the gradients in that same pass, and its
backward pass only scales them. "recompute" goes back by blocks of classes: a block writes its slice of the weight's
gradient once, and adds to that of the hidden states. "keep" does the same with one block, the logits that it saved.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xentw.engine.call import Call, FlatTensors, Rows, Side, SideGradients
from xentw.engine.objectives.objective import Block, Objective, Statistics
from xentw.engine.projection import accumulate, plans, sample
from xentw.engine.projection.products import (
    hidden_states,
    in_callers_rows,
    into_hidden,
    into_weight,
    new_buffer,
    no_autocast,
    scores_of,
    with_head,
)
from xentw.engine.sources import mixed
from xentw.kernels.interface import GradOutput, arithmetic_dtype
from xentw.kernels.memory import allocate

_SLAB = 1 << 23  # numbers of a weight's gradient that are in float32 at a time, where two products add up to it


def forward(objective: Objective, sides: list[Side]) -> tuple[Statistics, FlatTensors]:
    """The statistics of all positions, and what the plan carries to the backward pass: logits, sums or a sample."""
    call = objective.call
    plans.choose(call, sides)
    carried: FlatTensors
    if call.plan == "keep":
        block, carried = _all_logits(call, sides)
        statistics = objective.measure(block)
    elif call.plan == "accumulate":
        statistics, carried = _accumulate(objective, sides, GradOutput(), known=None)
    else:
        statistics, carried = _measure_by_chunks(objective, sides)
    if call.kept is not None:
        statistics = _among_ignored(statistics, call.kept, call)
    return statistics, carried


def backward(
    objective: Objective, sides: list[Side], statistics: Statistics, carried: FlatTensors, grad_output: GradOutput
) -> FlatTensors:
    """The gradients of each side's tensors. Logits or sums that are not `carried` are made again, to the same bits."""
    call = objective.call
    if call.plan == "accumulate":
        if not carried:
            _, carried = _accumulate(objective, sides, GradOutput(), known=statistics)
        if call.may_read_values and call.reduction == "sum" and grad_output.values == 1:
            grad_output = GradOutput()  # which saves a pass over the weight's gradient
        return accumulate.scaled(carried, sides, grad_output, in_place=True)
    if call.plan == "recompute" and len(sides) > 2:  # An ensemble is mixed from whole rows.
        _, sums = _accumulate(objective, sides, grad_output, known=statistics)
        return accumulate.scaled(sums, sides, GradOutput(), in_place=True)

    if call.kept is not None:
        statistics, grad_output = _of_rows(statistics, grad_output, call.kept)
    if call.plan == "sample":
        drawn = [part if call.kept is None else part[: call.projected] for part in carried if part is not None]
        with no_autocast(call.target):
            return sample.backward_from_sample(objective, sides[0], statistics, drawn, grad_output)
    if call.plan == "keep":
        gradients = _backward_from_logits(objective, sides, statistics, carried, grad_output)
    else:
        gradients = _backward_by_blocks(objective, sides, statistics, grad_output)

    flat: list[Tensor | None] = []
    for side, totals in zip(sides, gradients, strict=True):
        flat += [None if totals.rows is None else in_callers_rows(totals.rows, call, side), totals.weight, totals.bias]
    return flat


def _all_logits(call: Call, sides: list[Side]) -> tuple[Block, FlatTensors]:
    """The block of all kept rows, and the tensors in which its scores lie."""
    first, second = _new_buffers(call, sides, call.projected, call.classes)
    block = _block(call, _with_heads(call, sides), call.kept, first, second)
    return block, [first, block.second if second is None else second]


def _measure_by_chunks(objective: Objective, sides: list[Side]) -> tuple[Statistics, FlatTensors]:
    """The statistics of the kept rows, and their sample if the plan draws one."""
    call = objective.call
    drawn = sample.new_sample(call) if call.plan == "sample" else []
    parts = []
    for span, block in _chunks(call, sides, _with_heads(call, sides)):
        parts.append(objective.measure(block))
        if drawn:
            sample.draw(
                objective, block, parts[-1], drawn if block.positions is None else [part[span] for part in drawn]
            )
    return _joined(parts), drawn


def _accumulate(
    objective: Objective, sides: list[Side], grad_output: GradOutput, *, known: Statistics | None
) -> tuple[Statistics, FlatTensors]:
    """The statistics of the kept rows, and the sums of the gradients. Given `known` ones, it makes only the sums."""
    call = objective.call
    sums, heads = accumulate.new_sums(call, sides), _with_heads(call, sides)
    parts = []
    for span, block in _chunks(call, sides, heads):
        rows = span if block.positions is None else block.positions
        if known is None:
            statistics, gradients = objective.measure_and_differentiate(block)
        else:
            statistics, upstream = _of_rows(known, grad_output, rows)
            gradients = objective.gradients(block, statistics, upstream)
        parts.append(statistics)
        ignored = _ignored(call, sides, statistics)
        accumulate.add_chunk(call, sums, heads, gradients, rows, ignored, is_first=span.start == 0)
    return _joined(parts) if known is None else known, accumulate.flattened(sums)


def _backward_from_logits(
    objective: Objective, sides: list[Side], statistics: Statistics, logits: FlatTensors, grad_output: GradOutput
) -> list[SideGradients]:
    call = objective.call
    if logits:
        first, second = logits
        assert first is not None
        second = None if second is None else second[:, : call.compared_classes]
        block = Block(first[:, : call.classes], second, positions=call.kept, is_ours=True)
    else:
        block, _ = _all_logits(call, sides)
    of_scores = objective.gradients(block, statistics, grad_output)

    trained, gradients = sides[: len(of_scores)], _new_head_gradients(call, sides)
    ignored = _ignored(call, sides, statistics)
    hidden = []
    for side in trained:
        hidden.append(hidden_states(side, call.kept, ignored) if side.wants_weight else side.rows)
    _write_heads(call, gradients, of_scores, hidden, None)
    del hidden  # before the rows' own gradients are made
    for side, gradient, totals in zip(trained, of_scores, gradients, strict=False):
        if side.wants_rows:
            totals.rows = allocate((call.projected, side.rows.shape[1]), side.rows.dtype, gradient.device)
            _write_rows(totals.rows, gradient, with_head(side), None)
    return gradients


def _backward_by_blocks(
    objective: Objective, sides: list[Side], statistics: Statistics, grad_output: GradOutput
) -> list[SideGradients]:
    call = objective.call
    step = plans.classes_in_a_block(call, sides)
    first, second = _new_buffers(call, sides, call.projected, step)
    gradients = _new_head_gradients(call, sides)
    for side, totals in zip(sides, gradients, strict=True):
        if side.wants_rows:  # That of hidden states is summed over the blocks, in float32.
            dtype = call.loss_dtype if side.weight is not None and step < call.classes else side.rows.dtype
            totals.rows = allocate((call.projected, side.rows.shape[1]), dtype, first.device)
    # Hidden states are gathered once. Logits are gathered a block at a time, since they are as large as all blocks.
    ignored = _ignored(call, sides, statistics)
    hidden = [side.rows if side.weight is None else hidden_states(side, call.kept, ignored) for side in sides]
    sides = [Side(rows, side.weight, side.bias, side.dtype) for side, rows in zip(sides, hidden, strict=True)]
    for start in range(0, max(call.classes, 1), step):
        classes = slice(start, start + step)
        heads = _with_heads(call, sides, classes)
        scores = [
            scores_of(head, call.kept if head.weight is None else None, buffer)
            for head, buffer in zip(heads, (first, second), strict=False)
        ]
        block = Block(scores[0], positions=call.kept, first_class=start, is_ours=True)
        block.second = scores[1] if len(scores) > 1 else None
        of_scores = objective.gradients(block, statistics, grad_output)
        _write_heads(call, gradients, of_scores, hidden, classes)
        for number, totals in enumerate(gradients):
            if totals.rows is not None:
                _write_rows(totals.rows, of_scores[number], heads[number], classes)
        del heads, scores, block, of_scores  # before the next ones are made
    return gradients


def _chunks(call: Call, sides: list[Side], heads: list[Side]) -> Iterator[tuple[slice, Block]]:
    """Each chunk's place among the kept rows, and its scores, in the same buffers. There is one, even of no rows."""
    count, step = call.projected, plans.rows_in_a_chunk(call, sides)
    first, second = _new_buffers(call, sides, min(step, count), call.classes)
    for start in range(0, max(count, 1), step):
        span = slice(start, min(start + step, count))
        rows = span if call.kept is None else call.kept[span]
        yield span, _block(call, heads, call.kept if step >= count else rows, first, second)


def _block(call: Call, heads: list[Side], rows: Rows | None, first: Tensor, second: Tensor | None) -> Block:
    """The scores of some whole rows, in the buffers `first` and `second`."""
    block = Block(scores_of(heads[0], rows, first), positions=rows, is_ours=True)
    if len(heads) == 2:
        block.second = scores_of(heads[1], rows, second)
    elif call.comparison is not None and len(heads) > 2:
        members = [Side(hidden_states(head, rows), head.weight, head.bias, head.dtype) for head in heads[1:]]
        with no_autocast(call.target):
            block.second = mixed(members, call.comparison.temperature).rows.contiguous()
    return block


def _with_heads(call: Call, sides: list[Side], classes: slice | None = None) -> list[Side]:
    """Each side, with its weight and bias cast to the scores' dtype. Under autocast, a shared head is copied once."""
    first = with_head(sides[0], classes)
    if call.shares_head:
        return [first, Side(sides[1].rows, first.weight, first.bias, first.dtype)]
    heads = [first]
    for side in sides[1:]:
        heads.append(with_head(side, classes))
    return heads


def _new_buffers(call: Call, sides: list[Side], rows: int, classes: int) -> tuple[Tensor, Tensor | None]:
    first = new_buffer(sides[0], rows, min(classes, call.classes))
    if len(sides) != 2 or not plans.has_second_buffer(call, sides[1]):
        return first, None
    return first, new_buffer(sides[1], rows, min(classes, call.compared_classes))


def _new_head_gradients(call: Call, sides: list[Side]) -> list[SideGradients]:
    """Room for the gradients of the weights and the biases. A shared head's are the first side's."""
    gradients = []
    for side in sides:
        totals, owns_head = SideGradients(), side is sides[0] or not call.shares_head
        if owns_head and side.weight is not None and side.wants_weight:
            totals.weight = allocate(side.weight.shape, side.weight.dtype, side.weight.device)
        if owns_head and side.bias is not None and side.wants_bias:
            totals.bias = allocate(side.bias.shape, side.bias.dtype, side.bias.device)
        gradients.append(totals)
    return gradients


def _ignored(call: Call, sides: list[Side], statistics: Statistics) -> Tensor | None:
    """A mask of the rows to keep from a weight's gradient, if there may be any."""
    if call.projects_ignored and (sides[0].wants_weight or sides[-1].wants_weight):
        return statistics.rows.checked_target == call.classes
    return None


def _write_heads(
    call: Call, gradients: list[SideGradients], of_scores: list[Tensor], hidden: list[Tensor], classes: slice | None
) -> None:
    """Write a block's part of the weights' and the biases' gradients. A shared head gets that of both sides."""
    for number in range(1 if call.shares_head else len(of_scores)):
        own = slice(None) if call.shares_head else slice(number, number + 1)
        weight, bias = gradients[number].weight, gradients[number].bias
        if weight is not None:
            _write_weight(weight if classes is None else weight[classes], of_scores[own], hidden[own])
        if bias is not None:
            total, *others = [part.sum(0, dtype=arithmetic_dtype(part.dtype)) for part in of_scores[own]]
            bias[classes or slice(None)] = sum(others, total)


def _write_weight(out: Tensor, of_scores: list[Tensor], hidden: list[Tensor]) -> None:
    """One matmul sums in float32 by itself. Two are added in float32, a slab at a time, and then rounded."""
    if len(of_scores) == 1 or out.dtype.itemsize > 2:
        for number, gradient in enumerate(of_scores):
            into_weight(gradient, hidden[number], out, add=number > 0)
        return
    step = max(_SLAB // max(out.shape[1], 1) // 256, 1) * 256
    for start in range(0, len(out), step):
        slab = slice(start, start + step)
        total = torch.empty_like(out[slab], dtype=torch.float32)
        _write_weight(total, [gradient[:, slab] for gradient in of_scores], hidden)
        out[slab] = total


def _write_rows(total: Tensor, of_scores: Tensor, head: Side, classes: slice | None) -> None:
    """Add a block's part to the gradient of hidden states, or write it into that of logits."""
    if head.weight is None:
        total[:, classes or slice(None)] = of_scores
    else:
        into_hidden(of_scores, head.weight, total, add=classes is not None and classes.start > 0)


def _of_rows(statistics: Statistics, grad_output: GradOutput, rows: Rows) -> tuple[Statistics, GradOutput]:
    """The statistics and the upstream gradient of some positions."""
    buffers = statistics.buffers()
    for name, buffer in buffers.items():
        buffers[name] = buffer[..., rows].contiguous()
    if grad_output.values is not None and grad_output.values.dim():
        grad_output = GradOutput(values=grad_output.values[..., rows].contiguous(), factor=grad_output.factor)
    return Statistics.from_buffers(buffers), grad_output


def _joined(parts: Sequence[Statistics]) -> Statistics:
    """One after another."""
    if len(parts) == 1:
        return parts[0]
    buffers = [part.buffers() for part in parts]
    return Statistics.from_buffers({name: torch.cat([part[name] for part in buffers], -1) for name in buffers[0]})


def _among_ignored(statistics: Statistics, kept: Tensor, call: Call) -> Statistics:
    """Of all positions, from the statistics of those that are `kept`."""
    whole = {}
    for name, part in statistics.buffers().items():
        blank = part.new_full((*part.shape[:-1], len(call.target)), call.classes if name == "checked_target" else 0)
        whole[name] = blank.index_copy_(-1, kept, part)
    return Statistics.from_buffers(whole)
