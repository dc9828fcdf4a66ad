"""What the criterion and the trainer ask of a teacher, and the checks that both kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from fairseq import utils
from fairseq.data import FairseqDataset
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from xentw import TopK
from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers.corpora import TRANSLATION_TASKS, corpora_of, pairs_of
from xentw.engine.sources import Ensemble, Source

FACT = "teacher"  # the name of its digest in a student's checkpoint

Limit = int | tuple[int, ...]  # fairseq's `max_positions`: the longest input, or the longest source and target


@dataclass(frozen=True, kw_only=True)
class Student:
    """A training run that is about to make its first update."""

    task: FairseqTask
    model: BaseFairseqModel
    limits: dict[str, Limit | None]  # for each split that the run reads, beyond which it leaves a sentence out


class Teacher(ABC):
    """Not a module, because fairseq would optimise, synchronise and save a submodule of the criterion."""

    digest: str
    is_live: bool  # whether it gives every class's probability, and not a top-k
    has_met_student = False  # whether `check_student` has passed

    @abstractmethod
    def scores(
        self, sample: Sample, model: BaseFairseqModel, *, fuse: bool, masked_only: bool = False
    ) -> Source | Ensemble | TopK | None:
        """The teacher's distribution at each position of `sample["target"]`, on the device of the student, `model`.

        With `fuse`, a model's output projection is left undone where it can be. With `masked_only`, there is one flat
        row for each target that is not padding. None means that this validation must do without the teacher.
        """

    @abstractmethod
    def check_student(self, student: Student) -> None:
        """Raise ValueError if some epoch of the run would have a sentence that this teacher cannot score."""


def count_beyond(limit: Limit | None, student: Student) -> int:
    """How many of the sentences that `student` reads, in all shards, are longer than `limit`."""
    count = 0
    for split, own_limit in student.limits.items():
        both = utils.resolve_max_positions(own_limit, limit)
        if both == own_limit:
            continue
        for dataset in _datasets(student.task, split):
            count += _count_within(own_limit, dataset) - _count_within(both, dataset)
    return count


def check_lengths(name: str, limit: Limit | None, student: Student) -> None:
    """Raise ValueError if `student` reads sentences beyond `limit`, that of the teacher called `name`."""
    count = count_beyond(limit, student)
    if not count:
        return
    remedy = f"a --tokens-per-sample or --max-target-positions of at most {limit}"
    if isinstance(limit, tuple):
        source, target = limit
        remedy = f"--max-source-positions {source} --max-target-positions {target}"
    raise ValueError(f"{name}: {count:,} of the student's sentences are too long for it: give the student {remedy}")


def _datasets(task: FairseqTask, split: str) -> Iterator[FairseqDataset]:
    if not isinstance(task, TRANSLATION_TASKS):
        yield task.dataset(split)
        return
    for corpus in corpora_of(task, split):
        yield pairs_of(corpus.load())


def _count_within(limit: Limit | None, dataset: FairseqDataset) -> int:
    if limit is None:
        return len(dataset)
    kept, _ = dataset.filter_indices_by_size(np.arange(len(dataset)), limit)
    return len(kept)
