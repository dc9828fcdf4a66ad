"""The options of `cross_entropy`, for the functions and modules that take them as `**options`."""

from typing import TypedDict

from torch import Tensor

from xentw.engine.options import Convention, InputKind, Reduction
from xentw.kernels.choice import BackendName


class ModuleKeywords(TypedDict, total=False):
    ignore_index: int | None
    reduction: Reduction
    label_smoothing: float
    convention: Convention
    smoothing_prior: Tensor | None
    temperature: float
    softcap: float | None
    focal_gamma: float
    z_loss: float
    backend: BackendName
    recompute: bool
    gradient_samples: int | None


class Keywords(ModuleKeywords, total=False):
    weight: Tensor | None
    input_kind: InputKind
