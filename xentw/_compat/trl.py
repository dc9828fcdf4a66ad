"""The private parts of TRL's `SFTTrainer`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias
from unittest import mock

import trl
from datasets import Dataset, IterableDataset
from trl.trainer import sft_trainer

from xentw._compat.transformers import TrainerHooks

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
        formatters = iter([formatting_func])  # Only the first pass tokenises, and TRL warns if a later one gets it.

        def prepare(examples: Examples, args: trl.SFTConfig, packing: bool) -> Examples:
            return prepare_dataset(examples, processing_class, args, packing, next(formatters, None), dataset_name)

        return self.prepared(dataset, args, packing, prepare)

    def _send_telemetry(self) -> None:
        """Send nothing. TRL would report each new trainer to the hub."""


@contextmanager
def admitting_adapters_on_the_head() -> Iterator[None]:
    """Make `SFTTrainer.__init__` accept an adapter on the head. It refuses one, since its own loss would skip it."""
    with mock.patch.object(sft_trainer, "BaseTunerLayer", type("NoLayer", (), {}), create=True):
        yield
