"""What xentw's trainers have in common: the mean over all batches and ranks of an update, the teacher and the log."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, default_compute_objective

from xentw import CrossEntropyLoss
from xentw._compat.transformers_trainer import Collator, TrainerHooks
from xentw.transformers.batches import COLUMNS, Batch, columns_of, without_columns
from xentw.transformers.collating import LABEL_COUNTS, ColumnCollator
from xentw.transformers.evaluation import counted_positions, labels_that_count, may_choose_by_nll
from xentw.transformers.faults import Faults
from xentw.transformers.head import logger
from xentw.transformers.labels import are_classes
from xentw.transformers.log import Totals
from xentw.transformers.models import ModelOutput, head_of, named_arguments, unwrapped, void_labels
from xentw.transformers.scoring import Objective, Term, Wanted
from xentw.transformers.step import Step, check_teacher_type, run_step
from xentw.transformers.teachers.live import Teacher
from xentw.transformers.teachers.matching import match_teacher
from xentw.transformers.teachers.ranks import copy_from_first_rank
from xentw.transformers.weighting import Divisor, Normalizer, batch_divisor, fixed_divisor

Prediction = tuple[Tensor | None, Any, Any]  # transformers' loss, logits and labels, of which the last two may nest


@dataclass(kw_only=True)
class _Training:
    """One call of `train`."""

    totals: Totals  # since the last log
    updates_begun: int = 0
    divisor: Divisor | None = None  # of the update that is under way


@dataclass(kw_only=True)
class _Evaluation:
    """One pass over a data set."""

    totals: Totals
    wants_logits: bool = True
    terms: list[Term] = field(default_factory=list)  # of the batch that is under way


class LossTrainer(TrainerHooks):
    """The base of `Trainer`, `Seq2SeqTrainer` and `xentw.trl.SFTTrainer`. `Trainer` documents the arguments.

    A subclass of the user's sees transformers' own conventions: `num_items_in_batch` is its count of labels, and
    `compute_loss` returns what `training_step` expects with that count. The weighted divisor travels apart from it.
    """

    model_wrapped: nn.Module
    logs_entropy = False

    def __init__(
        self,
        *arguments: Any,
        loss: CrossEntropyLoss | None = None,
        normalize_by: Normalizer = "weights",
        teacher: nn.Module | None = None,
        teacher_tokenizer: PreTrainedTokenizerBase | None = None,
        distillation_alpha: float = 0.5,
        distillation_divergence: str = "forward_kl",
        distillation_temperature: float = 1.0,
        distillation_jsd_beta: float = 0.5,
        **options: Any,
    ) -> None:
        self.check_private_methods()
        self._objective = Objective(
            loss=CrossEntropyLoss() if loss is None else loss,
            normalize_by=normalize_by,
            alpha=distillation_alpha,
            divergence=distillation_divergence,
            temperature=distillation_temperature,
            jsd_beta=distillation_jsd_beta,
        )
        if teacher is not None:
            check_teacher_type(teacher)
        self._teacher: Teacher | None = None
        self._training: _Training | None = None
        self._evaluation: _Evaluation | None = None
        self._faults = Faults()
        self._has_logged_plan = False
        self._added_metrics: set[str] = set()
        super().__init__(*arguments, **options)

        smoothing = self.args.label_smoothing_factor
        if loss is not None and smoothing:
            raise ValueError("loss= cannot go with label_smoothing_factor: give the loss label_smoothing instead")
        for name, value in (("loss", loss), ("teacher", teacher)):
            if value is not None and self.compute_loss_func is not None:
                raise ValueError(f"{name}= cannot go with compute_loss_func: give one of them")
        if self.args.n_gpu > 1:
            raise ValueError("DataParallel is not supported: launch with torchrun, or set CUDA_VISIBLE_DEVICES=0")
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError("context and sequence parallelism are not supported")
        self.loss = CrossEntropyLoss(label_smoothing=smoothing) if loss is None else loss
        self.label_smoother = None
        self._has_options = loss is not None or teacher is not None or smoothing != 0
        if teacher is not None:
            self._teacher = self._prepared_teacher(teacher, teacher_tokenizer)

    def _prepared_teacher(self, teacher: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> Teacher:
        is_the_students_base = unwrapped(teacher) is unwrapped(self.model)
        if not is_the_students_base:
            copy_from_first_rank(teacher, self.accelerator)
        match = match_teacher(
            self.model, teacher, student_tokenizer=self._tokenizer_of_data(), teacher_tokenizer=tokenizer
        )
        has_been_placed = not all(parameter.is_cpu for parameter in teacher.parameters())
        if not is_the_students_base and not has_been_placed:
            teacher.to(self.args.device)
        return Teacher(model=teacher, match=match, autocast=self.accelerator.autocast)

    def _tokenizer_of_data(self) -> PreTrainedTokenizerBase | None:
        candidates = (
            self.processing_class,
            getattr(self.processing_class, "tokenizer", None),
            getattr(self.data_collator, "tokenizer", None),
        )
        return next((item for item in candidates if isinstance(item, PreTrainedTokenizerBase)), None)

    # The data

    def extra_columns(self) -> list[str]:
        return [*COLUMNS, *self._teachers_own_columns()]

    def loader_collator(self, collator: Collator, *, is_training: bool) -> Collator:
        may_repeat_examples = not is_training and self.accelerator.num_processes > 1
        return ColumnCollator(collate=collator, counts_labels=may_repeat_examples)

    def _teachers_own_columns(self) -> list[str]:
        if self._teacher is None:
            return []
        students = named_arguments(self.model)
        return [name for name in named_arguments(self._teacher.model) if name not in students]

    def model_arguments(self, batch: Batch) -> dict[str, Any]:
        """The batch without what only the loss and the teacher need."""
        unwanted = self._teachers_own_columns()
        return {name: value for name, value in without_columns(batch).items() if name not in unwanted}

    # The loss

    def has_own_loss(self, batch: Batch) -> bool:
        """Whether the user has asked for anything that only xentw's loss can do."""
        return self._has_options or bool(columns_of(batch))

    def leaves_loss_to_base(self, batch: Batch) -> bool:
        """Whether the loss is not ours to compute: the user's function, or a task such as regression."""
        if self.compute_loss_func is None:
            return not self.has_own_loss(batch) and not are_classes(batch.get("labels"))
        for column in columns_of(batch):
            raise ValueError(f"a {column} column cannot go with compute_loss_func, which would not see it")
        return True

    def loss_objective(self) -> Objective:
        return replace(self._objective, loss=self.loss)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        if self.leaves_loss_to_base(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._evaluation is not None:
            step = self._evaluated(self._evaluation, model, inputs, return_outputs)
            loss = step.loss
        elif self._training is not None and self.model.training:
            step = self._trained(self._training, model, inputs, return_outputs)
            loss = step.loss * self.accumulation_divisor(num_items_in_batch)
        else:  # The user's own call
            divisor = None if num_items_in_batch is None else fixed_divisor(num_items_in_batch)
            step = self.run_batch(model, inputs, divisor=divisor, wanted=Wanted(), keep_logits=return_outputs)
            self._faults.raise_if_any()
            loss = step.loss
        return (loss, step.output) if return_outputs else loss

    def run_batch(
        self, model: nn.Module, batch: Batch, *, divisor: Divisor | None, wanted: Wanted, keep_logits: bool
    ) -> Step:
        """Run one batch. With `divisor`, its loss is scaled for the ranks' gradients to be averaged."""
        step = run_step(
            model,
            batch,
            self.loss_objective(),
            divisor=divisor,
            teacher=self._teacher,
            wanted=wanted,
            faults=self._faults,
            keep_logits=keep_logits,
        )
        if divisor is None:
            return step
        return replace(step, loss=step.loss * self.accelerator.num_processes)

    # Training

    def train(self, *arguments: Any, **options: Any) -> TrainOutput:
        self._leave_evaluation_wrapping()
        metric = self.args.metric_for_best_model
        self._training = _Training(totals=Totals(self.args.device))
        try:
            output = super().train(*arguments, **options)
        finally:
            self._training = None
            self.args.metric_for_best_model = metric  # The arguments are the user's, who may use them again.
        self._faults.raise_if_any()
        return output

    def _leave_evaluation_wrapping(self) -> None:
        """After an evaluation accelerate takes the model for prepared, and would train it outside DDP."""
        is_replicated = self.accelerator.distributed_type.name.startswith("MULTI_")
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if is_replicated and not is_wrapped and not getattr(self, "is_distributed_loading_by_transformers", False):
            self.model_wrapped = self.model
            self.forget_preparation(self.model)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        batches, num_items_in_batch = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._training is not None:
            self._training.updates_begun += 1
            self._training.divisor = self._update_divisor(batches, device)
        return batches, num_items_in_batch

    def _update_divisor(self, batches: list[Batch], device: torch.device) -> Divisor | None:
        is_alone = len(batches) * self.accelerator.num_processes <= 1
        if is_alone or any(self.leaves_loss_to_base(batch) for batch in batches):
            return None
        parts = [self._batch_divisor(batch) for batch in batches]
        local = torch.stack([torch.stack([part.with_first, part.without_first]).to(device) for part in parts]).sum(0)
        with_first, without_first = self.accelerator.reduce(local, "sum")
        return Divisor(with_first=with_first, without_first=without_first)

    def _batch_divisor(self, batch: Batch) -> Divisor:
        return batch_divisor(self.loss, self._objective.normalize_by, batch, void_labels(self.model))

    def _trained(self, training: _Training, model: nn.Module, batch: Batch, keep_logits: bool) -> Step:
        wanted = Wanted(prediction=True, entropy=self.logs_entropy, plan=not self._has_logged_plan)
        step = self.run_batch(model, batch, divisor=training.divisor, wanted=wanted, keep_logits=keep_logits)
        if step.term is None:
            return step
        if step.term.plan is not None:
            logger.info("%s: the loss runs %s", type(unwrapped(model)).__name__, step.term.plan)
            self._has_logged_plan = True
        if training.divisor is not None:
            self._check_count(batch, step.term)
        if training.updates_begun <= 1:  # Later ones are read with the log.
            self._faults.raise_if_any()
        training.totals.add_update_part(step.term)
        return step

    def _check_count(self, batch: Batch, term: Term) -> None:
        scored = term.weight.sum()
        counted = self._batch_divisor(batch).chosen(term.holds_first).to(scored)
        self._faults.note(
            ~torch.isclose(scored, counted, rtol=1e-5, atol=0, equal_nan=True),
            "the model scores other labels than the batch has, so the mean over batches would be wrong: "
            "label the positions that it skips -100, or give the loss its ignore_index",
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._training is not None and is_training_log(logs):
            self._faults.raise_if_any()
            for name, mean in self._training.totals.means(self.accelerator).items():
                logs.setdefault(name, mean)
            self._training.totals = Totals(self.args.device)
        super().log(logs, start_time)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        evaluation = _Evaluation(totals=Totals(self.args.device))
        averages_tokens = self.args.average_tokens_across_devices
        self._evaluation = evaluation
        # Ranks with different numbers of batches cannot wait for each other at each one.
        self.args.average_tokens_across_devices = averages_tokens and not self._is_uneven()
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._evaluation = None
            self.args.average_tokens_across_devices = averages_tokens
        self._faults.raise_if_any()
        means = evaluation.totals.means(self.accelerator)
        if means:
            self.add_metrics(output.metrics, means, metric_key_prefix)
        if means and metric_key_prefix == "eval" and self._training is not None:
            self._choose_best_metric()
        return output

    def add_metrics(self, metrics: dict[str, float], means: dict[str, float], prefix: str) -> None:
        """Put the data set's means among the metrics. One of the user's with the same name is kept."""
        for name, mean in means.items():
            key = f"{prefix}_{name}"
            if name == "loss":
                metrics[key] = mean
            elif key not in metrics:
                metrics[key] = mean
                self._added_metrics.add(key)
        if "loss" in means and math.isnan(means["token_accuracy"]):
            logger.warning("%s_loss is NaN, since every label of the data set is ignored (-100)", prefix)

    def _choose_best_metric(self) -> None:
        """The loss holds smoothing, weights or a divergence, so its least is not the least perplexity."""
        if head_of(self.model) is not None and may_choose_by_nll(self.args, self.state):
            self.args.metric_for_best_model = "nll_loss"
            logger.info(
                "the best checkpoint is chosen by eval_nll_loss; metric_for_best_model='eval_loss' changes that"
            )

    def _is_uneven(self) -> bool:
        return self.accelerator.num_processes > 1 and not self.accelerator.even_batches

    def _evaluated(self, evaluation: _Evaluation, model: nn.Module, batch: Batch, return_outputs: bool) -> Step:
        wanted = Wanted(prediction=True, entropy=self.logs_entropy, position_losses=True)
        keep_logits = return_outputs and evaluation.wants_logits
        step = self.run_batch(model, batch, divisor=None, wanted=wanted, keep_logits=keep_logits)
        if step.term is not None:
            evaluation.terms.append(step.term)
        return step

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Prediction:
        batch = dict(inputs)
        label_counts = batch.pop(LABEL_COUNTS, None)
        if batch.get("labels") is None:
            batch = self.model_arguments(batch)
        evaluation = self._evaluation
        if evaluation is None:
            return self.predict_batch(model, batch, prediction_loss_only, *arguments, **options)

        evaluation.wants_logits = not prediction_loss_only
        loss, logits, labels = self.predict_batch(model, batch, prediction_loss_only, *arguments, **options)
        terms, evaluation.terms = evaluation.terms, []
        if terms and loss is not None:
            term, *_later = terms
            counted = labels_that_count(
                self.accelerator, inputs["labels"], label_counts, ranks_with_one_batch=self.get_tp_size()
            )
            evaluation.totals.add_evaluated(term, loss.detach(), counted_positions(term.origin, counted))
            if prediction_loss_only and self._is_uneven():
                loss = None  # transformers would gather it.
        return loss, logits, labels

    def predict_batch(
        self, model: nn.Module, batch: Batch, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Prediction:
        """The base class's `prediction_step`."""
        return super().prediction_step(model, batch, prediction_loss_only, *arguments, **options)

    def hyperparameter_search(
        self,
        hp_space: Callable[[Any], dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        *arguments: Any,
        **options: Any,
    ) -> BestRun | list[BestRun]:
        def default_objective(metrics: dict[str, float]) -> float:
            # transformers adds up whatever is evaluated beside the loss, and takes it for the user's metrics.
            return default_compute_objective({key: metrics[key] for key in metrics if key not in self._added_metrics})

        return super().hyperparameter_search(hp_space, compute_objective or default_objective, *arguments, **options)


def is_training_log(logs: dict[str, float]) -> bool:
    """Whether this is the log of a logging step, which every rank writes at once."""
    return "loss" in logs and "learning_rate" in logs
