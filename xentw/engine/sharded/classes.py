"""Statistics of scores whose classes are spread over ranks. They combine exactly: maxima first, then rescaled sums."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from xentw.engine.call import ClassShard
from xentw.engine.sharded.collectives import gathered
from xentw.kernels import arithmetic
from xentw.kernels.arithmetic import weigh
from xentw.kernels.interface import Pair, RowStatistics, ShardStatistics, arithmetic_dtype
from xentw.kernels.tables import RowTable, ShardPairTable, ShardTable, Table

if TYPE_CHECKING:
    from xentw.engine.objectives.objective import Block, Objective

_LOWEST = torch.finfo(torch.float32).min
Lines = dict[str, Tensor]  # by name: one number a position, or ranks x positions once they are exchanged
AnyTable = TypeVar("AnyTable", bound=Table)


@dataclass(kw_only=True)
class Combined:
    rows: RowStatistics  # whose checked target is among this rank's own classes
    second_rows: RowTable | None
    pair: ShardPairTable | None  # over all classes, but not yet finished


@dataclass(kw_only=True)
class _Normaliser:
    maximum: Tensor  # of all ranks
    log_sum: Tensor
    rise: Tensor  # ranks x positions: how far each rank's maximum lies below, scaled
    shares: Tensor  # ranks x positions: each rank's part of the softmax


def statistics_over_ranks(objective: "Objective", block: "Block", pair: Pair | None) -> Combined:
    """The statistics of whole rows, in one collective.

    Ranks also compare their targets and weights: a position on which they differ is NaN on all of them.
    """
    call, formula, shard = objective.call, objective.formula, objective.call.shard
    assert shard is not None
    dtype = call.loss_dtype
    target = block.own(call.target)
    position_weight = None if call.position_weight is None else block.own(call.position_weight)
    checked_target = arithmetic.check_targets(target, shard.all_classes, formula.ignore_index)
    weight = arithmetic.target_weight(checked_target, shard.all_classes, formula, dtype)
    if position_weight is not None:
        weight = weight * position_weight.masked_fill(checked_target == shard.all_classes, 0)

    own = _own_rows(objective, block.first, target, predict=call.predict)
    sent = {
        "positions": {
            "target": _as_floats(checked_target + 3 * shard.all_classes, dtype),
            "weight": weight,
            "holds_target": (own.checked_target < call.classes).to(dtype),
        },
        "first": _lines_of(own.table),
    }
    if pair is not None:
        sent["pair"] = _lines_of(_own_pair(objective, pair, own.checked_target))
    if pair is not None and pair.formula.symmetric:
        sent["second"] = _lines_of(_own_rows(objective, pair.second, target, predict=False).table)
    if own.prediction is not None:
        sent["prediction"] = _candidates(block.first, own.prediction, shard, dtype)
    received = _exchange(sent, shard)

    differ = _differ(received["positions"])
    checked_target = checked_target.masked_fill(differ, shard.all_classes + 1)

    def whole(name: str) -> RowTable:
        partial = _merged_rows(received[name], received["positions"]["holds_target"], formula.scale)
        return arithmetic.finish(partial, checked_target, position_weight, shard.all_classes, formula)

    rows = RowStatistics(table=whole("first"), checked_target=own.checked_target.masked_fill(differ, call.classes + 1))
    if "prediction" in received:
        rows.prediction = _winner(received["prediction"], shard).masked_fill(checked_target == shard.all_classes, 0)
    return Combined(
        rows=rows,
        second_rows=whole("second") if "second" in received else None,
        pair=None if pair is None else _merged_pair(received["pair"], pair.formula.scale),
    )


def _own_rows(objective: "Objective", scores: Tensor, target: Tensor, *, predict: bool) -> ShardStatistics:
    call, shard = objective.call, objective.call.shard
    assert shard is not None
    if call.classes:
        formula = objective.narrowed(0, call.classes)
        return objective.kernels.shard_statistics(scores, target - shard.first, formula, predict=predict)
    checked_target = arithmetic.check_targets(target, 0, objective.formula.ignore_index)
    table = _blank(ShardTable, checked_target, call.dtype)
    return ShardStatistics(table=table, checked_target=checked_target, prediction=checked_target if predict else None)


def _own_pair(objective: "Objective", pair: Pair, checked_target: Tensor) -> ShardPairTable:
    call = objective.call
    if not call.classes:
        return _blank(ShardPairTable, checked_target, call.dtype)
    formula = objective.narrowed(0, call.classes)
    return objective.kernels.shard_pair_statistics(pair, checked_target, formula)


def _blank(kind: type[AnyTable], like: Tensor, dtype: torch.dtype) -> AnyTable:
    """The table of a rank that has no class."""
    lines = {}
    for name in kind.line_numbers:
        lines[name] = torch.zeros_like(like, dtype=arithmetic_dtype(dtype))
        if name.endswith("maximum"):
            lines[name].fill_(_LOWEST)
        elif name.endswith("log_sum"):
            lines[name].fill_(-math.inf)
    return kind.of(**lines)


def _lines_of(table: Table) -> Lines:
    return {name: getattr(table, name) for name in table.line_numbers}


def _candidates(scores: Tensor, prediction: Tensor, shard: ClassShard, dtype: torch.dtype) -> Lines:
    if scores.shape[-1]:
        peak = scores.gather(-1, prediction.view(*scores.shape[:-1], 1)).flatten().to(dtype)
    else:
        peak = torch.full_like(prediction, -math.inf, dtype=dtype)
    return {"score": peak, "class": _as_floats(prediction + shard.first, dtype)}


def _winner(candidates: Lines, shard: ClassShard) -> Tensor:
    is_beaten = candidates["score"] < candidates["score"].amax(0)
    return _as_integers(candidates["class"]).masked_fill(is_beaten, shard.all_classes).amin(0).long()


def _as_floats(indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Their bits, so that they travel unchanged among the statistics."""
    return indices.to(torch.int64 if dtype == torch.float64 else torch.int32).view(dtype)


def _as_integers(bits: Tensor) -> Tensor:
    return bits.view(torch.int64 if bits.dtype == torch.float64 else torch.int32)


def _exchange(sent: dict[str, Lines], shard: ClassShard) -> dict[str, Lines]:
    stacked = torch.stack([line for lines in sent.values() for line in lines.values()])
    received = iter(gathered(stacked, shard.groups).unbind(1))
    return {part: {name: next(received) for name in lines} for part, lines in sent.items()}


def _differ(positions: Lines) -> Tensor:
    targets, weights = _as_integers(positions["target"]), positions["weight"]
    return ((targets != targets[0]) | ~torch.isclose(weights, weights[0], rtol=1e-4, atol=0)).any(0)


def _normaliser(maxima: Tensor, log_sums: Tensor, scale: float) -> _Normaliser:
    maximum = maxima.amax(0)
    rise = (maximum - maxima) * scale
    sums = (log_sums - rise).exp()
    return _Normaliser(maximum=maximum, log_sum=sums.sum(0).log(), rise=rise, shares=sums / sums.sum(0))


def _merged_rows(lines: Lines, holds_target: Tensor, scale: float) -> ShardTable:
    whole = _normaliser(lines["maximum"], lines["log_sum"], scale)
    return ShardTable.of(
        target_distance=(lines["target_distance"] + whole.rise).masked_fill(holds_target == 0, 0).sum(0),
        maximum=whole.maximum,
        log_sum=whole.log_sum,
        mass_distance=(lines["mass_distance"] + weigh(lines["mass"], whole.rise)).sum(0),
        mass=lines["mass"].sum(0),
    )


def _merged_pair(lines: Lines, scale: float) -> ShardPairTable:
    first = _normaliser(lines["first_maximum"], lines["first_log_sum"], scale)
    second = _normaliser(lines["second_maximum"], lines["second_log_sum"], scale)
    gap = first.rise - second.rise
    return ShardPairTable.of(
        forward_gap=(second.shares * (lines["forward_gap"] + gap).masked_fill(second.shares == 0, 0)).sum(0),
        first_maximum=first.maximum,
        first_log_sum=first.log_sum,
        reverse_gap=(first.shares * (lines["reverse_gap"] - gap).masked_fill(first.shares == 0, 0)).sum(0),
        second_maximum=second.maximum,
        second_log_sum=second.log_sum,
    )
