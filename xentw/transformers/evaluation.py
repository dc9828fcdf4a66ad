"""Evaluation: the mean over a data set, without the examples that only fill up the ranks' last batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import BestRun, EvalLoopOutput, default_compute_objective

from xentw._compat.transformers import Collator
from xentw.transformers.base import LossTrainer
from xentw.transformers.batches import Batch
from xentw.transformers.collating import are_joined, label_shape
from xentw.transformers.head import logger
from xentw.transformers.log import LogSums
from xentw.transformers.scoring import ScoredLabels
from xentw.transformers.step import BatchResult

Prediction = tuple[Tensor | None, Any, Any]  # transformers' loss, logits and labels, of which the last two may nest
_IS_FILLER = "is_filler_example"  # in a streamed example that fills up the last batches
_FILLERS = "filler_examples"  # in a batch that ends with such examples: how many
_LABEL_COUNTS = "labels_in_each_example"  # in a batch whose examples are joined into one row


class EvaluationLoop(LossTrainer):
    """What a trainer does during `evaluate` and `predict`."""

    _evaluated_sums: LogSums | None = None  # during a pass over a data set
    _scored: ScoredLabels | None = None  # of the batch that is under way
    _wants_logits = True
    _is_uneven = False  # whether the ranks may have different numbers of batches
    _added_metrics: frozenset[str] = frozenset()

    def extra_columns(self) -> list[str]:
        return [*super().extra_columns(), _IS_FILLER]

    def loader_collator(self, collator: Collator, *, is_training: bool) -> Collator:
        collate = super().loader_collator(collator, is_training=is_training)
        return collate if is_training or self.accelerator.num_processes == 1 else _CountingCollator(collate)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        examples = getattr(dataloader, "dataset", None)
        if isinstance(examples, IterableDatasetShard):
            _mark_fillers(examples, getattr(dataloader, "collate_fn", None))
            is_even = True
        else:  # accelerate gives each rank its own files of a stream, if it has enough of them.
            is_split = isinstance(dataloader, DataLoaderShard) and isinstance(examples, IterableDataset)
            is_even = self.accelerator.even_batches and not is_split
        self._is_uneven = self.accelerator.num_processes > 1 and not is_even
        self._evaluated_sums = sums = LogSums(self.args.device)
        averages_tokens = self.args.average_tokens_across_devices
        # Ranks with different numbers of batches cannot wait for each other at each one.
        self.args.average_tokens_across_devices = averages_tokens and not self._is_uneven
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._evaluated_sums = None
            self.args.average_tokens_across_devices = averages_tokens
        self._faults.raise_if_any()
        means = sums.means(self.accelerator)
        if means:
            self.add_metrics(output.metrics, means, metric_key_prefix)
        return output

    def add_metrics(self, metrics: dict[str, float], means: dict[str, float], prefix: str) -> None:
        """Put the data set's means among the metrics. One of the user's with the same name is kept."""
        for name, mean in means.items():
            key = f"{prefix}_{name}"
            if name == "loss":
                metrics[key] = mean
            elif key not in metrics:
                metrics[key] = mean
                self._added_metrics |= {key}
        if "loss" in means and math.isnan(means["token_accuracy"]):
            logger.warning("%s_loss is NaN, since every label of the data set is ignored (-100)", prefix)

    def batch_result(
        self, model: nn.Module, batch: Batch, keep_logits: bool, count: Tensor | int | None
    ) -> BatchResult:
        if self._evaluated_sums is None:
            return super().batch_result(model, batch, keep_logits, count)
        wanted = (*self.logged_values, "loss")
        keep_logits = keep_logits and self._wants_logits
        result = self.run_batch(model, batch, divisor=None, wanted=wanted, keep_logits=keep_logits)
        self._scored = self._scored or result.scored  # A subclass's `compute_loss` may run further batches.
        return result

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Prediction:
        batch = {name: value for name, value in inputs.items() if name not in (_FILLERS, _LABEL_COUNTS)}
        if batch.get("labels") is None:
            batch = self.model_arguments(batch)
        self._wants_logits = not prediction_loss_only
        loss, logits, labels = self.predict_batch(model, batch, prediction_loss_only, *arguments, **options)
        scored, self._scored = self._scored, None
        if self._evaluated_sums is not None and scored is not None and loss is not None:
            # A position whose label the model made up goes with the batch's first example.
            counts = scored.origin.clamp(min=0) < self._real_labels(inputs)
            self._evaluated_sums.add_evaluated(scored, loss.detach(), counts)
            if prediction_loss_only and self._is_uneven:
                loss = None  # transformers would gather it.
        return loss, logits, labels

    def predict_batch(
        self, model: Callable[..., Any], batch: Batch, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Prediction:
        """The base class's `prediction_step`."""
        return super().prediction_step(model, batch, prediction_loss_only, *arguments, **options)

    def _real_labels(self, batch: Batch) -> int:
        """How many of the batch's flattened labels, from the first on, belong to examples that are no fillers."""
        labels, label_counts = batch["labels"], batch.get(_LABEL_COUNTS)
        examples = len(labels if label_counts is None else label_counts)
        real = examples - batch.get(_FILLERS, 0)
        state = self.accelerator.gradient_state
        if (
            self.accelerator.num_processes > 1
            and not self._is_uneven
            and state.end_of_dataloader
            and state.remainder > 0
        ):
            on_earlier_ranks = examples * (self.accelerator.process_index // self.get_tp_size())
            real = max(0, state.remainder - on_earlier_ranks)
        if real >= examples:
            return labels.numel()
        return labels[:real].numel() if label_counts is None else int(label_counts[:real].sum())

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


@dataclass(frozen=True)
class _CountingCollator:
    """Adds to a batch what is needed to find its fillers' labels."""

    collate: Collator

    def __call__(self, examples: list[Any]) -> Any:
        if not all(isinstance(example, Mapping) for example in examples):
            return self.collate(examples)
        fillers = sum(_IS_FILLER in example for example in examples)
        if fillers:
            examples = [{name: row[name] for name in row if name != _IS_FILLER} for row in examples]
        batch = self.collate(examples)
        if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), Tensor):
            return batch
        added: dict[str, Any] = {_FILLERS: fillers} if fillers else {}
        if are_joined(examples, batch["labels"].shape):
            added[_LABEL_COUNTS] = torch.tensor([label_shape(example).numel() for example in examples])
        return {**batch, **added}


def _mark_fillers(shard: IterableDatasetShard, collate: object) -> None:
    """Fill up a stream of unknown length with marked examples, before accelerate does so with unmarked ones."""
    is_ours = isinstance(getattr(collate, "data_collator", collate), _CountingCollator)
    if is_ours and not shard.drop_last and not isinstance(shard.dataset, (Sized, _FilledStream)):
        ranks = 1 if shard.split_batches else shard.num_processes
        shard.dataset = _FilledStream(shard.dataset, shard.batch_size * ranks)


class _FilledStream(IterableDataset):
    """A stream, followed by as many of its first examples as make its length a multiple of `size`."""

    def __init__(self, examples: Iterable[Any], size: int) -> None:
        self.examples = examples
        self.size = size

    def __iter__(self) -> Iterator[Any]:
        first, count = [], 0
        for count, example in enumerate(self.examples, 1):
            if count <= self.size:
                first.append(example)
            yield example
        for example in itertools.islice(itertools.cycle(first), -count % self.size):
            yield {**example, _IS_FILLER: True} if isinstance(example, Mapping) else example
