"""Repairs of tasks, datasets and batching."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np

from xentw.repairs.patching import Call, Patch, Patches, around, repair, swapped


@repair("fairseq.data.data_utils")
def last_batch(data_utils: Any) -> Patches:
    """Keep the last batch when its size is not a multiple of `--required-batch-size-multiple`.

    Some fairseq versions drop it without a word, so that `fairseq-generate` scores only part of the test set.
    """

    def keep_last(call: Call, indices: Any) -> Any:
        ordered = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, dtype=np.int64)
        batches = call(indices=ordered)
        dropped = ordered[sum(map(len, batches)) :]  # Batches are consecutive runs of the indices.
        if len(dropped):
            last_batch.announce("the last, smaller batch is kept")
            return [*batches, dropped]
        return batches

    try:
        probe = data_utils.batch_by_size(np.arange(3), lambda _: 1, max_sentences=2, required_batch_size_multiple=2)
    except ImportError:  # A checkout without its compiled parts makes no batches at all.
        return
    if sum(map(len, probe)) != 3:
        yield around(data_utils, "batch_by_size", keep_last)


@repair("fairseq.tasks.fairseq_task")
def resume_batches(tasks: Any) -> Patches:
    """Give a resumed run the batches of the unbroken one.

    Some fairseq versions group sentences into batches with a seed that depends on the epoch in which the process
    started, and keep those batches for all later epochs.
    """

    def as_in_the_first_epoch(
        call: Call, self: Any, dataset: Any, epoch: int, disable_iterator_cache: bool, update_epoch_batch_itr: bool
    ) -> Any:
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


class _OldNumpy:
    compat = SimpleNamespace(long=int)

    @staticmethod
    def percentile(*args: Any, interpolation: str = "linear", **kwargs: Any) -> Any:
        return np.percentile(*args, **{"method": interpolation, **kwargs})

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@repair("fairseq.data")
def old_numpy(data: Any) -> Patches:
    """Supply the NumPy spellings that `--num-batch-buckets` needs: `np.compat.long` and `percentile(interpolation=)`.

    Only the fairseq modules that use them see the difference. NumPy itself is left as it is.
    """
    if not (hasattr(np, "compat") and "interpolation" in inspect.signature(np.percentile).parameters):
        for module in (data.data_utils, data.language_pair_dataset, data.token_block_dataset):
            yield Patch(module, "np", _OldNumpy())


@repair("fairseq.tasks.translation")
def upsample_primary(module: Any) -> Patches:
    """Read `train` once beside `train1`, where the default `--upsample-primary` would repeat it -1 times."""

    def once(call: Call, self: Any) -> None:
        call()
        if getattr(self.cfg, "upsample_primary", None) == -1:
            self.cfg.upsample_primary = 1

    yield around(module.TranslationTask, "__init__", once)


@repair("fairseq.tasks.translation_from_pretrained_bart")
def mbart_task(module: Any) -> Patches:
    """Give mBART's task the `args` that it reads, which its parent class calls `cfg`."""

    def keep_args(call: Call, self: Any) -> None:
        call()
        if not hasattr(self, "args"):
            self.args = self.cfg

    yield around(module.TranslationFromPretrainedBARTTask, "__init__", keep_args)


@repair("fairseq.tasks.denoising")
def denoising_flags(module: Any) -> Patches:
    """Let the denoising tasks declare `--max-source-positions` after the model has."""

    def override_the_models(call: Call, parser: Any) -> None:
        with swapped(getattr(parser, "_optionals", parser), "conflict_handler", "resolve"):
            call()

    if "add_args" in vars(module.DenoisingTask):
        yield around(module.DenoisingTask, "add_args", override_the_models)
