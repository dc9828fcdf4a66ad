"""A check of a backend against the lean form, for kernels that have not been proven on the hardware at hand."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from xentw.kernels import lean
from xentw.kernels.interface import Backend, GradOutput, Pair, PairFormula, RowFormula, RowStatistics
from xentw.kernels.tables import ExtraGradientTable

Family = Literal["rows", "pairs", "softmaxes"]  # of kernels; each is compiled and checked only when a call needs it

_POSITIONS = 5
_failures: dict[tuple[Backend, torch.device, torch.dtype, Family], str | None] = {}


def failure(backend: Backend, device: torch.device, dtype: torch.dtype, family: Family) -> str | None:
    """What went wrong on a few tiny inputs, or None. They run once for each device and dtype, and a failure warns."""
    key = (backend, device, dtype, family)
    if key not in _failures:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its check would sync, which a graph capture forbids"
        try:
            _compare(backend, device, dtype, family)
            _failures[key] = None
        except Exception as error:  # a compiler or driver may raise anything
            _failures[key] = f"its kernels failed their check on {device} ({error})"
            warnings.warn(f"xentw will use its slower lean form: {_failures[key]}", RuntimeWarning, stacklevel=1)
    return _failures[key]


@dataclass(frozen=True, kw_only=True)
class _Variant:
    classes: int
    plain: bool = True  # no prior, cap or position weights
    planar: bool = False
    padding: int = 0  # after each row; the gradient then overwrites the scores


# Several blocks of classes, the last one partial. 4504 takes the widest loads, as a fairseq dictionary does.
_ROW_VARIANTS = (
    _Variant(classes=4504),
    _Variant(classes=4504, plain=False),
    _Variant(classes=4501),
    _Variant(classes=4501, padding=3),
)
_PLANAR_VARIANT = _Variant(classes=19, planar=True)


class _Problem:
    """Made of waves, and not of random numbers: the trial must leave the generators of a seeded run alone."""

    def __init__(self, variant: _Variant, device: torch.device, dtype: torch.dtype) -> None:
        width = variant.classes + variant.padding
        ramp = torch.arange(_POSITIONS * width, device=device, dtype=torch.float32)
        self.plain = variant.plain
        self.overwrite = variant.padding > 0
        self.scores = (4 * ramp.sin()).to(dtype).view(_POSITIONS, width)[:, : variant.classes]
        self.second = (4 * ramp.cos()).to(dtype).view(_POSITIONS, width)[:, : variant.classes]
        if variant.planar:
            self.scores = self.scores.mT.contiguous().mT
        self.target = torch.tensor([0, 17, 1, 2048, 4499], device=device) % variant.classes
        self.numbers = ramp[:_POSITIONS] + 1
        self.grad_output = GradOutput(values=self.numbers, factor=ramp[2])
        class_numbers = ramp[: variant.classes] % 3
        self.formula = RowFormula(
            class_weight=class_numbers + 1,
            prior=None if variant.plain else class_numbers,
            ignore_index=1,
            pad=1,
            confidence=0.9,
            share=0.1 / variant.classes,
            scale=0.5,
            softcap=0.0 if variant.plain else 3.0,
            normalize=True,
            divides_by_mass=False,
            weighs_smoothing=True,
        )

    def rows_by(self, backend: Backend) -> RowStatistics:
        position_weight = None if self.plain else self.numbers
        return backend.row_statistics(self.scores, self.target, position_weight, self.formula, predict=self.plain)


def _compare(backend: Backend, device: torch.device, dtype: torch.dtype, family: Family) -> None:
    variants = (*_ROW_VARIANTS, _PLANAR_VARIANT) if family == "rows" else _ROW_VARIANTS
    for variant in variants:
        found = _RESULTS[family](backend, _Problem(variant, device, dtype))
        expected = _RESULTS[family](lean, _Problem(variant, device, dtype))
        torch.testing.assert_close(list(found), list(expected))


def _row_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    rows = problem.rows_by(backend)
    yield from (rows.table.loss, rows.table.weight, rows.table.nll, rows.checked_target)
    if rows.prediction is not None:
        yield rows.prediction
    mean = backend.mean(rows.table, rows.table, None)
    yield from (mean.value, torch.as_tensor(mean.reciprocal).float())
    yield backend.row_gradient(problem.scores, rows, problem.formula, problem.grad_output, overwrite=problem.overwrite)


def _pair_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    rows = problem.rows_by(lean)
    shares = PairFormula(scale=0.5, forward=0.5, reverse=0.5, own_share=0.7, alpha=0.3, symmetric=problem.plain)
    pair = Pair(first=problem.scores, second=problem.second, formula=shares)
    second_rows = rows.table if shares.symmetric else None
    table = backend.pair_statistics(pair, rows, second_rows, problem.formula)
    gradients = backend.pair_gradients(
        pair, rows, second_rows, table, problem.formula, problem.grad_output, overwrite=problem.overwrite
    )
    yield from (table.loss, gradients.first)
    if gradients.second is not None:
        yield gradients.second


def _softmax_results(backend: Backend, problem: _Problem) -> Iterator[Tensor]:
    scores, formula = problem.scores, problem.formula
    rows = problem.rows_by(lean)
    softmax = backend.softmax_statistics(scores, rows.checked_target, softcap=formula.softcap, scale=2.0)
    yield softmax.buffer
    # With these numbers, no running sum comes so near a whole one that rounding could move a class.
    uniform = problem.numbers / 7
    drawn = backend.draw(scores, softmax, rows.checked_target, uniform, softcap=formula.softcap, scale=2.0, count=3)
    yield drawn.sort().values
    extra = ExtraGradientTable.of(maximum=softmax.maximum, log_sum=softmax.log_sum, k=problem.numbers, tilt=uniform)
    yield backend.extended_gradient(scores, rows, formula, extra, extra_scale=2.0, overwrite=problem.overwrite)


_RESULTS: dict[Family, Callable[[Backend, _Problem], Iterator[Tensor]]] = {
    "rows": _row_results,
    "pairs": _pair_results,
    "softmaxes": _softmax_results,
}
