"""One step of a trainer, made so that its gradient can be read."""

import os

import torch
import transformers

from tests.transformers.models import gradients, padded, rows_of
from xentw.transformers import Seq2SeqTrainer, Trainer, model_top_k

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


def become_rank(rank):
    """Set what torchrun would, on one of two ranks."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)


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


def taught_by(teacher, examples, k):
    """The examples with only the two columns that a saved teacher needs, made an example at a time."""
    taught = []
    for example in examples:
        top = model_top_k(teacher, padded([example]), k)
        taught.append(
            {**example, "teacher_classes": top.classes[0].tolist(), "teacher_log_probs": top.log_probs[0].tolist()}
        )
    return taught
