"""Run a teacher once over the data, and save its likeliest classes at each target token."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from fairseq.data import FairseqDataset
from fairseq.tasks import FairseqTask
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

import xentw
from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.corpora.settings import settings
from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers.corpora import Corpus, corpora_of, pairs_of, truncation_of
from xentw.criterions.teachers.folder import Recipe, Writer, pair_keys
from xentw.criterions.teachers.inputs import Inputs
from xentw.criterions.teachers.live import LiveTeacher
from xentw.criterions.teachers.packing import MOST_CLASSES, pack

_LARGEST_PART_BYTES = 2**28
_SECONDS_BETWEEN_LINES_OF_A_LOG = 30


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of `xentw teach`, less those of the task."""

    folder: Path
    splits: Sequence[str]
    top_k: int
    temperature: float
    max_tokens: int
    seconds_between_parts: float
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Summary:
    top_k: int
    pairs: int
    tokens: int
    too_long: int  # pairs that were left out
    size: int  # of the folder, in bytes


@dataclass(frozen=True, kw_only=True)
class _Schedule:
    """A corpus's pairs in the order in which they are saved: the longest first, so that memory runs out at once."""

    dataset: FairseqDataset
    indices: NDArray[np.int64]
    widths: NDArray[np.int64]  # of each pair, the longer of its two sides
    target_lengths: NDArray[np.int64]


def save_teacher(teacher: LiveTeacher, task: FairseqTask, job: Job) -> Summary:
    """Write `job.folder`, or finish it if the same job was interrupted. Progress goes to stderr."""
    corpora = [corpus for split in job.splits for corpus in corpora_of(task, split)]
    recipe = _recipe(teacher, task, corpora, job)
    pairs = tokens = too_long = 0
    for corpus in corpora:
        schedule = _schedule(corpus, recipe)
        pairs += len(schedule.indices)
        tokens += int(schedule.target_lengths.sum())
        too_long += len(schedule.dataset) - len(schedule.indices)
    if not pairs:
        raise ValueError(f"the data has no sentence within the teacher's limits on length, {recipe.max_positions}")

    try:
        writer = Writer(job.folder, recipe)
    except ValueError as error:
        raise ValueError(f"-o {job.folder}: {error}") from error
    teacher.place(job.device, job.dtype)
    pad = task.target_dictionary.pad()
    written_at = time.monotonic()
    with _progress_bar(pairs, writer.manifest.pairs) as bar:
        for sample in _batches(corpora, recipe, job.max_tokens, skip=writer.manifest.pairs):
            lengths = (sample["target"] != pad).sum(1).tolist()
            writer.add(pair_keys(sample, pad), lengths, _entries(teacher, sample, recipe, job.device, pad))
            bar.update(len(lengths))
            is_due = time.monotonic() - written_at >= job.seconds_between_parts
            if is_due or writer.waiting_bytes >= _LARGEST_PART_BYTES:
                writer.write_part()
                written_at = time.monotonic()
    writer.finish()
    size = sum(writer.manifest.sizes.values())
    return Summary(top_k=recipe.top_k, pairs=pairs, tokens=tokens, too_long=too_long, size=size)


def _recipe(teacher: LiveTeacher, task: FairseqTask, corpora: Sequence[Corpus], job: Job) -> Recipe:
    class_count = len(task.target_dictionary)
    if class_count > MOST_CLASSES:
        raise ValueError(f"a saved teacher has at most {MOST_CLASSES:,} classes, and this one has {class_count:,}")
    models = sorted(f"{member.digest} {member.distribution}" for member in teacher.members)
    options = settings(task)
    own_limit = (options.max_source_positions, options.max_target_positions)
    return Recipe(
        teacher=hashlib.sha256(" ".join(models).encode()).hexdigest(),
        top_k=min(job.top_k, class_count),
        temperature=job.temperature,
        class_count=class_count,
        dictionaries=dictionary_digests(task),
        inputs=Inputs.of_task(task),
        data=[digest for corpus in corpora for digest in corpus.digests().values()],
        max_positions=[int(each) for each in utils.resolve_max_positions(own_limit, teacher.max_positions)],
        truncated_at=truncation_of(task),
    )


def _schedule(corpus: Corpus, recipe: Recipe) -> _Schedule:
    dataset = corpus.load()
    pairs = pairs_of(dataset)
    if pairs.tgt is None:
        raise ValueError(f"{corpus.folder} has no {corpus.split} targets in {corpus.target}")
    source_lengths = pairs.src_sizes.astype(np.int64)
    target_lengths = pairs.tgt_sizes.astype(np.int64)
    longest_source, longest_target = recipe.max_positions
    indices = np.flatnonzero((source_lengths <= longest_source) & (target_lengths <= longest_target))
    widths = np.maximum(source_lengths, target_lengths)
    indices = indices[np.lexsort((-target_lengths[indices], -widths[indices]))]
    return _Schedule(dataset=dataset, indices=indices, widths=widths[indices], target_lengths=target_lengths[indices])


def _batches(corpora: Sequence[Corpus], recipe: Recipe, max_tokens: int, skip: int) -> Iterator[Sample]:
    """All pairs but the first `skip`. Their order does not depend on `max_tokens`."""
    for corpus in corpora:
        schedule = _schedule(corpus, recipe)
        dataset = schedule.dataset
        start = min(skip, len(schedule.indices))
        skip -= start
        if dataset.supports_prefetch:
            dataset.prefetch(schedule.indices[start:])
        while start < len(schedule.indices):
            stop = start + max(1, max_tokens // int(schedule.widths[start]))
            yield dataset.collater([dataset[index] for index in schedule.indices[start:stop].tolist()])
            start = stop


def _entries(teacher: LiveTeacher, sample: Sample, recipe: Recipe, device: torch.device, pad: int) -> NDArray[np.uint8]:
    sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
    top = xentw.top_k(teacher.run(sample, fuse=True), recipe.top_k, temperature=recipe.temperature)
    kept = sample["target"] != pad
    top = xentw.TopK(top.classes[kept], top.log_probs[kept])
    if top.log_probs.isnan().any():
        raise ValueError("the teacher's scores are NaN: its parameters are not finite, or they overflow under --fp16")
    return pack(top, recipe.class_count)


def _progress_bar(total: int, done: int) -> contextlib.AbstractContextManager[tqdm]:
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES_OF_A_LOG
    return tqdm(total=total, initial=done, desc="teaching", unit=" sentences", mininterval=interval)
