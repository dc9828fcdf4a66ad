"""The numbers that the trainers log beside the loss. They are added up on the device, and read only to be logged."""

import math

import torch
from accelerate import Accelerator
from torch import Tensor

from xentw.transformers.scoring import ScoredLabels

# The sum that each logged sum is divided by.
_DIVISORS = {
    "loss": "weight",
    "nll_loss": "labels",
    "token_accuracy": "labels",
    "xent_loss": "taught_weight",
    "distillation_loss": "taught_weight",
}
_SUMS = ("batches", "labels", "weight", "taught_weight", *_DIVISORS)


class LogSums:
    """Sums over the batches of one rank."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(len(_SUMS), dtype=widest_float(device), device=device)

    def add_update_part(self, scored: ScoredLabels, share: Tensor | None) -> None:
        """Add a batch of training. Each update counts alike, as it does in the `loss` that transformers logs."""
        weight = scored.weight.sum()
        scale = torch.where(weight > 0, (1.0 if share is None else share) / weight, 0)
        self._add(scored.values | {"weight": scored.weight}, scored.kept, scale)

    def add_evaluated(self, scored: ScoredLabels, loss: Tensor, counts: Tensor) -> None:
        """Add the positions that `counts` marks. What `loss` has beyond the cross entropy is spread by weight."""
        mean = scored.mean.detach()
        loss = loss.to(mean.device)
        added = torch.where(loss == mean, 0, loss - mean)  # not inf - inf
        losses = scored.values["loss"] + added * scored.weight
        self._add(scored.values | {"weight": scored.weight, "loss": losses}, scored.kept & counts, 1.0)

    def _add(self, values: dict[str, Tensor], counts: Tensor, teachers_scale: Tensor | float) -> None:
        sums = {name: torch.where(counts, values[name], 0).sum() for name in _SUMS if name in values}
        sums["labels"] = counts.sum()
        sums["batches"] = counts.new_ones(())
        if "distillation_loss" in sums:
            sums["taught_weight"] = sums["weight"]
            for name in ("taught_weight", "xent_loss", "distillation_loss"):
                sums[name] = sums[name] * teachers_scale
        zero = self._sums.new_zeros(())
        self._sums += torch.stack([sums.get(name, zero).to(self._sums) for name in _SUMS])

    def means(self, accelerator: Accelerator) -> dict[str, float]:
        """The means over all ranks, each of which must call this. It is empty if none has added a batch."""
        sums = dict(zip(_SUMS, accelerator.reduce(self._sums, "sum").tolist(), strict=True))
        means = {}
        for name, divisor in _DIVISORS.items():
            if sums[divisor]:
                means[name] = sums[name] / sums[divisor]
            elif sums["batches"] and divisor != "taught_weight":
                means[name] = math.nan  # 0 would be the best loss there is.
        return means


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32
