"""A check of a backend against the lean form, for kernels that have not been proven on the hardware at hand."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from xentw.kernels import lean
from xentw.kernels.interface import Backend, GradOutput, Pair, PairFormula, RowFormula

_failures: dict[tuple[Backend, torch.device, torch.dtype, bool], str | None] = {}


def failure(backend: Backend, device: torch.device, dtype: torch.dtype, pairs: bool) -> str | None:
    """What went wrong on a few tiny inputs, or None. They run once for each device and dtype, and a failure warns."""
    key = (backend, device, dtype, pairs)
    if key not in _failures:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its check would sync, which a graph capture forbids"
        try:
            for found, expected in zip(_results(*key), _results(lean, *key[1:]), strict=True):
                torch.testing.assert_close(found, expected)
            _failures[key] = None
        except Exception as error:  # a compiler or driver may raise anything
            _failures[key] = f"its kernels failed their check on {device} ({error})"
            warnings.warn(f"xentw will use its slower lean form: {_failures[key]}", RuntimeWarning, stacklevel=1)
    return _failures[key]


def _results(backend: Backend, device: torch.device, dtype: torch.dtype, pairs: bool) -> Iterator[Tensor]:
    # Not random numbers: the trial must leave the generators of a seeded run alone.
    ramp = torch.arange(5 * 4504, device=device, dtype=torch.float32)
    target = torch.tensor([0, 17, 1, 2048, 4499], device=device)
    grad_output = GradOutput(values=ramp[1:6], factor=ramp[2])
    # Several blocks of classes, the last one partial. 4504 takes the widest loads, as a fairseq dictionary does.
    for classes, even, planar in [(4504, True, False), (4504, False, False), (4501, True, False), (19, True, True)]:
        scores, other = ((4 * wave[: 5 * classes]).view(1, 5, classes).to(dtype) for wave in (ramp.sin(), ramp.cos()))
        weight = ramp[:classes] % 3
        formula = RowFormula(
            class_weight=weight + 1,
            prior=None if even else weight,
            ignore_index=1,
            pad=1,
            confidence=0.9,
            share=0.1 / classes,
            scale=0.5,
            softcap=0.0 if even else 3.0,
            normalize=True,
            divides_by_mass=False,
            weighs_smoothing=True,
        )
        if planar:
            scores = scores.mT.contiguous().mT
        rows = backend.row_statistics(scores, target % classes, None if even else ramp[:5] + 1, formula, predict=even)
        yield from (rows.table.loss, rows.table.weight, rows.table.nll, rows.checked_target)
        yield backend.mean(rows.table, rows.table, None).value
        yield backend.row_gradient(scores, rows, formula, grad_output, overwrite=False)
        if pairs and not planar:
            shares = PairFormula(scale=0.5, forward=0.5, reverse=0.5, own_share=0.7, alpha=0.3, symmetric=even)
            pair = Pair(first=scores, second=other, formula=shares)
            second_rows = rows.table if even else None
            table = backend.pair_statistics(pair, rows, second_rows, formula)
            gradients = backend.pair_gradients(pair, rows, second_rows, table, formula, grad_output, overwrite=False)
            yield gradients.first
            if gradients.second is not None:
                yield gradients.second
