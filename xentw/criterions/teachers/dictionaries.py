"""Find the dictionaries of a teacher whose checkpoint has no digests of them, and compare them with the student's."""

import copy
from collections.abc import Mapping
from pathlib import Path

from fairseq import tasks
from fairseq.tasks import FairseqTask

from xentw.checkpoints.dictionaries import SIDES, dictionary_digests
from xentw.corpora.settings import Flags
from xentw.criterions.teachers.inputs import option, task_class

_FILE_OPTIONS = ("fixed_dictionary", "source_dict", "target_dict", "lang_dict")


def task_in_given_folder(options: Flags, folder: str) -> FairseqTask:
    """The teacher's task, with its dictionaries read from `folder`, the value of `--teacher-data`."""
    if task_class(options) is FairseqTask:
        raise ValueError(f"its task {option(options, '_name')} is unknown here: load that task with --user-dir")
    options = copy.deepcopy(options)
    options.data = folder
    for name in _FILE_OPTIONS:
        if file := option(options, name):
            setattr(options, name, str(Path(folder) / Path(file).name))
    try:
        return _set_up(options)
    except Exception as error:  # fairseq's tasks raise all kinds, the bare one too
        raise ValueError(
            f"its task cannot be set up in --teacher-data {folder} ({error}): name the teacher's whole data folder"
        ) from error


def check_digests(teacher: Mapping[str, str], student: FairseqTask) -> None:
    """Raise ValueError unless `teacher`, digests by side, are those of the student's dictionaries."""
    ours = dictionary_digests(student)
    for side in reversed(SIDES):
        if teacher.get(side) != ours.get(side):
            raise ValueError(
                f"it has another {side} dictionary than the student, or the same tokens in another order: "
                "binarise the student's data with the teacher's --srcdict and --tgtdict"
            )


def _set_up(options: Flags) -> FairseqTask:
    if isinstance(option(options, "task"), str):  # An older kind of task, which takes no further arguments.
        return tasks.setup_task(options)
    return tasks.setup_task(options, from_checkpoint=True)
