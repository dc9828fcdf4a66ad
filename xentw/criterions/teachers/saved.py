"""A teacher that `xentw teach` has saved: its likeliest classes at each target token, looked up for each batch."""

import hashlib
import logging
import math
from pathlib import Path

import torch
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from xentw import TopK
from xentw.criterions.model_output.running import Sample
from xentw.criterions.refusing import Refusal
from xentw.criterions.teachers.corpora import TRANSLATION_TASKS, corpora_of, truncation_of
from xentw.criterions.teachers.dictionaries import check_digests
from xentw.criterions.teachers.folder import Manifest, Reader, pair_keys, read_manifest
from xentw.criterions.teachers.inputs import Inputs, check_inputs
from xentw.criterions.teachers.packing import unpack
from xentw.criterions.teachers.teacher import Student, Teacher, check_lengths, count_beyond

logger = logging.getLogger("xentw")

_IN_SAMPLE = "saved_teacher"  # the key of a batch under which its entries travel


class SavedTeacher(Teacher):
    """The teacher in `folder`, checked against the student's `task` and its `--distillation-temperature`."""

    is_live = False

    def __init__(self, folder: Path, task: FairseqTask, temperature: float) -> None:
        self._name = f"--teacher {folder}"
        try:
            manifest = read_manifest(folder)
            _check_manifest(manifest, task, temperature)
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from error
        self._recipe = recipe = manifest.recipe
        self._reader = Reader(folder, manifest)
        self._pad = task.target_dictionary.pad()
        self.digest = hashlib.sha256(f"{recipe.teacher} {recipe.top_k} {recipe.temperature}".encode()).hexdigest()
        logger.info("teacher from %s: the top %d classes for %s sentences", folder, recipe.top_k, f"{manifest.pairs:,}")

    def check_student(self, student: Student) -> None:
        for split in student.limits:
            for corpus in corpora_of(student.task, split):
                for name, digest in corpus.digests().items():
                    if digest not in self._recipe.data:
                        raise ValueError(
                            f"{self._name} was not saved from {name}, as it is now: run `xentw teach` on the "
                            "student's data, with its --train-subset and --valid-subset"
                        )
        self._check_truncation(student)
        check_lengths(self._name, tuple(self._recipe.max_positions), student)

    def with_entries(self, sample: Sample) -> Sample:
        """The log-probabilities travel as float64, the one floating type that --fp16 and --bf16 do not round."""
        if not sample or _IN_SAMPLE in sample:
            return sample
        kept = sample["target"].cpu() != self._pad
        try:
            packed = self._reader.entries(pair_keys(sample, self._pad), kept.sum(1).tolist())
        except KeyError:
            raise Refusal(
                f"{self._name} lacks a sentence of this batch: run `xentw teach` with this run's data, splits and "
                "task flags. A task that changes its sentences while it trains needs a live teacher"
            ) from None
        top = unpack(packed, self._recipe.class_count)

        # Padded positions get part of a uniform distribution, so that every row is a sound one.
        classes = torch.arange(self._recipe.top_k, dtype=torch.int32).repeat(*kept.shape, 1)
        log_probs = torch.full(classes.shape, -math.log(self._recipe.class_count), dtype=torch.float64)
        classes[kept] = top.classes
        log_probs[kept] = top.log_probs
        return {**sample, _IN_SAMPLE: {"classes": classes, "log_probs": log_probs}}

    def scores(self, sample: Sample, model: BaseFairseqModel, *, fuse: bool, masked_only: bool = False) -> TopK:
        entries = self.with_entries(sample)[_IN_SAMPLE]  # In training, the data loader has added them.
        device = sample["target"].device
        return TopK(entries["classes"].to(device), entries["log_probs"].to(device, torch.float32))

    def _check_truncation(self, student: Student) -> None:
        theirs = self._recipe.truncated_at
        ours = truncation_of(student.task)
        if theirs == ours:
            return
        shortest = min(length for length in (theirs, ours) if length is not None)
        if count_beyond((shortest - 1, 2**62), student):
            flags = f"--truncate-source --max-source-positions {theirs}" if theirs else "no --truncate-source"
            raise ValueError(
                f"{self._name} was saved with {flags}, so it read other sources than the student would: "
                "give the student and `xentw teach` the same flags"
            )


def _check_manifest(manifest: Manifest, task: FairseqTask, temperature: float) -> None:
    recipe = manifest.recipe
    if not manifest.is_complete:
        raise ValueError("it is not finished: run the same `xentw teach` command again, which carries on")
    if not isinstance(task, TRANSLATION_TASKS):
        raise ValueError(f"a saved teacher serves the translation tasks, not {type(task).__name__}: name a checkpoint")
    if recipe.temperature != temperature:
        raise ValueError(
            f"it was saved at temperature {recipe.temperature}, not {temperature}: train with "
            f"--distillation-temperature {recipe.temperature}, or give `xentw teach` the one that you want"
        )
    check_inputs(recipe.inputs, Inputs.of_task(task))
    check_digests(recipe.dictionaries, task)
