"""The options that every entry point shares, checked once."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from xentw.kernels import BACKENDS
from xentw.kernels.tracing import can_look_at

Convention = Literal["nonpad", "weighted", "fairseq", "torch"]
Reduction = Literal["none", "sum", "mean"]
InputKind = Literal["logits", "log_probs", "probs"]
BackendName = Literal["auto", "reference", "cpu", "triton"]
CONVENTIONS: tuple[str, ...] = get_args(Convention)
REDUCTIONS: tuple[str, ...] = get_args(Reduction)
INPUT_KINDS: tuple[str, ...] = get_args(InputKind)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_number(name: str, value: float, *, most: float = math.inf, positive: bool = False) -> None:
    """Accept a finite number from 0 to `most`."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    if not (0 <= value <= most and value < math.inf) or (positive and value == 0):
        expected = f"in [0, {most}]" if most < math.inf else "finite and " + ("above 0" if positive else "at least 0")
        raise ValueError(f"{name} must be {expected}, not {value}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def _check_class_vector(name: str, vector: Tensor | None) -> None:
    if vector is None:
        return
    check_tensor(name, vector)
    if vector.dim() != 1 or vector.shape[0] == 0:
        raise ValueError(f"{name} must have one number a class, not shape {tuple(vector.shape)}")
    if vector.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which the loss does not give it: pass {name}.detach()")
    if can_look_at(vector):
        least, greatest = vector.aminmax()
        if not 0 <= least.item() <= greatest.item() < math.inf:
            index = int((~(vector.isfinite() & (vector >= 0))).nonzero()[0])
            raise ValueError(f"{name}[{index}] must be finite and at least 0, not {vector[index].item()}")


@dataclass(frozen=True)
class LossOptions:
    """See `xentw.cross_entropy` for their meaning."""

    weight: Tensor | None = None
    position_weight: Tensor | None = None
    ignore_index: int | None = -100
    reduction: str = "mean"
    denominator: float | Tensor | None = None
    label_smoothing: float = 0.0
    convention: str = "nonpad"
    smoothing_prior: Tensor | None = None
    temperature: float = 1.0
    focal_gamma: float = 0.0
    z_loss: float = 0.0
    input_kind: str = "logits"
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("convention", self.convention, CONVENTIONS)
        check_choice("input_kind", self.input_kind, INPUT_KINDS)
        check_choice("backend", self.backend, BACKENDS)
        check_number("label_smoothing", self.label_smoothing, most=1)
        check_number("temperature", self.temperature, positive=True)
        check_number("focal_gamma", self.focal_gamma)
        check_number("z_loss", self.z_loss)
        _check_class_vector("weight", self.weight)
        _check_class_vector("smoothing_prior", self.smoothing_prior)
        if self.position_weight is not None:
            check_tensor("position_weight", self.position_weight)
        if self.ignore_index is not None and not isinstance(self.ignore_index, (int, numbers.Integral)):
            raise TypeError(f"ignore_index must be an integer or None, not {self.ignore_index!r}")
        if self.smoothing_prior is not None and self.convention != "nonpad":
            raise ValueError(f"smoothing_prior needs the convention 'nonpad', not {self.convention!r}")
        if self.smoothing_prior is not None and can_look_at(self.smoothing_prior):
            with_mass = self.smoothing_prior.nonzero()[:2, 0].tolist()
            if with_mass in ([], [self.ignore_index]):
                raise ValueError("smoothing_prior has no mass on any class but ignore_index")
        if self.z_loss and self.input_kind != "logits":
            raise ValueError(f"z_loss needs logits, but the input is {self.input_kind}, which has lost its normaliser")
        if self.denominator is not None:
            if self.reduction != "mean":
                raise ValueError(f"denominator needs the reduction 'mean', not {self.reduction!r}")
            if not isinstance(self.denominator, Tensor):
                check_number("denominator", self.denominator)
            elif self.denominator.numel() != 1:
                raise ValueError(f"denominator must be one number, not shape {tuple(self.denominator.shape)}")
