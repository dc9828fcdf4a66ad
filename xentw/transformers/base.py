"""A trainer's options, its data, and whose loss a batch gets. `training.py` and `evaluation.py` add the two loops."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from xentw import CrossEntropyLoss
from xentw._compat.transformers import Collator, TrainerHooks
from xentw.transformers.batches import COLUMNS, Batch, Divisor, Faults, Normalizer, columns_of, without_columns
from xentw.transformers.collating import ColumnCollator
from xentw.transformers.head import logger
from xentw.transformers.labels import are_classes
from xentw.transformers.models import ModelOutput, config_of, named_arguments, unwrapped
from xentw.transformers.scoring import LossSettings
from xentw.transformers.step import BatchResult, has_plain_loss, run_batch
from xentw.transformers.teachers.live import TeacherModel
from xentw.transformers.teachers.loading import ModelOrName, copy_from_first_rank, loaded_teacher, tokenizer_beside
from xentw.transformers.teachers.matching import SavedTeacherCheck, match_teacher


class LossTrainer(TrainerHooks):
    """The base of `Trainer`, `Seq2SeqTrainer` and `xentw.trl.SFTTrainer`. `Trainer` documents the arguments.

    A subclass of the user's sees transformers' own conventions: `num_items_in_batch` is its count of labels, and
    `compute_loss` returns what `training_step` expects with that count. The weighted divisor travels apart from it.
    """

    logged_values: tuple[str, ...] = ("token_accuracy",)

    def __init__(
        self,
        *arguments: Any,
        loss: CrossEntropyLoss | None = None,
        normalize_by: Normalizer = "weights",
        teacher: ModelOrName | None = None,
        teacher_tokenizer: PreTrainedTokenizerBase | None = None,
        distillation_alpha: float | None = None,
        distillation_divergence: str | None = None,
        distillation_temperature: float | None = None,
        distillation_jsd_beta: float | None = None,
        **options: Any,
    ) -> None:
        self.check_private_methods()
        self._settings = LossSettings(
            loss,
            normalize_by,
            alpha=distillation_alpha,
            divergence=distillation_divergence,
            temperature=distillation_temperature,
            jsd_beta=distillation_jsd_beta,
        )
        if teacher is None and teacher_tokenizer is not None:
            raise ValueError("teacher_tokenizer= needs teacher=")
        given = [name for name, value in (("loss=", loss), ("teacher=", teacher)) if value is not None]
        self._options = [*given, *self._settings.options_for_a_teacher]
        self._teacher: TeacherModel | None = None
        self._teachers_own_columns: list[str] = []
        self._faults = Faults()
        self._batches_run = 0
        self._has_plain_loss: bool | None = None  # which the first batch shows
        super().__init__(*arguments, **options)

        if loss is None:
            self._settings.loss = CrossEntropyLoss(label_smoothing=self.args.label_smoothing_factor)
        elif self.args.label_smoothing_factor:
            raise ValueError("loss= cannot go with label_smoothing_factor: give the loss label_smoothing instead")
        self._settings.loss.to(self.args.device)
        self._check_options(self._options)
        check = SavedTeacherCheck(self.model, self._tokenizer_of_data())
        self._check_saved = partial(check, temperature=self._settings.comparison.temperature)
        if teacher is not None:
            self._prepare_teacher(teacher, teacher_tokenizer)

    @property
    def loss(self) -> CrossEntropyLoss:
        return self._settings.loss

    def _prepare_teacher(self, given: ModelOrName, tokenizer: PreTrainedTokenizerBase | None) -> None:
        teacher = loaded_teacher(given)
        if tokenizer is None and teacher is not given:
            tokenizer = tokenizer_beside(config_of(teacher), download=True)
        is_the_students_base = unwrapped(teacher) is unwrapped(self.model)
        if not is_the_students_base:
            copy_from_first_rank(teacher, self.accelerator)
        class_order = match_teacher(self.model, teacher, self._tokenizer_of_data(), tokenizer)
        has_been_placed = not all(parameter.is_cpu for parameter in teacher.parameters())
        if not is_the_students_base and not has_been_placed:
            teacher.to(self.args.device)
        self._teacher = TeacherModel(model=teacher, class_order=class_order, autocast=self.accelerator.autocast)
        students_arguments = named_arguments(self.model)
        self._teachers_own_columns = [name for name in named_arguments(teacher) if name not in students_arguments]

    def _tokenizer_of_data(self) -> PreTrainedTokenizerBase | None:
        candidates = (
            self.processing_class,
            getattr(self.processing_class, "tokenizer", None),
            getattr(self.data_collator, "tokenizer", None),
        )
        return next((item for item in candidates if isinstance(item, PreTrainedTokenizerBase)), None)

    # The data

    def extra_columns(self) -> list[str]:
        return [*COLUMNS, *self._teachers_own_columns]

    def loader_collator(self, collator: Collator, *, is_training: bool) -> Collator:
        return ColumnCollator(collate=collator, check_saved=self._check_saved, is_training=is_training)

    def model_arguments(self, batch: Batch) -> dict[str, Any]:
        """The batch without what only the loss and the teacher need."""
        return {name: value for name, value in without_columns(batch).items() if name not in self._teachers_own_columns}

    # Whose loss

    def options_in(self, batch: Batch) -> list[str]:
        """What the user has asked for that only xentw's loss can do."""
        return [*self._options, *(f"the column {name}" for name in columns_of(batch))]

    def obstacle(self) -> str | None:
        """What keeps xentw's loss out of this run, and how to remove it."""
        if self.compute_loss_func is not None:
            return "compute_loss_func: give one of them"
        if self.args.n_gpu > 1:
            return "DataParallel: launch with torchrun, or set CUDA_VISIBLE_DEVICES=0"
        if self.get_cp_size() * self.get_sp_size() > 1:
            return "context or sequence parallelism"
        return None

    def _check_options(self, options: list[str]) -> None:
        if options and self.obstacle() is not None:
            raise ValueError(f"{options[0]} cannot go with {self.obstacle()}")

    def leaves_loss_to_base(self, model: nn.Module, batch: Batch) -> bool:
        """Whether the batch asks for no option of ours, and has a loss that ours cannot stand in for."""
        options = self.options_in(batch)
        self._check_options(options)
        if self._options:
            return False
        if self.obstacle() is not None or not are_classes(batch.get("labels")):
            return not options
        if self._has_plain_loss is None:
            failures = torch.tensor(float(not has_plain_loss(model, self.on_device(batch))), device=self.args.device)
            if self.is_in_train and self.model.training:  # In evaluation, a rank may have no batch.
                failures = self.accelerator.reduce(failures, "sum")
            self._has_plain_loss = not failures
            if not self._has_plain_loss:
                logger.info("%s: its loss is no plain cross entropy, and is left as it is", type(self.model).__name__)
        return not options and not self._has_plain_loss

    # The loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        if self.leaves_loss_to_base(model, inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self._batches_run += 1
        result = self.batch_result(model, inputs, return_outputs, num_items_in_batch)
        return (result.loss, result.output) if return_outputs else result.loss

    def batch_result(
        self, model: nn.Module, batch: Batch, keep_logits: bool, count: Tensor | int | None
    ) -> BatchResult:
        """The result of the user's own call of `compute_loss`. Each loop overrides this for its own batches."""
        divisor = None if count is None else Divisor.fixed(count)
        result = self.run_batch(model, batch, divisor=divisor, wanted=(), keep_logits=keep_logits)
        self._faults.raise_if_any()
        return result

    def run_batch(
        self, model: nn.Module, batch: Batch, *, divisor: Divisor | None, wanted: Collection[str], keep_logits: bool
    ) -> BatchResult:
        """Run one batch. With `divisor`, its loss is scaled for the ranks' gradients to be averaged."""
        self._check_saved(batch)
        result = run_batch(
            model,
            batch,
            self._settings,
            divisor=divisor,
            teacher=self._teacher,
            faults=self._faults,
            wanted=wanted,
            keep_logits=keep_logits,
        )
        if divisor is not None:
            result.loss = result.loss * self.accelerator.num_processes
        return result
