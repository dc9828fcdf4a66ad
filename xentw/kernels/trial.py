"""A check of the Triton kernels against the lean form, on the hardware at hand and before their first use."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw.kernels import lean
from xentw.kernels.arithmetic import capped
from xentw.kernels.interface import Backend, GradOutput, Pair, PairFormula, RowFormula, RowStatistics
from xentw.kernels.sample import SampledGradient, SoftmaxGradient, TeacherEntries
from xentw.kernels.tables import ExtraGradientTable

# Of kernels. Each is compiled and checked only when a call needs it.
Family = Literal["rows", "pairs", "softmaxes", "entries", "sample"]
# Of a problem: the engine's buffer; a padded one, with a cap and every other option; dense odd rows; class planes.
_Variant = Literal["plain", "options", "odd", "planes"]

_POSITIONS = 5
_failures: dict[Hashable, str | None] = {}


def failure(device: torch.device, dtype: torch.dtype, classes: int, family: Family) -> str | None:
    """What went wrong on a few rows, or None. They take the tiles that rows of `classes` take, and a failure warns."""
    most_bits = 17 if family == "sample" else 14  # Longer rows change nothing but the number of tiles.
    size = 1 << min(max(classes - 1, 31).bit_length(), most_bits)
    key = (device, dtype, size, family)
    if key in _failures:
        return _failures[key]
    # With 8 fewer, the last block is partial, and the loads are the widest, as for a fairseq dictionary.
    return _attempt(key, device, "its slower lean form", lambda: _compare(device, dtype, size - 8, family))


def can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether matmuls of this dtype write and add right results in float32, by `out_dtype`. A failure warns."""
    key = (device, dtype)
    if key in _failures:
        return _failures[key] is None
    return _attempt(key, device, "slower matmuls", lambda: _compare_matmuls(device, dtype)) is None


def _attempt(key: Hashable, device: torch.device, fallback: str, check: Callable[[], None]) -> str | None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "its check would sync, which a graph capture forbids"
    try:
        check()
        _failures[key] = None
    except Exception as error:  # a compiler or driver may raise anything
        _failures[key] = f"its kernels failed their check on {device} ({error})"
        warnings.warn(f"xentw will use {fallback}: {_failures[key]}", RuntimeWarning, stacklevel=1)
    return _failures[key]


def _whole_numbers(rows: int, columns: int, device: torch.device) -> Tensor:
    """From -1 to 1, so that their sums are exact in any order."""
    return (torch.arange(rows * columns, device=device).float().sin().round()).view(rows, columns)


def _compare_matmuls(device: torch.device, dtype: torch.dtype) -> None:
    """The two products of a gradient that lies in a padded buffer."""
    gradient, table = _whole_numbers(64, 128, device).to(dtype)[:, :64], _whole_numbers(64, 24, device).to(dtype)
    for left in (gradient, gradient.T):
        found = table.new_empty(table.shape, dtype=torch.float32)
        torch.mm(left, table, out_dtype=torch.float32, out=found)
        torch.addmm(found, left, table, out_dtype=torch.float32, out=found)
        torch.testing.assert_close(found, 2 * (left[:, :, None] * table).float().sum(1))


class _Problem:
    """Made of waves, and not of random numbers: the trial must leave the generators of a seeded run alone."""

    def __init__(self, variant: _Variant, width: int, device: torch.device, dtype: torch.dtype) -> None:
        classes = width - 3 if variant in ("options", "odd") else width
        stride = classes if variant == "odd" else width
        ramp = torch.arange(_POSITIONS * stride, device=device, dtype=torch.float32)
        self.plain = variant != "options"
        self.overwrite = variant in ("plain", "options")
        self.scores = (4 * ramp.sin()).to(dtype).view(_POSITIONS, stride)[:, :classes]
        self.second = (4 * ramp.cos()).to(dtype).view(_POSITIONS, stride)[:, :classes]
        if variant == "planes":
            self.scores = self.scores.mT.contiguous().mT
        self.target = torch.tensor([0, 17, 1, classes // 2, classes - 2], device=device)
        self.numbers = ramp[:_POSITIONS] + 1
        self.grad_output = GradOutput(values=self.numbers, factor=ramp[2])
        class_numbers = ramp[:classes] % 3
        self.formula = RowFormula(
            class_weight=class_numbers + 1,
            prior=None if self.plain else class_numbers,
            ignore_index=1,
            pad=1,
            confidence=0.9,
            share=0.1 / classes,
            scale=0.5,
            softcap=0.0 if self.plain else 3.0,
            normalize=True,
            divides_by_mass=False,
            weighs_smoothing=True,
        )
        self.pair_formula = PairFormula(
            scale=0.5,
            forward=0.5,
            reverse=0.5,
            own_share=0.7,
            alpha=0.3,
            symmetric=variant == "odd",
            second_softcap=self.formula.softcap,
            mixture=0.0 if self.plain else 0.5,
        )

    def rows_by(self, backend: Backend) -> RowStatistics:
        position_weight = None if self.plain else self.numbers
        return backend.row_statistics(self.scores, self.target, position_weight, self.formula, predict=not self.plain)


def _compare(device: torch.device, dtype: torch.dtype, width: int, family: Family) -> None:
    from xentw.kernels import cuda

    results, variants = _FAMILIES[family]
    for variant in variants:
        classes = 19 if variant == "planes" else width
        found = results(cast(Backend, cuda), _Problem(variant, classes, device, dtype))
        expected = results(lean, _Problem(variant, classes, device, dtype))
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = max(2 * torch.finfo(theirs.dtype).eps, 1e-4) if theirs.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=1e-5)


def _row_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    rows = problem.rows_by(backend)
    table, scale = rows.table, problem.formula.scale
    yield from (table.buffer.clone(), rows.checked_target)
    mean = backend.mean(table, table, None)
    yield from (mean.value, torch.as_tensor(mean.reciprocal).float())
    yield backend.row_gradient(problem.scores, rows, problem.formula, problem.grad_output, overwrite=problem.overwrite)
    if rows.prediction is None:
        return
    yield rows.prediction
    if backend is lean:
        logsumexp = table.maximum * scale + table.log_sum
        yield table.loss * torch.expm1(-table.nll).square() + table.weight * logsumexp.square()
    else:
        from xentw.kernels.cuda import shortcuts

        shortcuts.apply_row_terms(table, scale, focal_gamma=2, z_loss=1)
        yield table.loss


def _pair_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    rows = problem.rows_by(lean)
    second = problem.second if problem.plain else problem.second[:, :-10]
    pair = Pair(first=problem.scores, second=second, formula=problem.pair_formula)
    second_rows = rows.table if pair.formula.symmetric else None
    table = backend.pair_statistics(pair, rows, second_rows, problem.formula)
    yield table.loss
    yield from backend.pair_gradients(
        pair, rows, second_rows, table, problem.formula, problem.grad_output, overwrite=problem.overwrite
    )


def _softmax_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    scores, formula, rows = problem.scores, problem.formula, problem.rows_by(lean)
    softmax = backend.softmax_statistics(scores, rows.checked_target, softcap=formula.softcap, scale=2.0)
    yield softmax.buffer
    numbers = problem.numbers
    extra = ExtraGradientTable.of(maximum=softmax.maximum, log_sum=softmax.log_sum, k=numbers, tilt=numbers / 7)
    yield backend.extended_gradient(scores, rows, formula, extra, extra_scale=2.0, overwrite=problem.overwrite)


def _entry_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    """The shortcuts, on problems that the lean form can state in its own terms.

    A target's log-probability is `-nll`. A teacher that differs from its student at only K classes has the same
    divergence, whether it is live or saved.
    """
    scores, target, formula, shares = problem.scores, problem.target, problem.formula, problem.pair_formula
    plain = dataclasses.replace(formula, class_weight=None, prior=None, confidence=1.0, share=0.0)
    classes = (target[:, None] + 7 * torch.arange(3, device=target.device)) % scores.shape[1]
    teacher = scores.scatter(1, classes, problem.second.gather(1, classes) + 5)
    rows = problem.rows_by(lean)
    if backend is lean:
        of_target = lean.row_statistics(scores, target, None, plain, predict=False)
        yield -of_target.table.nll
        yield lean.row_gradient(scores, of_target, plain, GradOutput(values=-problem.numbers), overwrite=False)
        pair = Pair(first=scores, second=teacher, formula=shares)
        table = lean.pair_statistics(pair, rows, None, formula)
        yield table.loss
        yield from lean.pair_gradients(pair, rows, None, table, formula, problem.grad_output, overwrite=False)
        return

    from xentw.kernels.cuda import shortcuts

    chosen = target[:, None].repeat(1, 1 if problem.plain else 2)
    of_target, values, entropy = shortcuts.chosen_statistics(scores, chosen, plain, entropy=True)
    yield values[-1]
    upstream = F.pad(problem.numbers.expand(values.shape) / len(values), (0, 0, 0, 2))
    yield shortcuts.chosen_gradient(
        scores, chosen, of_target, entropy, plain, upstream, ignore_index=1, first_class=0, overwrite=False
    )
    log_probs = (capped(teacher.float(), formula.softcap) * shares.scale).log_softmax(1).gather(1, classes)
    saved, pull = shortcuts.top_k_statistics(scores, classes, log_probs, None, rows, formula, shares)
    yield saved.loss
    yield shortcuts.top_k_gradient(
        scores,
        classes,
        log_probs,
        rows,
        saved,
        pull,
        formula,
        shares,
        problem.grad_output,
        first_class=0,
        overwrite=True,
    )


def _sample_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    scores, formula, device = problem.scores, problem.formula, problem.scores.device
    classes = scores.shape[1]
    # With few classes that can be drawn, no point lies so near the end of one that rounding could move it.
    scores.masked_fill_(torch.arange(classes, device=device) % (classes // 7) != 0, -math.inf)
    rows = problem.rows_by(lean)
    table = rows.table
    gradient = SoftmaxGradient(
        maximum=table.maximum, log_sum=table.log_sum, k=table.k, a=table.a, softcap=formula.softcap, scale=0.5, gain=1.0
    )
    drawn, values = scores.new_empty(_POSITIONS, 4, dtype=torch.int32), table.buffer.new_empty(_POSITIONS, 4)
    backend.draw_entries(scores, gradient, rows.checked_target, problem.numbers / 7, drawn, values)
    yield from (drawn.sort().values, values.sort().values)

    named, ones = torch.arange(4, device=device).repeat(_POSITIONS, 1), torch.ones_like(values)
    teacher = TeacherEntries(
        classes=named, log_probs=-ones, gradient=ones.T.contiguous(), loss=table.loss, softcap=formula.softcap
    )
    backend.take_entries(scores, teacher, drawn, values)
    yield from (drawn, values, scores)

    # One class has more entries than a program sums.
    entries = (torch.arange(_POSITIONS * 64, dtype=torch.int32, device=device) % 7).clamp(max=1).view(_POSITIONS, 64)
    ones = values.new_ones(entries.shape)
    sample = SampledGradient(classes=entries, values=ones, by_position=problem.numbers, by_class=problem.numbers[:3])
    yield backend.sample_product(sample, _whole_numbers(3, 264, device).to(scores.dtype))
    yield from backend.transposed_sample_products(sample, 3, [_whole_numbers(_POSITIONS, 264, device).to(scores.dtype)])


_FAMILIES: dict[Family, tuple[Callable[[Backend, _Problem], Iterator[Tensor]], list[_Variant]]] = {
    "rows": (_row_results, ["plain", "options", "odd", "planes"]),
    "pairs": (_pair_results, ["plain", "options", "odd"]),
    "softmaxes": (_softmax_results, ["plain", "options"]),
    "entries": (_entry_results, ["plain", "options"]),
    "sample": (_sample_results, ["plain", "options"]),
}
