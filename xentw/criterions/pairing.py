"""The engine's calls with a second distribution, described by one record that holds no tensors."""

import dataclasses
from typing import Any

from torch import Tensor

from xentw import LossOutput
from xentw.engine.sources import Distillation, RDrop
from xentw.losses import modules


@dataclasses.dataclass(kw_only=True)
class Comparison:
    alpha: float
    symmetric: bool = False
    with_cross_entropy: bool = True
    divergence: str = "forward_kl"
    temperature: float = 1.0
    jsd_beta: float = 0.5


class _Detailed(LossOutput):
    pass


def _pairing(second: Any, given: Comparison | None) -> Distillation | RDrop | None:
    if given is None:
        return None
    if given.symmetric:
        return RDrop(second=second, alpha=given.alpha)
    return Distillation(
        teacher=second,
        alpha=given.alpha,
        divergence=given.divergence,
        temperature=given.temperature,
        jsd_beta=given.jsd_beta,
    )


def describe(module: Any, scores: Any, target: Tensor, *, second: Any, comparison: Comparison | None) -> str:
    return modules.describe(module, scores, target, _pairing(second, comparison))


def evaluate_terms(
    module: Any, scores: Any, target: Tensor, *, second: Any, comparison: Comparison | None, **options: Any
) -> Any:
    found = modules.evaluate_terms(module, scores, target, pairing=_pairing(second, comparison), **options)
    loss = found.loss
    if comparison is not None and not comparison.with_cross_entropy:
        loss = (
            loss - modules.evaluate_terms(module, scores, target, pairing=RDrop(second=second, alpha=0), **options).loss
        )
    output = _Detailed(loss, found.nll, found.weight, found.prediction)
    vars(output).update(cross_entropy=found.cross_entropy, divergence=found.divergence, second_nll=found.second_nll)
    return output
