"""The flags of the cross entropy. Those about weights are in `weighting.py`, and each term's are in its own file."""

from dataclasses import dataclass
from typing import Optional

from omegaconf import II

from xentw.criterions.flags import flag
from xentw.criterions.weighting import ClassWeightsConfig, WeightingConfig
from xentw.engine.options import CONVENTIONS
from xentw.kernels import BACKENDS


@dataclass
class LossConfig(ClassWeightsConfig):
    """The flags that every criterion takes, the classifier too."""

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


@dataclass
class LabelSmoothedXentWConfig(LossConfig, WeightingConfig):
    """The flags of `label_smoothed_xent_w`, less those of its terms. A criterion of one's own extends it."""

    ignore_prefix_size: int = flag(
        0, "leave the first N tokens of each target, such as a language tag, out of the loss"
    )
    report_accuracy: bool = flag(False, "log accuracy, the percentage of targets that have the highest score")
    report_frequency_bands: bool = flag(
        False, "log nll_rare and accuracy_rare, and the same for the middle and the frequent targets"
    )
    report_median_ppl: bool = flag(False, "log median_ppl, the median of the sentences' perplexities")
    fuse_projection: str = flag(
        "auto",
        "compute the model's last linear layer inside the loss, which saves time and memory. auto does so whenever"
        " it can, except on a TPU; on stops if it cannot",
        ("auto", "on", "off"),
    )
    recompute_logits: bool = flag(
        False, "use the least memory, by computing the logits again in the backward pass", option="recompute"
    )
    gradient_samples: Optional[int] = flag(
        None,
        "train faster on an unbiased estimate of the gradient, from at most this many classes a position. The loss and"
        " validation stay exact",
        option="gradient_samples",
    )
    sentence_avg: bool = II("optimization.sentence_avg")
