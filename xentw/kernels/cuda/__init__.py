"""The GPU backend: Triton kernels. With TRITON_INTERPRET=1 they run on CPU tensors, slowly, for tests."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from xentw.kernels.cuda import pairs, tiles
from xentw.kernels.interface import LOSS, WEIGHT, Measures, Pair, Rule, Upstream, is_planar
from xentw.kernels.memory import empty_gradient, empty_measures

# Up to this many classes: the rows and classes of a tile, and the warps. A fixed table, so that no step is spent on
# autotuning. A tile has several rows, so that the work on the mass is shared.
_ROW_TILES = ((32, (64, 32, 4)), (256, (16, 256, 4)), (4096, (4, 1024, 4)), (math.inf, (4, 2048, 8)))
_PLANAR_TILE = (256, 4, 4)
_VECTOR_BYTES = 16
_MEAN_TILE = 16384
# Given no limit, NVIDIA's assembler picks a low one, and spills a few registers to keep to it.
REGISTER_LIMIT = {} if torch.version.hip else {"maxnreg": 128}


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    interpreted = not isinstance(tiles.statistics, triton.JITFunction)
    if device.type == "cuda" or (interpreted and device.type == "cpu"):
        return None
    return f"it runs on CUDA, and the input is on {device}"


def statistics(scores: Tensor, target: Tensor, position_weight: Tensor | None, rule: Rule, predict: bool) -> Measures:
    measures = empty_measures(target, predict)
    others = (target, position_weight, measures.best, rule.class_weight, rule.ignore_index, rule.confidence)
    flags = (rule.share != 0, rule.relative, rule.weighted, rule.partial)
    _launch(tiles.statistics, [_readable(scores)], measures, rule, (*others, *flags))
    return measures


def gradient(scores: Tensor, measures: Measures, rule: Rule, upstream: Upstream, overwrite: bool) -> Tensor:
    scores = _readable(scores)
    out = scores if overwrite else empty_gradient(scores, is_planar(scores))
    _launch(tiles.gradient, [scores], measures, rule, (*_factors(upstream), out, _strides(out)[1]))
    return out


def pair_statistics(first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair) -> Tensor:
    table = torch.empty_like(measures.table)
    others = _second(second, measures._replace(pair_table=table), rule, pair)
    _launch(pairs.statistics, [first, second], measures, rule, (*others, rule.partial))
    return table


def pair_gradients(
    first: Tensor, second: Tensor, measures: Measures, rule: Rule, pair: Pair, upstream: Upstream, overwrite: bool
) -> list[Tensor]:
    outs = [scores if overwrite else empty_gradient(scores, False) for scores in (first, second)[: 1 + pair.both]]
    written = (outs[0], outs[0].stride(-2), outs[-1], outs[-1].stride(-2))
    others = (*_second(second, measures, rule, pair), *_factors(upstream), *written)
    _launch(pairs.gradients, [first, second], measures, rule, others)
    return outs


def mean(measures: Measures, denominator: Tensor | None) -> tuple[Tensor, Tensor]:
    losses, divisors = measures.whole_table[LOSS], measures.table[WEIGHT] if denominator is None else denominator
    result, reciprocal = losses.new_empty(()), losses.new_empty(())
    losses, divisors = (vector if 0 < vector.numel() <= _MEAN_TILE else vector.sum() for vector in (losses, divisors))
    _run(
        tiles.mean, 1, losses, losses.numel(), divisors, divisors.numel(), result, reciprocal, _MEAN_TILE, num_warps=16
    )
    return result, reciprocal


def _readable(scores: Tensor) -> Tensor:
    return scores if is_planar(scores) or scores.stride(-1) == 1 else scores.contiguous()


def _strides(scores: Tensor) -> tuple[int, int]:
    """Between groups, and between rows or planes. A lone group's would change with the number of rows."""
    return scores.stride(0) if scores.shape[:-2].numel() > 1 else 0, scores.stride(-1 if is_planar(scores) else -2)


def _factors(upstream: Upstream) -> tuple[Any, ...]:
    return upstream.each, int(upstream.each is not None and upstream.each.numel() > 1), upstream.factor


def _second(scores: Tensor, measures: Measures, rule: Rule, pair: Pair) -> tuple[Any, ...]:
    softcap = rule.softcap if pair.both and rule.softcap else None
    return scores, *_strides(scores), measures.second_table, softcap, measures.pair_table, *pair[:5]


def _launch(kernel: Any, sides: list[Tensor], measures: Measures, rule: Rule, others: tuple[Any, ...]) -> None:
    scores = sides[0]
    groups, positions, classes = (1, *scores.shape)[-3:]
    if not groups * positions:
        return
    planar = is_planar(scores)
    rows, block, warps = _PLANAR_TILE if planar else next(tile for most, tile in _ROW_TILES if classes <= most)
    # Fewer rows where each needs many registers, so that none spills.
    rows //= 4 if len(sides) > 1 else 2 if rule.softcap or rule.prior is not None or measures.best is not None else 1
    # By itself, Triton uses wide loads only for multiples of 16, and fairseq pads its dictionaries to multiples of 8.
    limits = (limit for side in sides for limit in (*_strides(side), _VECTOR_BYTES // side.dtype.itemsize))
    vector = 1 if planar else math.gcd(classes, *limits)
    programs = groups * -(-positions // rows)
    if "THREADS" in kernel.arg_names:  # it walks along the classes; the others take one block each
        others += (1 if planar else min(32 * warps, block // vector),)
    else:
        programs *= -(-classes // block)
    sizes = (*_strides(scores), groups * positions, positions, measures.table, measures.slot)
    numbers = (rule.prior, rule.share, rule.pad, rule.scale, rule.softcap or None)
    shape = (rule.normalize, classes, rows, block, vector, planar)
    _run(kernel, programs, scores, *sizes, *numbers, *others, *shape, num_warps=warps)


def _run(kernel: Any, programs: int, *arguments: Any, num_warps: int) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, num_warps=num_warps, **REGISTER_LIMIT)
