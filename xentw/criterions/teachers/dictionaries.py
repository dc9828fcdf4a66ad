"""Find the dictionaries of a teacher whose checkpoint has no digests of them, and compare them with the student's."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from fairseq import tasks, utils
from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig

from xentw.checkpoints.dictionaries import SIDES, dictionary_digests
from xentw.corpora.settings import Flags
from xentw.criterions.teachers.inputs import option, task_class
from xentw.repairs.patching import swapped

_FILE_OPTIONS = ("fixed_dictionary", "source_dict", "target_dict", "lang_dict")


class UnknownDictionariesError(ValueError):
    """The teacher may be right, but nothing shows it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"its checkpoint does not identify its dictionaries, and {reason}. "
            "Name the data folder that it was trained on with --teacher-data"
        )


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


def task_in_own_folder(cfg: DictConfig, checkpoint: Path) -> FairseqTask:
    """The teacher's task, if the files that `cfg`, its config, names are certainly those that it was trained with.

    That takes absolute paths, since a checkpoint does not say where training was started; a checkpoint that is still
    where training wrote it, since a path means something else on another machine; and files that are older than it.

    Raises:
        UnknownDictionariesError: they may be others.
    """
    options = cfg.task
    folder, *_ = map(Path, utils.split_paths(str(option(options, "data"))))
    files = [Path(file) for name in _FILE_OPTIONS if (file := option(options, name))]
    for path in (folder, *files):
        if not path.is_absolute():
            raise UnknownDictionariesError(f"{path} is a relative path, which may mean another place here")
        if not path.exists():
            raise UnknownDictionariesError(f"{path} is gone")
    save_dir = Path(str(option(option(cfg, "checkpoint"), "save_dir")))
    if not _is_in(save_dir, checkpoint):
        raise UnknownDictionariesError(f"it has been moved from {save_dir}, so {folder} may mean another place here")

    add_from_file = Dictionary.add_from_file

    def note_file(dictionary: Dictionary, file: str | TextIO) -> None:
        if isinstance(file, str):
            files.append(Path(file))
        add_from_file(dictionary, file)

    try:
        with swapped(Dictionary, "add_from_file", note_file):
            task = _set_up(copy.deepcopy(options))
            dictionary_digests(task)  # Some tasks read a dictionary only when it is asked for.
    except Exception as error:
        raise UnknownDictionariesError(f"they cannot be read from {folder} ({error})") from error
    for file in files:
        if _changed_at(file) > checkpoint.stat().st_mtime:
            raise UnknownDictionariesError(f"{file} has been written since the checkpoint was")
    return task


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


def _is_in(save_dir: Path, checkpoint: Path) -> bool:
    if not checkpoint.is_file():  # It is on a remote file system.
        return False
    folder = checkpoint.resolve().parent
    if save_dir.is_absolute():
        return folder == save_dir.resolve()
    return bool(save_dir.parts) and folder.parts[-len(save_dir.parts) :] == save_dir.parts


def _changed_at(file: Path) -> float:
    """When the file, or a link on the way to it, was last changed. `cp -p` and `tar` do not carry this time over."""
    links = [step for step in (file, *file.parents) if step.is_symlink()]
    return max([file.stat().st_ctime, *(link.lstat().st_ctime for link in links)])
