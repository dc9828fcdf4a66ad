"""The compiled backends' kernels as `torch.library` operators, which `torch.compile` takes without looking inside.

The dispatcher adds a tenth to the time of a small input, so a call that nothing is tracing goes around it.
"""

import torch
from torch import Tensor

from xentw.kernels.choice import load_backend
from xentw.kernels.interface import Coefficients, Rows, Statistics, empty_statistics, gradient_strides
from xentw.kernels.memory import allocate
from xentw.kernels.tracing import is_traced

_ROWS = "str backend, Tensor scores, Tensor target, Tensor? mass, float scale, bool normalize"
torch.library.define("xentw::statistics", f"({_ROWS}, bool find_best) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
torch.library.define("xentw::gradient", f"({_ROWS}, Tensor maximum, Tensor log_sum, Tensor[] coefficients) -> Tensor")


def statistics(backend: str, rows: Rows, find_best: bool) -> Statistics:
    call = torch.ops.xentw.statistics.default if is_traced(rows.scores) else _statistics
    return Statistics(*call(backend, *rows, find_best))


def gradient(backend: str, rows: Rows, maximum: Tensor, log_sum: Tensor, coefficients: Coefficients) -> Tensor:
    call = torch.ops.xentw.gradient.default if is_traced(rows.scores) else _gradient
    return call(backend, *rows, maximum, log_sum, list(coefficients))


def _statistics(
    backend: str, scores: Tensor, target: Tensor, mass: Tensor | None, scale: float, normalize: bool, find_best: bool
) -> Statistics:
    return load_backend(backend).statistics(Rows(scores, target, mass, scale, normalize), find_best)


def _gradient(
    backend: str,
    scores: Tensor,
    target: Tensor,
    mass: Tensor | None,
    scale: float,
    normalize: bool,
    maximum: Tensor,
    log_sum: Tensor,
    coefficients: list[Tensor],
) -> Tensor:
    out = allocate(scores.shape, scores.dtype, scores.device).as_strided_(scores.shape, gradient_strides(scores))
    dense = Coefficients(*(vector.contiguous() for vector in coefficients))
    load_backend(backend).gradient(Rows(scores, target, mass, scale, normalize), maximum, log_sum, dense, out)
    return out


torch.library.impl("xentw::statistics", "default", _statistics)
torch.library.impl("xentw::gradient", "default", _gradient)


@torch.library.register_fake("xentw::statistics")
def _statistics_shapes(backend: str, scores: Tensor, target: Tensor, *others: object) -> tuple[Tensor, ...]:
    return tuple(empty_statistics(target, find_best=bool(others[-1])))


@torch.library.register_fake("xentw::gradient")
def _gradient_shape(backend: str, scores: Tensor, *others: object) -> Tensor:
    return scores.new_empty_strided(scores.shape, gradient_strides(scores))
