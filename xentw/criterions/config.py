"""The flags that every criterion takes, the classifier too. Those about weights are in `weighting.py`."""

from dataclasses import dataclass
from typing import Optional

from xentw.criterions.flags import flag
from xentw.criterions.weighting import ClassWeightsConfig
from xentw.engine.options import CONVENTIONS
from xentw.kernels import BACKENDS


@dataclass
class LossConfig(ClassWeightsConfig):
    label_smoothing: float = flag(
        0.0, "the share of the target's probability to spread over the classes, in [0, 1]", option="label_smoothing"
    )
    smoothing_convention: str = flag(
        "nonpad",
        "how smoothing and class weights combine. nonpad spreads evenly over all but <pad>, fairseq gives the numbers"
        " of label_smoothed_cross_entropy, and torch those of F.cross_entropy",
        CONVENTIONS,
        option="convention",
    )
    normalize_by: str = flag(
        "tokens", "divide the gradient by the number of targets, or by the sum of their weights", ("tokens", "weights")
    )
    loss_temperature: float = flag(
        1.0, "divide the logits by this, in training and wherever the model is loaded later", option="temperature"
    )
    loss_softcap: Optional[float] = flag(
        None,
        "turn each logit x into this * tanh(x / this) before the temperature, in training and wherever the model is"
        " loaded later",
        option="softcap",
    )
    focal_gamma: float = flag(
        0.0, "multiply each target's loss by (1 - p) ** this, where p is its probability", option="focal_gamma"
    )
    z_loss: float = flag(
        0.0, "add this times the squared logsumexp of each position's logits, to keep them small", option="z_loss"
    )
    loss_backend: str = flag(
        "auto", "the kernels that compute the loss. auto takes the fastest for the device", BACKENDS, option="backend"
    )
