"""A teacher that runs beside the student: one checkpoint, or an ensemble of several."""

import hashlib
import logging
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from fairseq.file_io import PathManager
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from xentw.criterions.model_output.running import Sample, run_model, with_rows
from xentw.criterions.teachers.checkpoint import FrozenModel, load_teacher
from xentw.criterions.teachers.corpora import TRANSLATION_TASKS, corpora_of, within
from xentw.criterions.teachers.teacher import Limit, Student, Teacher, limit_flags
from xentw.engine.sources import Ensemble, Source, rows_of

logger = logging.getLogger("xentw")


class LiveTeacher(Teacher):
    """The models in `paths`, the value of `--teacher`, each checked against the student's `task`.

    `teacher_data` is the value of `--teacher-data`.
    """

    is_live = True

    def __init__(self, paths: str, task: FairseqTask, teacher_data: str | None = None) -> None:
        if teacher_data is not None and not Path(teacher_data).is_dir():
            raise ValueError(f"--teacher-data {teacher_data} is not a folder")
        self.members = [load_teacher(path, task, teacher_data) for path in checkpoint_paths(paths)]
        self.digest = _joint_digest([member.digest for member in self.members])
        self._pad = task.target_dictionary.pad()
        self._placement: tuple[torch.device, torch.dtype] | None = None
        self._not_fused: set[str] = set()  # the paths of the members that cannot be

    @property
    def max_positions(self) -> Limit | None:
        return utils.resolve_max_positions(*(member.model.max_positions() for member in self.members))

    def check_student(self, student: Student) -> None:
        for member in self.members:
            name = f"--teacher {member.path}"
            # A language model would take a translation's source for its target, and nothing else need fail.
            if _parts(member.model) != _parts(student.model):
                raise ValueError(
                    f"{name} has {_parts(member.model)}, but the student has {_parts(student.model)}: "
                    "use a teacher of the same task"
                )
            limit = member.model.max_positions()
            if count := sum(_count_beyond(limit, student, split) for split in student.limits):
                raise ValueError(
                    f"{name}: {count:,} of the student's sentences are too long for it: "
                    f"give the student {limit_flags(limit)}"
                )

    def scores(
        self, sample: Sample, model: BaseFairseqModel, *, fuse: bool, masked_only: bool = False
    ) -> Source | Ensemble:
        parameter = next(model.parameters())
        self.place(parameter.device, parameter.dtype)
        return self.run(sample, fuse=fuse, masked_only=masked_only)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._placement != (device, dtype):
            self._placement = (device, dtype)
            for member in self.members:
                member.model.to(device, dtype)

    def run(self, sample: Sample, *, fuse: bool, masked_only: bool = False) -> Source | Ensemble:
        """The scores of `sample`, sentences x time x classes, or with `masked_only` one row for each target."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # LayerDrop draws on the CPU, even in eval mode.
            scores = [self._run_member(member, sample, fuse, masked_only) for member in self.members]
        return scores[0] if len(scores) == 1 else Ensemble(tuple(scores))

    def _run_member(self, member: FrozenModel, sample: Sample, fuse: bool, masked_only: bool) -> Source:
        fuse = fuse and member.path not in self._not_fused
        output = run_model(
            member.model, sample, fuse="on" if fuse else "off", pad=self._pad, every_position=not masked_only
        )
        if fuse and output.obstacle:
            self._not_fused.add(member.path)
            logger.info("the projection of the teacher %s is not fused: %s", member.path, output.obstacle)
        if masked_only and output.masked is None:
            return with_rows(output.scores, rows_of(output.scores)[sample["target"] != self._pad])
        return output.scores


def checkpoint_paths(paths: str) -> list[str]:
    """Split an ensemble as fairseq does, unless the whole names a file."""
    if PathManager.isfile(paths):
        return [paths]
    split = utils.split_paths(paths)
    if not all(split):
        raise ValueError(f"--teacher {paths} has an empty name: write an ensemble as a.pt:b.pt")
    return split


def _count_beyond(limit: Limit | None, student: Student, split: str) -> int:
    """How many of the sentences of `split` that `student` reads, in all shards, are longer than `limit`."""
    own_limit = student.limits[split]
    both = utils.resolve_max_positions(own_limit, limit)
    if both == own_limit:
        return 0
    if isinstance(student.task, TRANSLATION_TASKS):
        datasets = (corpus.load() for corpus in corpora_of(student.task, split))
        return sum(int((within(own_limit, each) & ~within(both, each)).sum()) for each in datasets)
    dataset = student.task.dataset(split)
    read = np.arange(len(dataset))
    if own_limit is not None:
        read, _ = dataset.filter_indices_by_size(read, own_limit)
    _, beyond = dataset.filter_indices_by_size(read, both)
    return len(beyond)


def _joint_digest(digests: list[str]) -> str:
    """An ensemble's does not depend on the order of its members."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def _parts(model: BaseFairseqModel) -> str:
    has_encoder = hasattr(model, "encoder")
    has_decoder = hasattr(model, "decoder")
    if has_encoder and has_decoder:
        return "an encoder and a decoder"
    if has_encoder:
        return "an encoder alone"
    if has_decoder:
        return "a decoder alone"
    return "neither encoder nor decoder"
