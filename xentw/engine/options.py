"""Every option, declared once with its check and its default. `xentw.cross_entropy` says what each means."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from xentw.checks import check_choice, check_number, check_tensor
from xentw.kernels import BACKENDS

Convention = Literal["nonpad", "weighted", "fairseq", "torch"]
Reduction = Literal["none", "sum", "mean"]
InputKind = Literal["logits", "log_probs", "probs"]
Divergence = Literal["forward_kl", "reverse_kl"]
CONVENTIONS: tuple[str, ...] = get_args(Convention)
DIVERGENCES: tuple[str, ...] = get_args(Divergence)


def _one_of(choices: Sequence[str]) -> Callable[[str, Any], None]:
    return lambda name, value: check_choice(name, value, choices)


def _share(name: str, value: float) -> None:
    check_number(name, value, most=1)


def _positive(name: str, value: float) -> None:
    check_number(name, value, positive=True)


def _index(name: str, value: object) -> None:
    if value is not None and not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")


def _class_vector(name: str, vector: Tensor) -> None:
    check_tensor(name, vector)
    if vector.dim() != 1 or vector.shape[0] == 0:
        raise ValueError(f"{name} must have one number a class, not shape {tuple(vector.shape)}")
    if vector.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which the loss does not give it: pass {name}.detach()")


class Options(NamedTuple):
    weight: Annotated[Tensor | None, _class_vector] = None
    smoothing_prior: Annotated[Tensor | None, _class_vector] = None
    ignore_index: Annotated[int | None, _index] = -100
    reduction: Annotated[str, _one_of(get_args(Reduction))] = "mean"
    label_smoothing: Annotated[float, _share] = 0.0
    convention: Annotated[str, _one_of(CONVENTIONS)] = "nonpad"
    temperature: Annotated[float, _positive] = 1.0
    softcap: Annotated[float | None, _positive] = None
    focal_gamma: Annotated[float, check_number] = 0.0
    z_loss: Annotated[float, check_number] = 0.0
    backend: Annotated[str, _one_of(BACKENDS)] = "auto"
    input_kind: Annotated[str, _one_of(get_args(InputKind))] = "logits"
    # Of a pair only.
    divergence: Annotated[str, _one_of((*DIVERGENCES, "rdrop"))] = "forward_kl"
    alpha: Annotated[float, check_number] = 0.5
    distillation_temperature: Annotated[float, _positive] = 1.0


DECLARED = {name: get_args(annotation) for name, annotation in Options.__annotations__.items()}  # its type and check
_CHECKS = [(name, Options._field_defaults[name], check) for name, (_, check) in DECLARED.items()]
_last_sound = [Options()[2:]]  # a training loop gives the very same objects again and again


def check_options(options: Options) -> None:
    """All that can be known without reading a tensor."""
    compiling = torch.compiler.is_compiling()
    known = not compiling and all(map(operator.is_, options[2:], _last_sound[0]))
    for (name, default, check), value in zip(_CHECKS[:2] if known else _CHECKS, options, strict=False):
        if value is not None or default is not None:
            check(name, value)
    if not compiling:
        _last_sound[0] = options[2:]
    if options.smoothing_prior is not None and options.convention != "nonpad":
        raise ValueError(f"smoothing_prior needs the convention 'nonpad', not {options.convention!r}")
    if options.input_kind != "logits" and (options.z_loss or options.softcap):
        name = "z_loss" if options.z_loss else "softcap"
        raise ValueError(f"{name} needs logits, but the input is {options.input_kind}, which has lost its normaliser")


def check_class_values(options: Options) -> None:
    for name, vector in (("weight", options.weight), ("smoothing_prior", options.smoothing_prior)):
        if vector is not None and vector.is_cpu:
            least, greatest = vector.aminmax()
            if not 0 <= least.item() <= greatest.item() < math.inf:
                index = int((~(vector.isfinite() & (vector >= 0))).nonzero()[0])
                raise ValueError(f"{name}[{index}] must be finite and at least 0, not {vector[index].item()}")
            if name == "smoothing_prior" and vector.nonzero()[:2, 0].tolist() in ([], [options.ignore_index]):
                raise ValueError("smoothing_prior has no mass on any class but ignore_index")
