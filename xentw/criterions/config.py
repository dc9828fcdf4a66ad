"""The criterions' flags. Those about weights are in `weighting.py`."""

from dataclasses import dataclass
from typing import Optional

from omegaconf import II

from xentw.criterions.flags import flag
from xentw.criterions.weighting import WeightingConfig
from xentw.engine.options import CONVENTIONS
from xentw.kernels import BACKENDS

NORMALIZERS = ("tokens", "weights")
FUSE_MODES = ("auto", "on", "off")


@dataclass
class LossConfig(WeightingConfig):
    """What every xentw criterion takes."""

    label_smoothing: float = flag(0.0, "share of the target's mass to spread, in [0, 1]", option="label_smoothing")
    smoothing_convention: str = flag("nonpad", "how smoothing and weights combine", CONVENTIONS, option="convention")
    normalize_by: str = flag("tokens", "divide the gradient by the count of targets or their weights", NORMALIZERS)
    loss_temperature: float = flag(1.0, "divide the logits by this", option="temperature")
    loss_softcap: Optional[float] = flag(None, "turn logits into this * tanh(logits / this)", option="softcap")
    focal_gamma: float = flag(0.0, "multiply each target's loss by (1 - p) ** gamma", option="focal_gamma")
    z_loss: float = flag(0.0, "add this times the square of each position's logsumexp", option="z_loss")
    loss_backend: str = flag("auto", "kernels that compute the loss", BACKENDS, option="backend")


@dataclass
class LabelSmoothedXentWConfig(LossConfig):
    ignore_prefix_size: int = flag(0, "leave out the first N tokens of each target")
    report_accuracy: bool = flag(False, "log the share of targets that have the highest score")
    report_frequency_bands: bool = flag(False, "log nll and accuracy for rare, middle and frequent targets")
    report_median_ppl: bool = flag(False, "log the median of the sentences' perplexities")
    fuse_projection: str = flag("auto", "compute the output projection inside the loss", FUSE_MODES)
    sentence_avg: bool = II("optimization.sentence_avg")
