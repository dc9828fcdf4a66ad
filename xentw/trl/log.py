"""The numbers that TRL's `SFTTrainer` logs, kept on the device until they are logged."""

import torch
from accelerate.utils import gather_object
from torch import Tensor

from xentw.transformers.log import widest_float
from xentw.transformers.scoring import ScoredLabels

_NUMBERS = ("labels", "entropy", "correct", "routers", "aux_loss")


class BatchNumbers:
    """Each batch's sums. TRL logs the mean of the batches' means, each of which is over all ranks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batches: list[Tensor] = []

    def add(self, scored: ScoredLabels, aux_loss: Tensor | None) -> None:
        numbers = {
            "labels": scored.kept.sum(),
            "entropy": torch.where(scored.kept, scored.values["entropy"], 0).sum(),
            "correct": (scored.kept & scored.values["token_accuracy"]).sum(),
            "routers": torch.full((), aux_loss is not None, device=self._device),
            "aux_loss": torch.zeros((), device=self._device) if aux_loss is None else aux_loss.detach(),
        }
        dtype = widest_float(self._device)
        self._batches.append(torch.stack([numbers[name].to(self._device, dtype) for name in _NUMBERS]))

    def take_means(self) -> dict[str, float]:
        """The means so far, after which it starts again. Every rank must call this."""
        local = torch.stack(self._batches).tolist() if self._batches else []
        self._batches = []
        ranks = [torch.tensor(rank, dtype=torch.float64).view(-1, len(_NUMBERS)) for rank in gather_object([local])]
        if not any(len(rank) for rank in ranks):
            return {}
        summed = torch.nn.utils.rnn.pad_sequence(ranks, batch_first=True).sum(0)  # Ranks may have had fewer batches.
        sums = dict(zip(_NUMBERS, summed.unbind(1), strict=True))
        labels = sums["labels"].clamp(min=1)
        found = {
            "entropy": (sums["entropy"] / labels).mean().item(),
            "mean_token_accuracy": (sums["correct"] / labels).mean().item(),
        }
        if sums["routers"].any():
            found["aux_loss"] = (sums["aux_loss"].sum() / sums["routers"].sum()).item()
        return found
