"""Fast label-smoothed cross entropy with class weights: a PyTorch library and a fairseq plugin.

The public names are those in `__all__`, here and in `xentw.utils`. Every other module may change.
"""

import sys

from xentw import utils
from xentw.losses.functional import (
    cross_entropy,
    label_smoothed_nll_loss,
    linear_cross_entropy,
    spatial_softmax_with_loss,
)
from xentw.losses.inputs import Projection
from xentw.losses.modules import CrossEntropyLoss, LinearCrossEntropyLoss, LossOutput
from xentw.losses.pairs import distillation_loss, rdrop_loss
from xentw.weights.schemes import class_weights

__version__ = "0.2.0"
__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossOutput",
    "Projection",
    "class_weights",
    "cross_entropy",
    "distillation_loss",
    "label_smoothed_nll_loss",
    "linear_cross_entropy",
    "rdrop_loss",
    "spatial_softmax_with_loss",
    "utils",
]

# The start-up hook decides whether the plugin loads. A bare clone has no `.pth` file to have imported it.
if sys.modules.get("fairseq") is not None:
    import _xentw_autoload  # noqa: F401
