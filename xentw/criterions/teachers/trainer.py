"""What a teacher needs of fairseq's trainer: the whole run before it starts, and a place in the data loader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from fairseq import utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.configs import FairseqConfig
from fairseq.trainer import Trainer

from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers.saved import SavedTeacher
from xentw.criterions.teachers.teacher import Limit, Student, Teacher
from xentw.repairs.patching import Call, Patches, around, repair


@dataclass(frozen=True, kw_only=True)
class _Collater:
    """A class, so that it pickles into a data worker."""

    collate: Callable[[Sequence[object]], Sample]
    add_entries: Callable[[Sample], Sample]

    def __call__(self, samples: Sequence[object]) -> Sample:
        return self.add_entries(self.collate(samples))


def _teacher(trainer: Trainer) -> Teacher | None:
    return getattr(trainer.get_criterion(), "xentw_teacher", None)


def _train_batches(call: Call, self: Trainer) -> EpochBatchIterator:
    batches = call()
    teacher = _teacher(self)
    if teacher is None:
        return batches
    if not teacher.has_met_student:
        teacher.check_student(_student(self))
        teacher.has_met_student = True
    return _prepared_by(teacher, batches)


def _valid_batches(call: Call, self: Trainer) -> EpochBatchIterator:
    teacher = _teacher(self)
    return call() if teacher is None else _prepared_by(teacher, call())


def _student(trainer: Trainer) -> Student:
    """By now the task has loaded every split that the run reads."""
    model = trainer.get_model()
    limit = utils.resolve_max_positions(trainer.task.max_positions(), model.max_positions())
    limits: dict[str, Limit | None] = {}
    if not trainer.cfg.dataset.disable_validation:  # Official fairseq loads the validation data in any case.
        limits = dict.fromkeys(trainer.task.datasets, limit)
    limits[trainer.cfg.dataset.train_subset] = utils.resolve_max_positions(limit, trainer.cfg.dataset.max_tokens)
    return Student(task=trainer.task, model=model, limits=limits)


def _prepared_by(teacher: Teacher, batches: EpochBatchIterator) -> EpochBatchIterator:
    """A task hands out the same iterator in every epoch, and it is wrapped once."""
    if isinstance(teacher, SavedTeacher) and not isinstance(batches.collate_fn, _Collater):
        batches.collate_fn = _Collater(collate=batches.collate_fn, add_entries=teacher.with_entries)
    return batches


def _has_a_teacher(cfg: FairseqConfig) -> bool:
    return bool(getattr(cfg.criterion, "teacher", None))


@repair("fairseq.trainer", is_feature=True, protects=_has_a_teacher)
def teachers(module: ModuleType) -> Patches:
    """Check a teacher against all of a run's data before it starts, and read a saved one in the data loader."""
    yield around(module.Trainer, "get_train_iterator", _train_batches)
    yield around(module.Trainer, "get_valid_iterator", _valid_batches)
