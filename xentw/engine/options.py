"""The options of the cross entropy, with their defaults. `xentw.cross_entropy` says what each means."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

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
