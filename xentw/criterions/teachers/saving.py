"""Run a teacher once over the data, and save its likeliest classes at each target token."""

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
from fairseq.tasks.speech_to_text import SpeechToTextTask
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

import xentw
from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.corpora.settings import settings
from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers import speech
from xentw.criterions.teachers.checkpoint import read_teacher
from xentw.criterions.teachers.corpora import Corpus, corpora_of, lengths_of, truncation_of, within
from xentw.criterions.teachers.folder import AUDIO, SRC_TEXT, TOKENS, Recipe, pair_keys, writing
from xentw.criterions.teachers.inputs import TRANSLATION, Inputs
from xentw.criterions.teachers.live import LiveTeacher, checkpoint_paths
from xentw.criterions.teachers.own_task import students_task
from xentw.criterions.teachers.packing import MOST_CLASSES, pack

_LARGEST_PART_BYTES = 2**28
_SECONDS_BETWEEN_LINES_OF_A_LOG = 30


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of `xentw teach`."""

    data: str
    teacher: str
    teacher_data: str | None
    task_flags: Sequence[str]
    splits: Sequence[str]  # the first is training's
    folder: Path
    top_k: int
    temperature: float
    max_tokens: int
    seconds_between_parts: float
    device: torch.device
    dtype: torch.dtype


def save_teacher(job: Job) -> str:
    """Write `job.folder`, or finish it if the same job was interrupted, and say what it holds."""
    first, *_ = checkpoint_paths(job.teacher)
    options = read_teacher(first)["cfg"].task
    student, flags = students_task(options, job.data, job.splits[0], job.task_flags)
    speech.name_utterances(student)
    corpora = [corpus for split in job.splits for corpus in corpora_of(student, split)]

    task = student  # the one under which the teacher runs
    if not isinstance(student, SpeechToTextTask):
        reads = TOKENS
    elif Inputs.of_options(options).kind == TRANSLATION:
        reads = SRC_TEXT
        task = speech.text_task(first, student, job.teacher_data)
        corpora = [speech.transcribed(corpus, task, flags) for corpus in corpora]
    else:
        reads = AUDIO
        speech.check_ids(corpora)
    teacher = LiveTeacher(job.teacher, task, job.teacher_data)

    class_count = len(student.target_dictionary)
    if class_count > MOST_CLASSES:
        raise ValueError(f"a saved teacher has at most {MOST_CLASSES:,} classes, and this one has {class_count:,}")
    models = sorted(f"{member.digest} {member.distribution}" for member in teacher.members)
    own_limit = (settings(task).max_source_positions, settings(task).max_target_positions)
    recipe = Recipe(
        teacher=hashlib.sha256(" ".join(models).encode()).hexdigest(),
        reads=reads,
        top_k=min(job.top_k, class_count),
        temperature=job.temperature,
        class_count=class_count,
        dictionaries=dictionary_digests(student),
        inputs=Inputs.of_task(student),
        data=[digest for corpus in corpora for digest in corpus.digests()],
        max_positions=[int(each) for each in utils.resolve_max_positions(own_limit, teacher.max_positions)],
        truncated_at=truncation_of(student),
    )
    fits = np.concatenate([within(tuple(recipe.max_positions), corpus.load()) for corpus in corpora])
    pairs = int(fits.sum())
    if not pairs:
        raise ValueError(f"the data has no sentence within the teacher's limits on length, {recipe.max_positions}")

    _write(teacher, corpora, pairs, recipe, job, pad=student.target_dictionary.pad())
    size = sum(file.stat().st_size for file in job.folder.iterdir())
    summary = f"Saved the top {recipe.top_k} classes for {pairs:,} sentences, in {size / 1e6:,.1f} MB."
    if pairs < len(fits):
        summary += f"\nLeft out {len(fits) - pairs:,} sentences that are longer than the teacher or the task allows."
    return summary


def _write(teacher: LiveTeacher, corpora: Sequence[Corpus], pairs: int, recipe: Recipe, job: Job, pad: int) -> None:
    """Progress goes to stderr."""
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES_OF_A_LOG
    with (
        writing(job.folder, recipe) as writer,
        tqdm(total=pairs, initial=writer.pairs, desc="teaching", unit=" sentences", mininterval=interval) as bar,
    ):
        teacher.place(job.device, job.dtype)
        written_at = time.monotonic()
        for sample in _batches(corpora, recipe, job.max_tokens, skip=writer.pairs):
            lengths = (sample["target"] != pad).sum(1).tolist()
            writer.add(pair_keys(sample, pad, recipe.reads), lengths, _entries(teacher, sample, recipe, job, pad))
            bar.update(len(lengths))
            is_due = time.monotonic() - written_at >= job.seconds_between_parts
            if is_due or writer.waiting_bytes >= _LARGEST_PART_BYTES:
                writer.write_part()
                written_at = time.monotonic()
        writer.finish()


def _batches(corpora: Sequence[Corpus], recipe: Recipe, max_tokens: int, skip: int) -> Iterator[Sample]:
    """All pairs but the first `skip`. Their order does not depend on `max_tokens`.

    Each corpus begins with its longest pairs, so that a lack of memory shows at once.
    """
    for corpus in corpora:
        dataset: FairseqDataset = corpus.load()
        source_lengths, target_lengths = lengths_of(dataset)
        widths = np.maximum(source_lengths, target_lengths)
        indices = np.flatnonzero(within(tuple(recipe.max_positions), dataset))
        indices = indices[np.lexsort((-target_lengths[indices], -widths[indices]))]
        start = min(skip, len(indices))
        skip -= start
        if dataset.supports_prefetch:
            dataset.prefetch(indices[start:])
        while start < len(indices):
            stop = start + max(1, max_tokens // int(widths[indices[start]]))
            yield dataset.collater([dataset[index] for index in indices[start:stop].tolist()])
            start = stop


def _entries(teacher: LiveTeacher, sample: Sample, recipe: Recipe, job: Job, pad: int) -> NDArray[np.uint8]:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(job.device, job.dtype if tensor.is_floating_point() else tensor.dtype)

    sample = utils.apply_to_sample(place, sample)
    top = xentw.top_k(teacher.run(sample, fuse=True), recipe.top_k, temperature=recipe.temperature)
    kept = sample["target"] != pad
    assert top.log_rest is not None
    if top.log_probs[kept].isnan().any() or top.log_rest[kept].isnan().any():
        raise ValueError("the teacher's scores are NaN: its parameters are not finite, or they overflow under --fp16")
    return pack(top, recipe.class_count)[kept.cpu().numpy()]
