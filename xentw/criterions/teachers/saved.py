"""A teacher that `xentw teach` has saved: its likeliest classes at each target token, looked up for each batch."""

import hashlib
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from xentw import TopK
from xentw.criterions.model_output.running import Sample
from xentw.criterions.refusing import Refusal
from xentw.criterions.teachers.checkpoint import naming
from xentw.criterions.teachers.corpora import SAVED_TASKS, corpora_of, truncation_of, within
from xentw.criterions.teachers.folder import SRC_TEXT, TOKENS, UTTERANCES, Manifest, Reader, pair_keys, read_manifest
from xentw.criterions.teachers.inputs import Inputs, check_digests, check_inputs
from xentw.criterions.teachers.packing import unpack
from xentw.criterions.teachers.speech import name_utterances, without_audio
from xentw.criterions.teachers.teacher import Limit, Student, Teacher, limit_flags

logger = logging.getLogger("xentw")

_IN_SAMPLE = "saved_teacher"  # the key of a batch under which its entries travel
_SENTENCES_AT_ONCE = 1024
_REMEDY = "run `xentw teach` on the student's data, with its --train-subset, --valid-subset and task flags"


@dataclass(frozen=True, kw_only=True)
class _Lookup:
    """Adds a saved teacher's entries to a batch. It pickles into a data worker."""

    reader: Reader
    pad: int

    def __call__(self, sample: Sample) -> Sample:
        """The log-probabilities travel as float64, the one floating type that --fp16 and --bf16 do not round."""
        if not sample or _IN_SAMPLE in sample:
            return sample
        recipe = self.reader.manifest.recipe
        if recipe.reads != TOKENS and UTTERANCES not in sample:
            raise Refusal("this task's batches do not say which utterances they hold: use a live teacher")
        keys = pair_keys(sample, self.pad, recipe.reads)
        if not self.reader.holds(keys).all():
            raise Refusal(
                f"--teacher {self.reader.folder} lacks a sentence of this batch: {_REMEDY}. "
                "A task that changes its sentences while it trains needs a live teacher"
            )
        kept = sample["target"].cpu() != self.pad
        top = unpack(self.reader.entries(keys, kept.sum(1).tolist()), recipe.class_count)

        # Padded positions get part of a uniform distribution, so that every row is a sound one.
        classes = torch.arange(recipe.top_k, dtype=torch.int32).repeat(*kept.shape, 1)
        log_probs = torch.full(classes.shape, -math.log(recipe.class_count), dtype=torch.float64)
        classes[kept] = top.classes
        log_probs[kept] = top.log_probs
        entries = {"classes": classes, "log_probs": log_probs}
        if self.reader.manifest.has_exact_rest:
            assert top.log_rest is not None
            entries["log_rest"] = torch.full(kept.shape, -math.inf, dtype=torch.float64)
            entries["log_rest"][kept] = top.log_rest
        others = {name: value for name, value in sample.items() if name != UTTERANCES}
        return others | {_IN_SAMPLE: entries}


class SavedTeacher(Teacher):
    """The teacher in `folder`, checked against the student's `task` and its `--distillation-temperature`."""

    is_live = False

    def __init__(self, folder: Path, task: FairseqTask, temperature: float) -> None:
        with naming(str(folder)):
            manifest = read_manifest(folder)
            _check_manifest(manifest, task, temperature)
        name_utterances(task)
        recipe = manifest.recipe
        self._folder = folder
        self._task = task
        self._reader = Reader(folder, manifest)
        self._holds_split: dict[str, bool] = {}  # for validation without a trainer
        self.with_entries = _Lookup(reader=self._reader, pad=task.target_dictionary.pad())
        self.digest = hashlib.sha256(f"{recipe.teacher} {recipe.top_k} {recipe.temperature}".encode()).hexdigest()
        logger.info("teacher from %s: the top %d classes for %s sentences", folder, recipe.top_k, f"{manifest.pairs:,}")

    def check_student(self, student: Student) -> None:
        with naming(str(self._folder)):
            for split, limit in student.limits.items():
                if gap := self._first_gap(split, limit):
                    raise ValueError(gap)

    def scores(self, sample: Sample, model: BaseFairseqModel, *, fuse: bool, masked_only: bool = False) -> TopK | None:
        if not (self.has_met_student or model.training or self._holds_loaded_splits(model)):
            return None
        entries = self.with_entries(sample)[_IN_SAMPLE]  # In training, the data loader has added them.
        device = sample["target"].device
        logs = {name: values.to(device, torch.float32) for name, values in entries.items() if name != "classes"}
        return TopK(entries["classes"].to(device), **logs)

    def _holds_loaded_splits(self, model: BaseFairseqModel) -> bool:
        """Under `fairseq-validate`, a split is scored with the teacher in all of its batches, or in none."""
        for split in self._task.datasets.keys() - self._holds_split.keys():
            gap = self._first_gap(split, utils.resolve_max_positions(self._task.max_positions(), model.max_positions()))
            self._holds_split[split] = gap is None
            if gap:
                logger.warning("`loss` leaves out --teacher %s from here on, since %s", self._folder, gap)
        return all(self._holds_split.values())

    def _first_gap(self, split: str, limit: Limit | None) -> str | None:
        """Name a sentence of `split`, within `limit`, that the folder lacks, and the remedy. None if it has all."""
        recipe = self._reader.manifest.recipe
        saved_limit = tuple(recipe.max_positions)
        reads_alike = recipe.reads == TOKENS and recipe.truncated_at == truncation_of(self._task)
        for corpus in corpora_of(self._task, split):
            dataset = without_audio(corpus.load())
            fits = within(None if recipe.reads == SRC_TEXT else saved_limit, dataset)
            unsure = within(limit, dataset)
            if reads_alike and set(corpus.digests()) <= set(recipe.data):
                unsure &= ~fits  # Looking up each sentence of a large corpus takes minutes.
            indices = np.flatnonzero(unsure).tolist()
            if indices and dataset.supports_prefetch:
                dataset.prefetch(indices)
            for start in range(0, len(indices), _SENTENCES_AT_ONCE):
                sample = dataset.collater([dataset[index] for index in indices[start : start + _SENTENCES_AT_ONCE]])
                is_held = self._reader.holds(pair_keys(sample, self.with_entries.pad, recipe.reads))
                if not is_held.all():
                    index = sample["id"].numpy()[~is_held].min()
                    remedy = _REMEDY if fits[index] else f"it is too long: give the student {limit_flags(saved_limit)}"
                    return f"it lacks sentence {index + 1:,} of {corpus.name}: {remedy}"
        return None


def _check_manifest(manifest: Manifest, task: FairseqTask, temperature: float) -> None:
    recipe = manifest.recipe
    if not manifest.is_complete:
        raise ValueError("it is not finished: run the same `xentw teach` command again, which carries on")
    if not isinstance(task, SAVED_TASKS):
        raise ValueError(f"a saved teacher serves translation and speech, not {type(task).__name__}: name a checkpoint")
    if recipe.temperature != temperature:
        raise ValueError(
            f"it was saved at temperature {recipe.temperature}, not {temperature}: train with "
            f"--distillation-temperature {recipe.temperature}, or give `xentw teach` the one that you want"
        )
    check_inputs(recipe.inputs, Inputs.of_task(task))
    check_digests(recipe.dictionaries, task)
