"""xentw's loss in Hugging Face transformers. It needs the extra `[transformers]`.

The model is called with its labels, as ever, and only its own call of `F.cross_entropy` is replaced. So its shift, its
decoder inputs and its auxiliary losses are its own, whatever its family.
"""

from xentw.transformers.step import model_loss
from xentw.transformers.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer", "model_loss"]
