"""One checkpoint as a frozen model, checked against the student's task."""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from fairseq import checkpoint_utils, tasks
from fairseq.data import Dictionary
from fairseq.file_io import PathManager
from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY, BaseFairseqModel, FairseqMultiModel
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from torch import Tensor

from xentw.checkpoints import loading
from xentw.checkpoints.dictionaries import SIDES, dictionary_digest, dictionary_digests
from xentw.checkpoints.format import Record, State
from xentw.corpora.settings import Flags
from xentw.criterions.teachers.inputs import SPEECH, Inputs, check_digests, check_inputs, option, task_class

logger = logging.getLogger("xentw")

ASK_FOR_DATA = "Name the data folder that it was trained on with --teacher-data"
_FILE_OPTIONS = ("fixed_dictionary", "source_dict", "target_dict", "lang_dict")


@dataclass(frozen=True, kw_only=True)
class FrozenModel:
    path: str
    model: BaseFairseqModel
    digest: str  # of its parameters
    distribution: str  # the --loss-temperature and --loss-softcap that it was trained with, in words


def read_teacher(path: str) -> State:
    """The checkpoint at `path`, with the digests that it has of its dictionaries under "dictionaries"."""
    if not PathManager.isfile(path):
        raise FileNotFoundError(f"--teacher {path}: no such file or folder")
    with naming(path):
        state = loading.read_checkpoint(path)
    # Not `task_state`, which fairseq would load into the student's task.
    kept = {key: state[key] for key in ("cfg", "model", "optimizer_history", "extra_state")}
    return kept | {"dictionaries": _recorded_digests(state)}


def load_teacher(path: str, student: FairseqTask, teacher_data: str | None) -> FrozenModel:
    """Build the model of the checkpoint at `path`, or raise ValueError if it cannot teach `student`."""
    state = read_teacher(path)
    digest = _digest(state["model"])
    with naming(path), torch.random.fork_rng(devices=[]):  # Building a model draws random numbers.
        inputs, digests = _identify(state, teacher_data)
        check_inputs(inputs, Inputs.of_task(student))
        if digests != dictionary_digests(student):
            wider = _with_languages(student, state["cfg"].task, inputs)
            check_digests(digests, wider)
            _keep_tokens(state["model"], wider, student)
        model = _build(path, state, student)
    size = sum(parameter.numel() for parameter in model.parameters())
    logger.info("teacher from %s: %s with %s parameters", path, type(model).__name__, f"{size:,}")
    criterion = option(state["cfg"], "criterion")
    distribution = f"{option(criterion, 'loss_temperature') or 1.0} {option(criterion, 'loss_softcap')}"
    model.eval().requires_grad_(False)
    return FrozenModel(path=path, model=model, digest=digest, distribution=distribution)


def task_in_folder(options: Flags, folder: str) -> FairseqTask:
    """The task that has a checkpoint's `options`, but reads its dictionaries from `folder`."""
    if task_class(options) is FairseqTask:
        raise ValueError(f"its task {option(options, '_name')} is unknown here: load that task with --user-dir")
    options = copy.deepcopy(options)
    options.data = folder
    for name in _FILE_OPTIONS:
        if file := option(options, name):
            setattr(options, name, str(Path(folder) / Path(file).name))
    try:
        if isinstance(option(options, "task"), str):  # An older kind of task, which takes no further arguments.
            return tasks.setup_task(options)
        return tasks.setup_task(options, from_checkpoint=True)
    except Exception as error:  # fairseq's tasks raise all kinds, the bare one too
        raise ValueError(f"its task cannot be set up in {folder} ({error}). {ASK_FOR_DATA}") from error


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Begin the message of a ValueError with the teacher that it is about."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith((f"{path} ", f"{path}:")):
            raise ValueError(f"--teacher {error}") from error
        raise ValueError(f"--teacher {path}: {error}") from error


def _recorded_digests(state: State) -> dict[str, str]:
    """xentw's or, from a speech task, those of the dictionaries in the task's own state."""
    if digests := Record.of(state).dictionaries:
        return digests
    task_state = state.get("task_state") or {}
    stored = {side: task_state.get(f"{side}_dictionary") for side in SIDES}
    return {side: dictionary_digest(each) for side, each in stored.items() if isinstance(each, Dictionary)}


def _identify(state: State, teacher_data: str | None) -> tuple[Inputs, dict[str, str]]:
    """The teacher's inputs and the digests of its dictionaries, as recorded, or else from `--teacher-data`."""
    options = state["cfg"].task
    speech = Record.of(state).speech
    inputs = Inputs.of_options(options, speech)
    if state["dictionaries"] and (speech or inputs.kind != SPEECH):
        return inputs, state["dictionaries"]
    if teacher_data is None:
        unknown = "language tags" if state["dictionaries"] else "dictionaries"
        raise ValueError(f"its checkpoint does not identify its {unknown}. {ASK_FOR_DATA}")
    task = task_in_folder(options, teacher_data)
    return Inputs.of_task(task), state["dictionaries"] or dictionary_digests(task)


def _with_languages(student: FairseqTask, options: Flags, inputs: Inputs) -> FairseqTask:
    """The student's task with a tag for each of the teacher's languages, if that has more. Or else, as it is."""
    if not isinstance(student, TranslationMultiSimpleEpochTask):
        return student
    in_pairs = {language for direction in inputs.directions for language in direction.split("-")}
    languages = option(options, "langs") or sorted(in_pairs)  # as fairseq infers them
    if not set(student.langs) < set(languages):
        return student
    wider = copy.copy(student.args)
    wider.langs = languages
    wider.lang_dict = None
    return tasks.setup_task(wider)


def _keep_tokens(tensors: dict[str, Tensor], wider: FairseqTask, student: FairseqTask) -> None:
    """Of each tensor that has a row for every token of `wider`, keep the rows of the student's tokens.

    That makes it smaller, so a tensor that is taken wrongly, or missed, does not load into the model.
    """
    for name, tensor in tensors.items():
        side = "source_dictionary" if name.startswith("encoder.") else "target_dictionary"
        theirs = getattr(wider, side)
        if tensor.shape[:1] == (len(theirs),):
            tensors[name] = tensor[[theirs.index(token) for token in getattr(student, side).symbols]]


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
