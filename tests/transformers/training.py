"""One step of a trainer, made so that its gradient can be read."""

import torch
import transformers

from tests.transformers.models import gradients, rows_of
from xentw.transformers import Seq2SeqTrainer, Trainer

ONE_STEP = {
    "max_steps": 1,
    "logging_steps": 1,  # The ranks' losses are gathered only when they are logged.
    "optim": "sgd",
    "learning_rate": 0.0,
    "max_grad_norm": 0.0,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
}


class KeepGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.found = gradients(getattr(model, "_orig_mod", model))


def examples_of(batch):
    return [rows_of(batch, row) for row in range(len(batch["labels"]))]


def trainer_for(model, batch, folder, options=None, cls=None, **arguments):
    seq2seq = model.config.is_encoder_decoder
    make_arguments = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    data = dict.fromkeys(("train_dataset", "eval_dataset"), examples_of(batch) if isinstance(batch, dict) else batch)
    cls = cls or (Seq2SeqTrainer if seq2seq else Trainer)
    return cls(model, make_arguments(str(folder), **ONE_STEP | arguments), **data, **(options or {}))


def one_step(trainer):
    """The logged loss and every gradient."""
    keeper = KeepGradients()
    trainer.add_callback(keeper)
    return {"loss": torch.tensor(trainer.train().training_loss), **keeper.found}
