"""Fast label-smoothed cross entropy with class weights: a PyTorch library and a fairseq plugin.

The public names are those in `__all__`, here and in `xentw.utils`. Every other module may change.
"""

import sys

from xentw import utils
from xentw.engine.outcome import LossOutput
from xentw.engine.sources import Projection, TopK
from xentw.losses.comparisons import distillation_loss, rdrop_loss
from xentw.losses.functional import cross_entropy, linear_cross_entropy
from xentw.losses.modules import CrossEntropyLoss, LinearCrossEntropyLoss
from xentw.losses.scores import TokenScores, token_scores, top_k
from xentw.losses.stand_ins import label_smoothed_nll_loss, spatial_softmax_with_loss
from xentw.weights.schemes import class_weights

__version__ = "0.4.0"
__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossOutput",
    "Projection",
    "TokenScores",
    "TopK",
    "class_weights",
    "cross_entropy",
    "distillation_loss",
    "label_smoothed_nll_loss",
    "linear_cross_entropy",
    "rdrop_loss",
    "spatial_softmax_with_loss",
    "token_scores",
    "top_k",
    "utils",
]

# The start-up hook decides whether the plugin loads. A bare clone has no `.pth` file to have imported it.
if sys.modules.get("fairseq") is not None:
    import _xentw_autoload  # noqa: F401
