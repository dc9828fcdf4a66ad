"""The private parts of TRL's `SFTTrainer`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import trl
from datasets import Dataset, IterableDataset

from xentw._compat.transformers_trainer import TrainerHooks

Examples: TypeAlias = Dataset | IterableDataset
Preparation = Callable[[Examples, trl.SFTConfig, bool], Examples]  # takes the examples, the arguments and `packing`


class SFTHooks(TrainerHooks, trl.SFTTrainer):
    """Gives a name to the private method that tokenises, truncates and packs a data set."""

    private_methods = (*TrainerHooks.private_methods, "_prepare_dataset")

    def prepared(self, examples: Examples, args: trl.SFTConfig, packing: bool, prepare: Preparation) -> Examples:
        """The data set to train or evaluate on. `prepare` is TRL's own way to make it."""
        raise NotImplementedError

    def _prepare_dataset(
        self,
        dataset: Examples,
        processing_class: Any,
        args: trl.SFTConfig,
        packing: bool,
        formatting_func: Callable[[dict[str, Any]], str] | None,
        dataset_name: str,
    ) -> Examples:
        prepare_dataset = super()._prepare_dataset

        def prepare(examples: Examples, args: trl.SFTConfig, packing: bool) -> Examples:
            formatting = formatting_func if examples is dataset else None  # TRL warns if it is given for tokens.
            return prepare_dataset(examples, processing_class, args, packing, formatting, dataset_name)

        return self.prepared(dataset, args, packing, prepare)
