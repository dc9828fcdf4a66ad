"""What the cases of library.py are built from: random inputs, the losses in plain torch, and the limits."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from measuring import Step
from torch import Tensor

PAD, SMOOTHING = 1, 0.1
COMPILE = "`torch.compile`"
Loss = Callable[..., Tensor]
_CONSTANT_FEATURE = 4


@dataclass(frozen=True, kw_only=True)
class Setting:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    ignored: float = 0.1  # the share of the positions that are padding
    zipf: bool = False  # whether the n-th class is about n times as rare as the first, as a target and in a head
    backend: str = "auto"  # xentw's
    compiler: str = "inductor"  # `torch.compile`'s

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


@dataclass(kw_only=True)
class Case:
    """Forward plus backward of xentw and of its peers, the baseline first."""

    steps: dict[str, Step]
    subject: str = "xentw"  # the step that a limit is compared with
    reference: Step | None = None  # in plain torch, with the gradients that xentw's steps should give
    error_of: Callable[[Sequence[Tensor]], float] | None = None  # of the gradients that a step returns


class Labels:
    """Targets with padding among them, class weights, and the options that xentw is given."""

    def __init__(self, setting: Setting, shape: Sequence[int], classes: int, reduction: str = "sum") -> None:
        self.target = torch.randint(PAD + 1, classes, shape, device=setting.device)
        if setting.zipf:
            shares = 1 / torch.arange(1, classes - PAD, device=setting.device)
            self.target = PAD + 1 + torch.multinomial(shares, math.prod(shape), replacement=True).view(*shape)
        self.target[torch.rand(shape, device=setting.device) < setting.ignored] = PAD
        self.weight = torch.rand(classes, device=setting.device) + 0.5
        self.options = {
            "weight": self.weight,
            "ignore_index": PAD,
            "label_smoothing": SMOOTHING,
            "reduction": reduction,
        }
        # xentw projects no padding, so a peer need not either. It is even spared the search for these rows.
        self.kept = (self.target.flatten() != PAD).nonzero().squeeze(1)
        self.kept_target = self.target.flatten()[self.kept]

    def kept_rows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.kept)

    def weighted_sum(self, kept_losses: Tensor) -> Tensor:
        return (kept_losses * self.weight[self.kept_target]).sum()


class Head:
    """Hidden states and an output matrix, whose logits have about the standard deviation `spread`."""

    def __init__(self, setting: Setting, spread: float = 1.0, learns: bool = True) -> None:
        self.rows, self.classes, self.width = setting.shape
        self.hidden = setting.randn(self.rows, self.width).mul_(spread).requires_grad_(learns)
        self.weight = setting.randn(self.classes, self.width).mul_(self.width**-0.5).requires_grad_(learns)
        if setting.zipf:  # One feature is constant, and adds each class's log frequency, as in a trained head.
            log_ranks = (torch.arange(self.classes, device=setting.device) - PAD).clamp(min=1).log()
            self.hidden.detach()[:, 0] = _CONSTANT_FEATURE
            self.weight.detach()[:, 0] = (math.log(self.classes) / 2 - log_ranks) / _CONSTANT_FEATURE

    def kept_logits(self, labels: Labels) -> Tensor:
        return F.linear(labels.kept_rows(self.hidden), self.weight)

    def kept_log_softmax(self, labels: Labels) -> Tensor:
        return log_softmax(self.kept_logits(labels))


def log_softmax(logits: Tensor) -> Tensor:
    return F.log_softmax(logits, -1, dtype=torch.float32)


def smoothed(log_probs: Tensor, target: Tensor) -> Tensor:
    """fairseq's convention in plain torch, with the same passes over the log-probabilities as its criterion."""
    share = SMOOTHING / (log_probs.shape[-1] - 1)
    return -(1 - SMOOTHING - share) * log_probs.gather(-1, target[:, None]).squeeze(-1) - share * log_probs.sum(-1)


def compiled(function: Loss, setting: Setting) -> Loss:
    """One static compilation for each shape: the peer at its best. A run that leaves this peer out compiles nothing."""

    @functools.cache
    def build() -> Loss:
        torch.compiler.reset()
        return torch.compile(function, dynamic=False, backend=setting.compiler)

    return lambda *arguments: build()(*arguments)


def with_backward(losses: dict[str, Callable[[], Tensor]], *leaves: Tensor) -> dict[str, Step]:
    return {name: lambda loss=loss: torch.autograd.grad(loss(), leaves) for name, loss in losses.items()}


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest among these gradients, or NaN."""
    pairs = zip(found, expected, strict=True)
    return float(torch.stack([(ours.float() - right).norm() / right.float().norm() for ours, right in pairs]).max())


def bare_matmuls(head: Head, labels: Labels, *, forward: int, backward: int) -> dict[str, Step]:
    """So many projections' matmuls, on the rows that are not padding, into memory that has been touched already."""
    hidden, weight = labels.kept_rows(head.hidden.detach()), head.weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    of_hidden, of_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

    def matmuls() -> None:
        for _ in range(forward):
            torch.mm(hidden, weight.T, out=logits)
        for _ in range(backward):
            torch.mm(logits, weight, out=of_hidden)
            torch.mm(logits.T, hidden, out=of_weight)

    count = forward + 2 * backward
    return {"limit: one bare matmul" if count == 1 else f"limit: {count} bare matmuls": matmuls}
