"""Training: the mean over all batches and ranks of an update, and the log."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer_utils import TrainOutput

from xentw.transformers.base import LossTrainer
from xentw.transformers.batches import POSITION_WEIGHT, TEACHER_CLASSES, Batch, Divisor, batch_divisor
from xentw.transformers.collating import ColumnCollator
from xentw.transformers.labels import are_classes
from xentw.transformers.log import LogSums
from xentw.transformers.models import void_labels
from xentw.transformers.step import BatchResult


class TrainingLoop(LossTrainer):
    """What a trainer does during `train`."""

    model_wrapped: nn.Module
    _trained_sums: LogSums | None = None  # since the last log, during `train`
    _updates_begun = 0  # by this call of `train`
    _divisor: Divisor | None = None  # of the update that is under way
    _has_logged_plan = False

    def train(self, *arguments: Any, **options: Any) -> TrainOutput:
        self._check_data()
        self._leave_evaluation_wrapping()
        self._trained_sums = LogSums(self.args.device)
        self._updates_begun = 0
        try:
            output = super().train(*arguments, **options)
        finally:
            self._trained_sums = None
        self._faults.raise_if_any()
        return output

    def _check_data(self) -> None:
        collator = ColumnCollator(collate=self.data_collator, check_saved=self._check_saved)
        collator.check_in_advance(self.train_dataset)
        if self.args.eval_strategy != "no":
            evaluated = self.eval_dataset
            for dataset in evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]:
                collator.check_in_advance(dataset)

    def _leave_evaluation_wrapping(self) -> None:
        """Undo an evaluation's preparation of the model, after which accelerate would train it outside DDP."""
        is_replicated = self.accelerator.distributed_type.name.startswith("MULTI_")
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if is_replicated and not is_wrapped and not getattr(self, "is_distributed_loading_by_transformers", False):
            self.model_wrapped = self.model
            self.forget_preparation(self.model)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        batches, num_items_in_batch = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._trained_sums is not None and batches:
            self._updates_begun += 1
            if self._updates_begun == 1:
                self._has_plain_loss = None  # The ranks decide it together.
                self._check_best_metric()
                self._check_columns_arrive(batches[0])
            self._check_weights_count(batches[0])
            self._divisor = self._update_divisor(batches, device)
        return batches, num_items_in_batch

    def _check_best_metric(self) -> None:
        """Raise if a resumed run would compare `eval_loss` with a best score that is an `eval_nll_loss`."""
        if self.args.metric_for_best_model not in ("loss", "eval_loss") or self.state.best_metric is None:
            return
        best = self.state.best_metric
        losses = [entry["eval_loss"] for entry in self.state.log_history if entry.get("eval_nll_loss") == best]
        if losses and not any(math.isclose(loss, best, rel_tol=1e-4) for loss in losses):
            raise ValueError('this run chose its best checkpoint by nll_loss: set metric_for_best_model="nll_loss"')

    def _check_columns_arrive(self, batch: Batch) -> None:
        """Raise if a column was dropped on its way, as by the data set's transform or the user's own data loader."""
        for name in getattr(self.train_dataset, "column_names", None) or []:
            if name in (POSITION_WEIGHT, TEACHER_CLASSES) and name not in batch:
                raise ValueError(
                    f"the data set has the column {name}, but its batches do not: let the data set's format or "
                    "transform, and your own data loader, pass it on; or remove it"
                )

    def _check_weights_count(self, batch: Batch) -> None:
        """Raise if every update has one weight, by which its loss would be both multiplied and divided."""
        ranks = self.accelerator.num_processes // self.get_tp_size()
        examples = self.args.train_batch_size * self.args.gradient_accumulation_steps * ranks
        if examples > 1 or self._settings.normalize_by != "weights" or not are_classes(batch.get("labels")):
            return
        has_one_label = batch["labels"].numel() == 1
        has_one_weight = batch.get(POSITION_WEIGHT) is not None and torch.as_tensor(batch[POSITION_WEIGHT]).numel() == 1
        if has_one_weight or (has_one_label and self.loss.weight is not None):
            raise ValueError(
                "an update has one example, so the mean would divide its weight out again: "
                'pass normalize_by="tokens", or train on more examples an update'
            )

    def _update_divisor(self, batches: list[Batch], device: torch.device) -> Divisor | None:
        is_alone = len(batches) * self.accelerator.num_processes <= 1
        if is_alone or self.obstacle() is not None or not all(are_classes(batch.get("labels")) for batch in batches):
            return None
        parts = [self._batch_divisor(batch) for batch in batches]
        local = torch.stack([torch.stack([part.with_first, part.without_first]).to(device) for part in parts]).sum(0)
        with_first, without_first = self.accelerator.reduce(local, "sum")
        return Divisor(with_first=with_first, without_first=without_first)

    def _batch_divisor(self, batch: Batch) -> Divisor:
        return batch_divisor(self.loss, self._settings.normalize_by, batch, void_labels(self.model))

    def training_step(self, model: nn.Module, inputs: Batch, *arguments: Any, **options: Any) -> Tensor:
        asked_for, batches_run = self.options_in(inputs), self._batches_run
        loss = super().training_step(model, inputs, *arguments, **options)
        if asked_for and self._batches_run == batches_run:
            raise ValueError(
                f"{type(self).__name__}.compute_loss does not call super().compute_loss, so {asked_for[0]} would be "
                "lost: call it, or build on transformers' own trainer and use model_loss"
            )
        return loss

    def batch_result(
        self, model: nn.Module, batch: Batch, keep_logits: bool, count: Tensor | int | None
    ) -> BatchResult:
        if self._trained_sums is None or not self.model.training:
            return super().batch_result(model, batch, keep_logits, count)
        wanted = self.logged_values if self._has_logged_plan else (*self.logged_values, "plan")
        self._has_logged_plan = True
        result = self.run_batch(model, batch, divisor=self._divisor, wanted=wanted, keep_logits=keep_logits)
        result.loss = result.loss * self.accumulation_divisor(count)
        if result.scored is None:
            return result
        if self._divisor is not None:
            scored = result.scored.weight.sum()
            counted = self._batch_divisor(batch).chosen(result.scored.holds_first).to(scored)
            self._faults.note(
                ~torch.isclose(scored, counted, rtol=1e-5, atol=0, equal_nan=True),
                "the model scores other labels than the batch has, so the mean over batches would be wrong: "
                "label the positions that it skips -100, or give the loss its ignore_index",
            )
        if self._updates_begun <= 1:  # Later ones are read with the log.
            self._faults.raise_if_any()
        self._trained_sums.add_update_part(result.scored, result.share)
        return result

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._trained_sums is not None and is_training_log(logs):
            self._faults.raise_if_any()
            for name, mean in self._trained_sums.means(self.accelerator).items():
                logs.setdefault(name, mean)
            self._trained_sums = LogSums(self.args.device)
        super().log(logs, start_time)


def is_training_log(logs: dict[str, float]) -> bool:
    """Whether this is the log of a logging step, which every rank writes at once."""
    return "loss" in logs and "learning_rate" in logs
