"""TRL's trainer for supervised fine-tuning, with xentw's loss."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
import trl
from torch import Tensor, nn

from xentw._compat.trl import Examples, Preparation, SFTHooks, admitting_adapters_on_the_head
from xentw.transformers.batches import Batch, Divisor
from xentw.transformers.evaluation import EvaluationLoop
from xentw.transformers.models import ModelOutput, head_of, loss_of, zero_that_depends_on
from xentw.transformers.step import BatchResult
from xentw.transformers.training import TrainingLoop, is_training_log
from xentw.trl.log import BatchNumbers
from xentw.trl.preparing import prepare_with_columns


class SFTTrainer(EvaluationLoop, TrainingLoop, SFTHooks):
    """`trl.SFTTrainer`, with the keywords and the columns that `xentw.transformers.Trainer` adds.

    Without them it has TRL's loss and log, with `nll_loss` and `token_accuracy` added. Under `loss_type="dft"` each
    position's whole loss is multiplied by the probability of its label.

    >>> import datasets, tempfile, transformers, xentw
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> tokenizer = transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0}, merges=[])
    >>> data = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]], "position_weight": [1.0, 0.5]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     arguments = trl.SFTConfig(folder, packing=True, use_cpu=True)
    ...     loss = xentw.CrossEntropyLoss(label_smoothing=0.1)
    ...     trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, loss=loss)
    >>> trainer.train_dataset[0]["position_weight"]
    [1.0, 1.0, 1.0, 0.5, 0.5]
    """

    logged_values = ("token_accuracy", "entropy")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with warnings.catch_warnings(), admitting_adapters_on_the_head():
            # It says that smoothing needs all the logits, which is not so here.
            warnings.filterwarnings("ignore", "`label_smoothing_factor` is deprecated", FutureWarning)
            super().__init__(*arguments, **options)
        self._settings.is_dynamic = self.args.loss_type == "dft"
        if hasattr(head_of(self.model), "base_layer") and self.compute_loss_func is None:
            self._options.append("an adapter on the head")  # TRL's own loss would skip it.
        self._trained_numbers = BatchNumbers(self.args.device)
        self._evaluated_numbers = BatchNumbers(self.args.device)
        self._trained_tokens = torch.zeros((), dtype=torch.int64, device=self.args.device)
        self._averages_tokens = self.args.average_tokens_across_devices  # Evaluation may switch it off for a while.
        self._evaluated_own_loss = False

    def prepared(self, examples: Examples, args: trl.SFTConfig, packing: bool, prepare: Preparation) -> Examples:
        return prepare_with_columns(examples, args, packing, prepare)

    def leaves_loss_to_base(self, model: nn.Module, batch: Batch) -> bool:
        wants_a_mean_a_rank = self.accelerator.num_processes > 1 and not self._averages_tokens
        if wants_a_mean_a_rank and not self.options_in(batch) and not self.args.label_smoothing_factor:
            return True
        return super().leaves_loss_to_base(model, {**batch, "use_cache": False})

    def run_batch(
        self, model: nn.Module, batch: Batch, *, divisor: Divisor | None, wanted: Collection[str], keep_logits: bool
    ) -> BatchResult:
        batch = {**batch, "use_cache": False}
        if self.aux_loss_enabled:
            batch["output_router_logits"] = True
        result = super().run_batch(model, batch, divisor=divisor, wanted=wanted, keep_logits=keep_logits)
        scored = result.scored
        if scored is None:
            return result

        # TRL takes the cross entropy alone from a model, and adds the router's loss with its own coefficient.
        result.loss = scored.mean + zero_that_depends_on(loss_of(result.output)).to(scored.mean.device)
        if result.share is not None:
            result.loss = result.loss * result.share * self.accelerator.num_processes
        aux_loss = self._aux_loss(result.output, result.loss) if self.aux_loss_enabled else None
        if aux_loss is not None:
            batches = 1 if divisor is None else getattr(self, "current_gradient_accumulation_steps", 1)
            result.loss = result.loss + self.router_aux_loss_coef * aux_loss / batches

        if "entropy" in wanted and self.model.training:
            self._trained_numbers.add(scored, aux_loss)
            self._trained_tokens += _token_count(batch)
        elif "entropy" in wanted:
            self._evaluated_numbers.add(scored, aux_loss)
            self._evaluated_own_loss = bool(self.options_in(batch) or self.args.label_smoothing_factor)
        return result

    def _aux_loss(self, output: ModelOutput, like: Tensor) -> Tensor:
        aux_loss = output.get("aux_loss") if isinstance(output, Mapping) else None
        if aux_loss is None:
            raise ValueError("the model returns no aux_loss for its router: set router_aux_loss_coef=0 in SFTConfig")
        return torch.as_tensor(aux_loss).to(like)  # A model without experts returns the number 0.

    def add_metrics(self, metrics: dict[str, float], means: dict[str, float], prefix: str) -> None:
        has_trls_loss = not self._evaluated_own_loss and f"{prefix}_loss" in metrics and not math.isnan(means["loss"])
        if has_trls_loss:  # which is a mean of the batches' means
            means = {name: mean for name, mean in means.items() if name != "loss"}
        super().add_metrics(metrics, means | self._trls_log(self._evaluated_numbers), prefix)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if is_training_log(logs) or "train_loss" in logs:  # The last log of a run has the steps that are left.
            logs.update(self._trls_log(self._trained_numbers))
        super().log(logs, start_time)

    def _trls_log(self, numbers: BatchNumbers) -> dict[str, float]:
        means = numbers.take_means()
        if not means:
            return {}
        tokens = self.accelerator.reduce(self._trained_tokens, "sum").item()
        return means | {"num_tokens": float(tokens // self.get_tp_size())}


def _token_count(batch: Batch) -> Tensor | int:
    """The number of tokens that are no padding. Packed and padding-free batches have no mask."""
    mask = batch.get("attention_mask")
    return batch["labels"].numel() if mask is None else mask.sum()
