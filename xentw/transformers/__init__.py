"""xentw's loss in Hugging Face transformers. It needs the extra `[transformers]`.

The model is called with its labels, as ever, and only its own call of `F.cross_entropy` is replaced. So its shift, its
decoder inputs and its auxiliary losses are its own, whatever its family.
"""

from xentw._compat.extras import require

require("transformers", extra="transformers")
require("accelerate", extra="transformers")

from xentw.transformers.scores import model_scores, model_top_k  # noqa: E402
from xentw.transformers.step import model_loss  # noqa: E402
from xentw.transformers.teachers.saving import teach  # noqa: E402
from xentw.transformers.trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer", "model_loss", "model_scores", "model_top_k", "teach"]
