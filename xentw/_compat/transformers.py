"""The private parts of transformers' `Trainer`, and those that differ between its versions."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

Collator = Callable[[list[Any]], Any]  # Both the examples and the batch are the user's own.


class TrainerHooks(transformers.Trainer):
    """Gives a name to each private method that xentw's trainers override or call."""

    data_collator: Collator
    private_methods: tuple[str, ...] = ("_set_signature_columns_if_needed", "_get_dataloader", "_prepare_inputs")

    def extra_columns(self) -> list[str]:
        """The data set's columns to keep, though the model does not take them."""
        raise NotImplementedError

    def loader_collator(self, collator: Collator, *, is_training: bool) -> Collator:
        """What the data loaders call in the place of `collator`."""
        raise NotImplementedError

    def check_private_methods(self) -> None:
        """Raise if a private method is gone: its override would never run, and the columns would be lost."""
        others = [cls for cls in type(self).__mro__ if cls.__module__.startswith(("transformers.", "trl."))]
        for name in self.private_methods:
            if not any(name in vars(cls) for cls in others):
                raise RuntimeError(
                    f"this version of transformers or TRL has no {name}, which xentw's trainers need: "
                    "upgrade xentw, or install the versions of its constraints/fork.txt"
                )

    def on_device(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch, on the model's device."""
        return self._prepare_inputs(batch)

    def accumulation_divisor(self, num_items_in_batch: Tensor | int | None) -> int:
        """What `training_step` will divide the result of `compute_loss` by."""
        scaled = None
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):  # from 5.19
            scaled = self.loss_is_scaled_for_ga
        if scaled is None:
            is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            scaled = is_counted or self.compute_loss_func is not None
        return 1 if scaled else self.current_gradient_accumulation_steps

    def forget_preparation(self, model: nn.Module) -> None:
        """Make accelerate prepare the model anew."""
        self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)._is_accelerate_prepared = False

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        missing = [name for name in self.extra_columns() if name not in self._signature_columns]
        self._signature_columns.extend(missing)

    def _get_dataloader(self, *arguments: Any, **options: Any) -> DataLoader:
        collator = self.data_collator  # Saving looks for its tokenizer, so it is replaced for the loader alone.
        self.data_collator = self.loader_collator(collator, is_training=options.get("is_training", False))
        try:
            return super()._get_dataloader(*arguments, **options)
        finally:
            self.data_collator = collator
