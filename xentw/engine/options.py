"""The options of the cross entropy, with their defaults and checks. `xentw.cross_entropy` says what each means."""

import numbers
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from xentw.checks import check_choice, check_count, check_number, check_tensor
from xentw.kernels import BACKENDS

Convention = Literal["nonpad", "weighted", "fairseq", "torch"]
Reduction = Literal["none", "sum", "mean"]
InputKind = Literal["logits", "log_probs", "probs"]
CONVENTIONS: tuple[str, ...] = get_args(Convention)
REDUCTIONS: tuple[str, ...] = get_args(Reduction)
INPUT_KINDS: tuple[str, ...] = get_args(InputKind)


@dataclass(kw_only=True)
class Options:
    weight: Tensor | None = None
    smoothing_prior: Tensor | None = None
    ignore_index: int | None = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    convention: str = "nonpad"
    temperature: float = 1.0
    softcap: float | None = None
    focal_gamma: float = 0.0
    z_loss: float = 0.0
    input_kind: str = "logits"
    backend: str = "auto"
    recompute: bool = False
    gradient_samples: int | None = None


def check_options(options: Options) -> None:
    """All that can be known without reading a tensor. A default needs no check, which matters to a tiny call."""
    if options.weight is not None:
        _check_class_vector("weight", options.weight)
    if options.smoothing_prior is not None:
        _check_class_vector("smoothing_prior", options.smoothing_prior)
    if options.ignore_index is not None and not isinstance(options.ignore_index, (int, numbers.Integral)):
        raise TypeError(f"ignore_index must be an integer or None, not {options.ignore_index!r}")
    check_choice("reduction", options.reduction, REDUCTIONS)
    check_choice("convention", options.convention, CONVENTIONS)
    check_choice("input_kind", options.input_kind, INPUT_KINDS)
    check_choice("backend", options.backend, BACKENDS)
    if options.label_smoothing != 0:
        check_number("label_smoothing", options.label_smoothing, most=1)
    if options.temperature != 1:
        check_number("temperature", options.temperature, positive=True)
    if options.softcap is not None:
        check_number("softcap", options.softcap, positive=True)
    if options.focal_gamma != 0:
        check_number("focal_gamma", options.focal_gamma)
    if options.z_loss != 0:
        check_number("z_loss", options.z_loss)
    if not isinstance(options.recompute, bool):
        raise TypeError(f"recompute must be True or False, not {options.recompute!r}")
    if options.gradient_samples is not None:
        check_count("gradient_samples", options.gradient_samples)

    if options.smoothing_prior is not None and options.convention != "nonpad":
        raise ValueError(f"smoothing_prior needs the convention 'nonpad', not {options.convention!r}")
    if options.input_kind != "logits" and (options.z_loss or options.softcap):
        name = "z_loss" if options.z_loss else "softcap"
        raise ValueError(f"{name} needs logits, but the input is {options.input_kind}, which has lost its normaliser")


def _check_class_vector(name: str, vector: Tensor) -> None:
    check_tensor(name, vector)
    if vector.dim() != 1 or vector.shape[0] == 0:
        raise ValueError(f"{name} must have one number a class, not shape {tuple(vector.shape)}")
    if vector.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which the loss does not give it: pass {name}.detach()")
