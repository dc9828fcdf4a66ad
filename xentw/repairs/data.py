"""Repairs of datasets, batching and the tasks that load them."""

import inspect
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from xentw.repairs.patching import Call, Patch, Patches, around, every_run, repair, swapped

if TYPE_CHECKING:
    from fairseq.data import AddTargetDataset, FairseqDataset
    from fairseq.data.iterators import CountingIterator, EpochBatchIterator
    from fairseq.tasks import FairseqTask
    from fairseq.tasks.translation import TranslationTask


@repair("fairseq.data.data_utils", protects=every_run)
def last_batch(data_utils: ModuleType) -> Patches:
    """Keep the last batch when its size is not a multiple of `--required-batch-size-multiple`.

    Some fairseq versions drop it without a word, so that validation and BLEU cover only part of their sentences.
    """

    def keep_last(call: Call, indices: Iterable[int]) -> Sequence[np.ndarray]:
        ordered = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, dtype=np.int64)
        batches = call(indices=ordered)
        dropped = ordered[sum(map(len, batches)) :]  # Batches are consecutive runs of the indices.
        if len(dropped) == 0:
            return batches
        last_batch.announce("the last, smaller batch is kept")
        return [*batches, dropped]

    try:
        probe = data_utils.batch_by_size(np.arange(3), lambda _: 1, max_sentences=2, required_batch_size_multiple=2)
    except ImportError:  # A checkout without its compiled parts makes no batches at all.
        return
    if sum(map(len, probe)) != 3:
        yield around(data_utils, "batch_by_size", keep_last)


@repair("fairseq.tasks.fairseq_task", protects=every_run)
def resume_batches(tasks: ModuleType) -> Patches:
    """Give a resumed run the batches of the unbroken one.

    Some fairseq versions group sentences into batches with a seed that depends on the epoch in which the process
    started, and keep those batches for all later epochs.
    """

    def as_in_the_first_epoch(
        call: Call,
        self: "FairseqTask",
        dataset: "FairseqDataset",
        epoch: int,
        disable_iterator_cache: bool,
        update_epoch_batch_itr: bool,
    ) -> "EpochBatchIterator":
        rebuilt_each_epoch = disable_iterator_cache or update_epoch_batch_itr or not self.can_reuse_epoch_itr(dataset)
        resuming = epoch > 1 and not rebuilt_each_epoch and dataset not in self.dataset_to_epoch_iter
        if not resuming:
            return call()
        resume_batches.announce("a resumed run keeps its batches")
        batches = call(epoch=1)
        batches.epoch = epoch
        dataset.set_epoch(epoch)
        return batches

    if "make_batches" in inspect.unwrap(tasks.FairseqTask.get_batch_iterator).__code__.co_varnames:
        yield around(tasks.FairseqTask, "get_batch_iterator", as_in_the_first_epoch)


@repair("fairseq.data", protects=every_run)
def epoch_noise(data: ModuleType) -> Patches:
    """Draw new masks and other noise in each epoch, also with `--num-workers`.

    fairseq tells its dataset the epoch, but keeps the worker processes of the first one, each with a copy of the
    dataset as it was then. Its cache of the last few items knows no epoch either.
    """
    recent_items = data.LRUCacheDataset.__getitem__

    def changes_with_the_epoch(dataset: "FairseqDataset") -> bool:
        listens = (
            getattr(type(dataset), "set_epoch", data.FairseqDataset.set_epoch) is not data.FairseqDataset.set_epoch
        )
        return listens or getattr(dataset, "supports_prefetch", False)

    def forget_the_last_epoch(call: Call, self: "EpochBatchIterator", set_dataset_epoch: bool) -> "CountingIterator":
        # Validation sets no epoch, so that its masks stay the same.
        if set_dataset_epoch and self.next_epoch_idx != self.epoch and changes_with_the_epoch(self.dataset):
            has_old_workers = self.num_workers > 0 and getattr(self, "dataloader", None) is not None
            if has_old_workers or recent_items.cache_info().currsize > 0:
                epoch_noise.announce("data that is masked or noised gets new noise in each epoch")
                self.dataloader = None
                recent_items.cache_clear()
        return call()

    yield around(data.iterators.EpochBatchIterator, "next_epoch_itr", forget_the_last_epoch)


@repair("fairseq.data")
def wav2vec_targets(data: ModuleType) -> Patches:
    """Pad the decoder's input of `wav2vec_seq2seq` into a tensor, where fairseq leaves a list of sentences."""

    def pad_decoder_input(call: Call, self: "AddTargetDataset") -> dict[str, object]:
        batch = call()
        sentences = batch.get("net_input", {}).get("prev_output_tokens")
        if self.batch_targets and isinstance(sentences, list):
            batch["net_input"]["prev_output_tokens"] = data.data_utils.collate_tokens(sentences, self.pad)
        return batch

    yield around(data.AddTargetDataset, "collater", pad_decoder_input)


class _OldNumpy:
    """NumPy, with two spellings that it has dropped."""

    compat = SimpleNamespace(long=int)

    @staticmethod
    def percentile(*args: Any, interpolation: str = "linear", **kwargs: Any) -> np.ndarray:
        kwargs.setdefault("method", interpolation)
        return np.percentile(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(np, name)


@repair("fairseq.data")
def old_numpy(data: ModuleType) -> Patches:
    """Supply the NumPy spellings that `--num-batch-buckets` needs: `np.compat.long` and `percentile(interpolation=)`.

    Only the fairseq modules that use them see the difference. NumPy itself is left as it is.
    """
    if not (hasattr(np, "compat") and "interpolation" in inspect.signature(np.percentile).parameters):
        for module in (data.data_utils, data.language_pair_dataset, data.token_block_dataset):
            yield Patch(module, "np", _OldNumpy())


@repair("fairseq.tasks.translation")
def upsample_primary(module: ModuleType) -> Patches:
    """Read `train` once beside `train1`, where the default `--upsample-primary` would repeat it -1 times."""

    def once(call: Call, self: "TranslationTask") -> None:
        call()
        if getattr(self.cfg, "upsample_primary", None) == -1:
            self.cfg.upsample_primary = 1

    yield around(module.TranslationTask, "__init__", once)


@repair("fairseq.tasks.translation_from_pretrained_bart")
def mbart_task(module: ModuleType) -> Patches:
    """Give mBART's task the `args` that it reads, which its parent class calls `cfg`."""

    def keep_args(call: Call, self: "TranslationTask") -> None:
        call()
        if not hasattr(self, "args"):
            self.args = self.cfg

    yield around(module.TranslationFromPretrainedBARTTask, "__init__", keep_args)


@repair("fairseq.tasks.denoising")
def denoising_flags(module: ModuleType) -> Patches:
    """Let the denoising tasks declare `--max-source-positions` after the model has."""

    def override_the_models(call: Call, parser: ArgumentParser) -> None:
        options = getattr(parser, "_optionals", parser)  # A parser hands each new flag to this group.
        with swapped(options, "conflict_handler", "resolve"):
            call()

    if "add_args" in vars(module.DenoisingTask):
        yield around(module.DenoisingTask, "add_args", override_the_models)
