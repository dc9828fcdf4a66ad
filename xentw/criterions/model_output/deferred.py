"""A model's output whose logits have not been computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw import Projection


@dataclass
class DeferredLogits:
    """Stands in for the logits while the model runs.

    DDP looks through a dataclass for the parameters in use, and any arithmetic on one raises.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class DeferredOutput(tuple[Any, ...]):
    """The tuple that a model returned, which computes its first item, the logits, when someone reads it.

    The tuple is lazy, and not the tensor, so that custom autograd functions and extensions only ever see real logits.
    """

    def __init__(self, net_output: Sequence[Any]) -> None:
        deferred: DeferredLogits = net_output[0]
        self.projection = Projection(deferred.hidden, deferred.weight, deferred.bias)
        self.logits: Tensor | None = None
        # The first reader may be a metric under `no_grad`, and the second a term that needs the gradient.
        device_type = deferred.hidden.device.type
        self._needs_gradient = torch.is_grad_enabled()
        self._autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        wanted = range(len(self))[index]
        if isinstance(wanted, range):
            return tuple(self[position] for position in wanted)
        return self._real_logits() if wanted == 0 else super().__getitem__(wanted)

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return self[:] + other

    def _real_logits(self) -> Tensor:
        if self.logits is None:
            hidden, weight, bias = self.projection.hidden, self.projection.weight, self.projection.bias
            autocast = torch.autocast(hidden.device.type, self._autocast_dtype, self._autocast_dtype is not None)
            with torch.set_grad_enabled(self._needs_gradient), autocast:
                self.logits = F.linear(hidden, weight, bias)
        return self.logits
