"""transformers' trainers, with a weighted mean over the whole accumulated batch of all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from xentw import CrossEntropyLoss
from xentw.engine.options import Divergence
from xentw.transformers.labels import are_classes
from xentw.transformers.step import Step, check_labels, check_loss, run_step
from xentw.transformers.teacher import Teacher
from xentw.transformers.weighting import COLUMN, WeightCollator, label_weights, position_weights


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with `loss` in the place of the model's cross entropy.

    Without `loss` it is a `CrossEntropyLoss` with the arguments' `label_smoothing_factor`. `teacher` and the
    arguments after it are those of `model_loss`.
    """

    model_wrapped: nn.Module
    data_collator: Any

    def __init__(
        self,
        *arguments: Any,
        loss: CrossEntropyLoss | None = None,
        teacher: nn.Module | None = None,
        distillation_alpha: float = 0.5,
        distillation_divergence: Divergence = "forward_kl",
        distillation_temperature: float = 1.0,
        **options: Any,
    ) -> None:
        if loss is not None:
            check_loss(loss)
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
        self._teacher = None
        if teacher is not None:
            settings = distillation_alpha, distillation_divergence, distillation_temperature
            self._teacher = Teacher(teacher, *settings, autocast=self.accelerator.autocast)
            if all(parameter.is_cpu for parameter in teacher.parameters()):  # Otherwise its owner has placed it.
                teacher.to(self.args.device)
        self._example_sums: list[Tensor] | None = None  # while evaluating: each example's loss and weight
        self._predicting = self._loss_only = False

    def train(self, *arguments: Any, **options: Any) -> Any:
        # After an evaluation accelerate takes the model for prepared, and would train it outside DDP, unsynchronised.
        replicated = self.accelerator.distributed_type.name.startswith("MULTI_")
        wrapped = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if replicated and not wrapped and not getattr(self, "is_distributed_loading_by_transformers", False):
            self.model_wrapped = self.model
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)._is_accelerate_prepared = False
        return super().train(*arguments, **options)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        is_stocks = self._is_stocks(inputs)
        self.loss_is_scaled_for_ga = None if is_stocks else True
        if is_stocks:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        denominators = None if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).flatten().expand(2)
        step = run_step(
            model,
            inputs,
            self.loss,
            denominators,
            self._teacher,
            by_position=self._example_sums is not None,
            keep_logits=return_outputs and not self._loss_only,
        )
        loss = step.loss
        if denominators is not None:
            self._check_count(inputs, step)
            loss = loss * self.accelerator.num_processes  # The ranks' gradients are averaged.
        if self._example_sums is not None:
            sums = _sum_by_example(step, inputs["labels"]).to(self.args.device)
            self._example_sums.append(self.accelerator.gather_for_metrics(sums))  # drops what evens out the ranks
        return (loss, step.output) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        sums: list[Tensor] = []
        self._example_sums = sums
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._example_sums = None
        if sums:
            total, weight = torch.cat(sums).cpu().double().sum(0).tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = total / weight if weight else 0.0
        return output

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **options: Any) -> Any:
        if inputs.get("labels") is None:
            inputs = _without_weights(inputs)
        self._predicting, self._loss_only = True, prediction_loss_only
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, *rest, **options)
        finally:
            self._predicting = self._loss_only = False

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | None:
        """Both of `_count`'s sums, over the step's batches and the ranks. The model's forward shows which applies."""
        if not batch_samples or self._is_stocks(batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        if self._predicting or len(batch_samples) * self.accelerator.num_processes == 1:
            return None
        counts = torch.stack([self._count(batch).to(device) for batch in batch_samples]).sum(0, keepdim=True)
        return self.accelerator.gather(counts).sum(0)

    def _is_stocks(self, batch: Mapping[str, Any]) -> bool:
        """Whether the loss is not ours to compute: the user's function, or a task such as regression."""
        if self.compute_loss_func is None:
            return not (self._has_options or COLUMN in batch or are_classes(batch.get("labels")))
        if COLUMN in batch:
            raise ValueError(f"a {COLUMN} column cannot go with compute_loss_func, which would not see it")
        return True

    def _count(self, batch: Mapping[str, Any]) -> Tensor:
        """The weight of the batch's labels, with and without the first of each row."""
        check_labels(batch)
        labels, position_weight = batch["labels"], position_weights(batch)
        weights = label_weights(self.loss, labels, position_weight)
        later = weights[..., 1:]
        if batch.get("shift_labels") is not None:
            shifted_weight = None if position_weight is None else position_weight.roll(-1, -1)
            later = label_weights(self.loss, batch["shift_labels"], shifted_weight)
        return torch.stack([weights.sum(), later.sum()])

    def _check_count(self, batch: Mapping[str, Any], step: Step) -> None:
        scored = step.term.weight.sum()
        with_first, without = self._count(batch).to(scored)
        counted = torch.where(step.term.holds_first, with_first, without)
        if not torch.isclose(scored, counted, rtol=1e-5, atol=0, equal_nan=True):
            raise ValueError(
                f"the model scores labels that weigh {scored:g}, but the batch's weigh {counted:g}, so the mean over "
                "batches would be wrong: label the positions that it skips -100, or give the loss its ignore_index"
            )

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if COLUMN not in self._signature_columns:
            self._signature_columns.append(COLUMN)

    def _get_dataloader(self, *arguments: Any, **options: Any) -> Any:
        collator = self.data_collator  # Saving looks for its tokenizer, so it is wrapped for the loader alone.
        self.data_collator = WeightCollator(collator)
        try:
            return super()._get_dataloader(*arguments, **options)
        finally:
            self.data_collator = collator


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the arguments that `xentw.transformers.Trainer` adds."""

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **options: Any) -> Any:
        if prediction_loss_only or not self.args.predict_with_generate:
            return super().prediction_step(model, inputs, prediction_loss_only, *rest, **options)

        # Stock generates with self.model, and calls this argument for the loss alone, going round compute_loss.
        def with_our_loss(**_: Any) -> dict[str, Tensor]:
            return {"loss": self.compute_loss(model, self._prepare_inputs(inputs))}

        return super().prediction_step(with_our_loss, _without_weights(inputs), False, *rest, **options)


def _without_weights(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key != COLUMN}


def _sum_by_example(step: Step, labels: Tensor) -> Tensor:
    """Examples x 2: loss and weight. What the model adds to the cross entropy is spread by weight."""
    term = step.term
    assert term.losses is not None
    added = torch.where(step.loss == term.mean, 0, step.loss.detach() - term.mean)  # not inf - inf
    positions = torch.stack([term.losses + added * term.weight, term.weight], 1).float()
    example = term.origin.clamp(min=0) // max(1, labels[0].numel())
    return positions.new_zeros(len(labels), 2).index_add_(0, example, positions)
