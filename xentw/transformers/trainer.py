"""transformers' trainers, with xentw's loss."""

from typing import Any

import transformers

from xentw.transformers.batches import Batch
from xentw.transformers.evaluation import EvaluationLoop, Prediction
from xentw.transformers.models import ModelOutput
from xentw.transformers.training import TrainingLoop


class Trainer(EvaluationLoop, TrainingLoop):
    """`transformers.Trainer`, with `loss` in the place of the model's cross entropy.

    An update's loss is the mean over all its batches and ranks. The log has `nll_loss` and `token_accuracy`, and under
    a teacher `xent_loss` and `distillation_loss`. The data set may have the columns `position_weight`,
    `teacher_classes` and `teacher_log_probs`. An auxiliary loss, such as a router's, is averaged over the batches in
    proportion to their weight, or equally under TRL.

    With none of xentw's options or columns, the first batch is run once more, without gradients, to see whether the
    model's loss is a plain cross entropy of its labels. If it is not, transformers' own loss and log are used.

    A teacher without a tokenizer is checked by the size of its vocabulary. A classifier's labels are matched by their
    names in `id2label`. The teacher gets the columns that only it takes, such as BERT's `token_type_ids`. Every rank
    gets the teacher of rank 0, since FSDP's memory-saving loading reads it on no other.

    Args:
        loss: a `xentw.CrossEntropyLoss`. By default, one with the arguments' `label_smoothing_factor`. It is moved to
            the model's device.
        normalize_by: the mean's divisor is the sum of the labels' "weights", or the number of "tokens".
        teacher: a model with the same inputs and classes, or the name of one to load in float32. The keywords after
            it are those of `model_loss`.

    All other arguments are transformers' own.

    >>> import tempfile, xentw
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7], "position_weight": 0.5}]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     arguments = transformers.TrainingArguments(folder, use_cpu=True)
    ...     trainer = Trainer(model, arguments, loss=xentw.CrossEntropyLoss(label_smoothing=0.1))
    ...     metrics = trainer.predict(data).metrics
    >>> round(metrics["test_nll_loss"])  # about log(50257)
    11
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            if base.__module__.startswith("trl."):
                raise TypeError(
                    f"{cls.__name__} mixes xentw.transformers.Trainer with a trainer of TRL's, and would lose TRL's "
                    "options in silence: use xentw.trl.SFTTrainer, or model_scores for a loss of your own"
                )


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the arguments that `xentw.transformers.Trainer` adds."""

    label_smoother: Any

    def predict_batch(
        self, model: Any, batch: Batch, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Prediction:
        generates = self.args.predict_with_generate and not prediction_loss_only
        if not generates or batch.get("labels") is None or self.leaves_loss_to_base(model, batch):
            return super().predict_batch(model, batch, prediction_loss_only, *arguments, **options)

        # transformers generates with `self.model`. It calls `model` for the loss alone, and skips `compute_loss`.
        def our_loss(**_arguments: Any) -> ModelOutput:
            return {"loss": self.compute_loss(model, self.on_device(batch))}

        smoother, self.label_smoother = self.label_smoother, None  # Our loss is smoothed already.
        try:
            return super().predict_batch(our_loss, self.model_arguments(batch), False, *arguments, **options)
        finally:
            self.label_smoother = smoother
