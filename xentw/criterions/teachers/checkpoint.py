"""One checkpoint as a frozen model, checked against the student's task."""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.file_io import PathManager
from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY, BaseFairseqModel, FairseqMultiModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw.checkpoints import loading
from xentw.checkpoints.dictionaries import SIDES, dictionary_digest, dictionary_digests
from xentw.checkpoints.format import Record, State
from xentw.criterions.teachers.dictionaries import (
    check_digests,
    task_in_given_folder,
)
from xentw.criterions.teachers.inputs import Inputs, check_inputs, option

logger = logging.getLogger("xentw")


@dataclass(frozen=True, kw_only=True)
class FrozenModel:
    path: str
    model: BaseFairseqModel
    digest: str  # of its parameters
    distribution: str  # the --loss-temperature and --loss-softcap that it was trained with, in words


def read_teacher(path: str) -> State:
    """The checkpoint at `path`, if neither its pickle nor its options hold code."""
    if not PathManager.isfile(path):
        raise FileNotFoundError(f"--teacher {path}: no such file or folder")
    with _naming(path):
        state = loading.read_checkpoint(path)
    # Not `task_state`, which fairseq would load into the student's task.
    kept = {key: state[key] for key in ("cfg", "model", "optimizer_history", "extra_state")}
    return kept | {"dictionaries": _recorded_digests(state)}


def load_teacher(path: str, task: FairseqTask, teacher_data: str | None) -> FrozenModel:
    """Build the model of the checkpoint at `path`, or raise ValueError if it cannot teach a student of `task`.

    `teacher_data` is the value of `--teacher-data`.
    """
    state = read_teacher(path)
    digest = _digest(state["model"])
    with _naming(path), own_random_numbers():
        _check_task(state, task, teacher_data)
        model = _build(path, state, task)
    size = sum(parameter.numel() for parameter in model.parameters())
    logger.info("teacher from %s: %s with %s parameters", path, type(model).__name__, f"{size:,}")
    criterion = option(state["cfg"], "criterion")
    distribution = f"{option(criterion, 'loss_temperature') or 1.0} {option(criterion, 'loss_softcap')}"
    model.eval().requires_grad_(False)
    return FrozenModel(path=path, model=model, digest=digest, distribution=distribution)


def own_random_numbers() -> AbstractContextManager[None]:
    """Building a model draws random numbers, and so does LayerDrop in eval mode. Both draw on the CPU."""
    return torch.random.fork_rng(devices=[])


def _recorded_digests(state: State) -> dict[str, str]:
    """xentw's or, from a speech task, those of the dictionaries in the task's own state."""
    if digests := Record.of(state).dictionaries:
        return digests
    task_state = state.get("task_state") or {}
    stored = {side: task_state.get(f"{side}_dictionary") for side in SIDES}
    return {side: dictionary_digest(each) for side, each in stored.items() if isinstance(each, Dictionary)}


def _check_task(state: State, student: FairseqTask, teacher_data: str | None) -> None:
    options = state["cfg"].task
    ours = Inputs.of_task(student)
    theirs = Inputs.of_options(options)
    check_inputs(theirs, ours)
    if state["dictionaries"]:
        check_digests(state["dictionaries"], student)
        return

    if teacher_data is None:
        raise ValueError(
            "its checkpoint does not identify its dictionaries. "
            "Name the data folder that it was trained on with --teacher-data"
        )
    task = task_in_given_folder(options, teacher_data)
    check_inputs(Inputs.of_task(task), ours)  # Without -s and -t, only the names of its files tell the direction.
    check_digests(dictionary_digests(task), student)


def _build(path: str, state: State, task: FairseqTask) -> BaseFairseqModel:
    architecture = option(state["cfg"].model, "_name")
    if architecture is not None and architecture not in ARCH_MODEL_REGISTRY and architecture not in MODEL_REGISTRY:
        raise ValueError(
            f"its architecture {architecture} is unknown here. A teacher's own --user-dir is never imported: "
            "if you trust that code, give this command the --user-dir"
        )
    try:
        # On a copy, since a task keeps things about the last model that it built, such as --eval-bleu's generator.
        (model,), _ = checkpoint_utils.load_model_ensemble([path], task=copy.copy(task), state=state)
    except Exception as error:  # fairseq's models raise all kinds
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"it does not fit this task and its dictionaries: {reason}") from error
    if isinstance(model, FairseqMultiModel):
        raise ValueError("it holds a model for each language pair: use one of translation_multi_simple_epoch")
    return model


def _digest(tensors: Mapping[str, Tensor]) -> str:
    """Checkpoints of students store this, so it must keep its value."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode() + tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(error).startswith(path):
            raise ValueError(f"--teacher {error}") from error
        raise ValueError(f"--teacher {path}: {error}") from error
