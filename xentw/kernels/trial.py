"""A check of a backend against the lean form, for kernels that have not been proven on the hardware at hand."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from xentw.kernels import lean
from xentw.kernels.interface import LOSS, NLL, WEIGHT, Backend, Pair, Rule, Upstream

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
    upstream = Upstream(ramp[1:6], ramp[2])
    # Several blocks of classes, the last one partial. 4504 takes the widest loads, as a fairseq dictionary does.
    for classes, even, planar in [(4504, True, False), (4504, False, False), (4501, True, False), (19, True, True)]:
        scores, other = ((4 * wave[: 5 * classes]).view(1, 5, classes).to(dtype) for wave in (ramp.sin(), ramp.cos()))
        weight = ramp[:classes] % 3
        prior, softcap = (None, 0.0) if even else (weight, 3.0)
        rule = Rule(weight + 1, prior, 1, 1, 0.9, 0.1 / classes, 0.5, softcap, True, False, True)
        if planar:
            scores = scores.mT.contiguous().mT
        measures = backend.statistics(scores, target % classes, None if even else ramp[:5] + 1, rule, even)
        yield from (measures.table[[LOSS, WEIGHT, NLL]], measures.slot if measures.best is None else measures.best)
        yield from (torch.as_tensor(value).float() for value in backend.mean(measures, None))
        yield backend.gradient(scores, measures, rule, upstream, False)
        if pairs and not planar:
            pair = Pair(0.5, 0.5, 0.5, 0.7, 0.3, both=even)
            measures = measures._replace(second_table=measures.table if even else None)
            measures = measures._replace(pair_table=backend.pair_statistics(scores, other, measures, rule, pair))
            yield from backend.pair_gradients(scores, other, measures, rule, pair, upstream, False)
