"""Where every public function enters the engine."""

import sys

import torch
from torch import Tensor

from xentw.engine import local
from xentw.engine.arranging import second_of
from xentw.engine.call import Request
from xentw.engine.outcome import Outcome
from xentw.engine.sources import tensors_of


def evaluate(request: Request) -> Outcome:
    return _evaluate_on_a_mesh(request) if has_dtensor(request) else local.evaluate(request)


def compute_loss(request: Request) -> Tensor:
    return _evaluate_on_a_mesh(request).loss if has_dtensor(request) else local.compute_loss(request)


def compute_scores(request: Request) -> tuple[Tensor, torch.Size]:
    if has_dtensor(request):
        raise ValueError("token_scores takes no DTensors: give it each rank's own rows, with all their classes")
    return local.compute_scores(request)


def has_dtensor(request: Request) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None:  # Nothing has imported it, and that takes a second.
        return False
    options = request.options
    values = [request.target, request.position_weight, request.denominator, request.chosen]
    values += [options.weight, options.smoothing_prior, *tensors_of(request.input), *tensors_of(second_of(request))]
    for value in values:  # noqa: SIM110  (a generator would cost a tiny call more)
        if isinstance(value, dtensor):
            return True
    return False


def _evaluate_on_a_mesh(request: Request) -> Outcome:
    from xentw.engine.sharded import dtensors

    if torch.compiler.is_compiling():
        return torch.compiler.disable(dtensors.evaluate)(request)
    return dtensors.evaluate(request)
