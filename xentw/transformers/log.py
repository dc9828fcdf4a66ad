"""The numbers that the trainers log beside the loss. They are added up on the device, and read only to be logged."""

import math

import torch
from accelerate import Accelerator
from torch import Tensor

from xentw.transformers.scoring import Term

_SUMS = ("batches", "labels", "nll", "correct", "weight", "loss", "taught_weight", "xent", "distillation")


class Totals:
    """Sums over the batches of one rank."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(len(_SUMS), dtype=widest_float(device), device=device)

    def add_update_part(self, term: Term) -> None:
        """Add a batch of training. Each update counts alike, as it does in the `loss` that transformers logs."""
        weight = term.weight.sum()
        share = 1.0 if term.share is None else term.share
        scale = torch.where(weight > 0, share / weight, 0)
        self._add(term, term.kept, scale=scale, loss=weight.new_zeros(()))

    def add_evaluated(self, term: Term, loss: Tensor, counts: Tensor) -> None:
        """Add the positions of a batch that `counts` marks. What `loss` has beyond the term is spread by weight."""
        assert term.losses is not None
        mean = term.mean.detach()
        loss = loss.to(mean.device)
        added = torch.where(loss == mean, 0, loss - mean)  # not inf - inf
        total = _sum_where(counts, term.losses + added * term.weight)
        self._add(term, term.kept & counts, scale=1.0, loss=total)

    def _add(self, term: Term, counts: Tensor, *, scale: Tensor | float, loss: Tensor) -> None:
        outcome = term.outcome
        weight = _sum_where(counts, term.weight)
        sums = dict.fromkeys(_SUMS, weight.new_zeros(()))
        sums["batches"] = weight.new_ones(())
        sums["labels"] = counts.sum()
        sums["nll"] = _sum_where(counts, outcome.nll)
        sums["correct"] = (counts & (outcome.prediction == term.target)).sum()
        sums["weight"] = weight
        sums["loss"] = loss
        if outcome.cross_entropy is not None and outcome.divergence is not None:
            sums["taught_weight"] = weight * scale
            sums["xent"] = _sum_where(counts, outcome.cross_entropy) * scale
            sums["distillation"] = _sum_where(counts, outcome.divergence) * scale
        self._sums += torch.stack([value.to(self._sums) for value in sums.values()])

    def means(self, accelerator: Accelerator) -> dict[str, float]:
        """Over all ranks, each of which must call this. It is empty if none has added a batch."""
        sums = dict(zip(_SUMS, accelerator.reduce(self._sums, "sum").tolist(), strict=True))
        if not sums["batches"]:
            return {}
        means = {
            "loss": _mean(sums["loss"], sums["weight"]),
            "nll_loss": _mean(sums["nll"], sums["labels"]),
            "token_accuracy": _mean(sums["correct"], sums["labels"]),
        }
        if sums["taught_weight"]:
            means["xent_loss"] = sums["xent"] / sums["taught_weight"]
            means["distillation_loss"] = sums["distillation"] / sums["taught_weight"]
        return means


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def _sum_where(condition: Tensor, values: Tensor) -> Tensor:
    return torch.where(condition, values, 0).sum()


def _mean(total: float, count: float) -> float:
    """NaN for a mean of nothing: 0 would be the best loss there is."""
    return total / count if count else math.nan
