"""Teachers for distillation: checkpoints that run beside the student, or a folder that `xentw teach` wrote."""

from pathlib import Path

from fairseq.tasks import FairseqTask

from xentw.criterions.teachers.live import LiveTeacher
from xentw.criterions.teachers.saved import SavedTeacher
from xentw.criterions.teachers.teacher import FACT, Teacher

__all__ = ["FACT", "Teacher", "open_teacher"]


def open_teacher(path: str, task: FairseqTask, *, data: str | None, temperature: float) -> Teacher:
    """The teacher that `--teacher` names, or ValueError if it cannot teach a student of `task`.

    `data` is the value of `--teacher-data`, and `temperature` that of `--distillation-temperature`.
    """
    if not Path(path).is_dir():
        return LiveTeacher(path, task, data)
    if data is not None:
        raise ValueError("--teacher-data does nothing beside a saved teacher, which knows its dictionaries")
    return SavedTeacher(Path(path), task, temperature)
