"""What the criterion and the trainer ask of a teacher, live or saved."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from xentw import TopK
from xentw.criterions.model_output.running import Sample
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


def limit_flags(limit: Limit | None) -> str:
    """The flags that keep a student's sentences within `limit`, for a message."""
    if isinstance(limit, tuple):
        source, target = limit
        return f"--max-source-positions {source} --max-target-positions {target}"
    return f"a --tokens-per-sample or --max-target-positions of at most {limit}"
