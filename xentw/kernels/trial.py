"""A check of a backend against the reference, for kernels that have not been proven on the hardware at hand."""

import warnings

import torch
from torch import Tensor

from xentw.kernels.choice import load_backend
from xentw.kernels.interface import Coefficients, Rows

_verdicts: dict[tuple[str, torch.device, torch.dtype], bool] = {}


def passes_trial(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Run one tiny input through both kernels, once for each device and dtype. Warn if they fail."""
    key = (name, device, dtype)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # the comparison would sync, which a graph capture forbids
        try:
            for found, expected in zip(
                _results(name, device, dtype), _results("reference", device, dtype), strict=True
            ):
                torch.testing.assert_close(found, expected)
            _verdicts[key] = True
        except Exception as error:  # a compiler or driver may raise anything
            message = f"xentw's {name} kernels failed their check on {device}; using the slower reference: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            _verdicts[key] = False
    return _verdicts[key]


def _results(name: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    positions, classes = 5, 4500  # several blocks of classes, the last one partial
    # Not random numbers: the trial must leave the generators of a seeded run alone.
    ramp = torch.arange(positions * classes, device=device, dtype=torch.float32)
    scores = (4 * ramp.sin()).view(1, positions, classes).to(dtype)
    target = torch.tensor([0, 17, classes, 2048, classes - 1], device=device)
    rows = Rows(scores, target, ramp[:classes] % 3 / classes, scale=0.5, normalize=True)
    backend, out = load_backend(name), torch.empty_like(scores)
    maximum, log_sum, nll, smooth, _ = backend.statistics(rows, False)
    ones = torch.ones_like(nll)
    backend.gradient(rows, maximum, log_sum, Coefficients(ones, ones * 2, ones * 3), out)
    return [nll, smooth, out]
