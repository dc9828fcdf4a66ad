"""A frozen model from a checkpoint, checked against the student's task and run on the student's batches."""

import copy
import hashlib
import logging
from functools import partial
from typing import Any

import torch
from fairseq import checkpoint_utils, tasks
from fairseq.file_io import PathManager
from fairseq.models import FairseqMultiModel

from xentw import Projection
from xentw.corpora.counting import settings
from xentw.criterions.base import Batch
from xentw.criterions.model_output.fusing import CannotFuse
from xentw.criterions.model_output.rows import Scores, rows_of, with_rows
from xentw.criterions.model_output.running import ModelOutput, run_model
from xentw.repairs.checkpoints import allow_checkpoint_types
from xentw.repairs.patching import swapped

logger = logging.getLogger("xentw")

# Building a model draws random numbers, and so does LayerDrop in eval mode. Both draw on the CPU.
_own_random_numbers = partial(torch.random.fork_rng, devices=[])


class Teacher:
    """Not a module, because fairseq would optimise, synchronise and save a submodule of the criterion."""

    def __init__(self, path: str, task: Any) -> None:
        self._name = f"--teacher {path}"
        if not PathManager.isfile(path):
            raise FileNotFoundError(f"{self._name}: no such file")
        state = self._read(path)
        self.digest = _digest(state["model"])
        with _own_random_numbers():
            self._compare_tasks(state["cfg"].task, task)
            self.model = self._build(path, state, task).eval().requires_grad_(False)
        self._placement: tuple[torch.device, torch.dtype] | None = None
        self._can_fuse = True
        size = sum(parameter.numel() for parameter in self.model.parameters())
        logger.info("teacher from %s: %s with %s parameters", path, type(self.model).__name__, f"{size:,}")

    def scores(self, batch: Batch, pad: int) -> Scores:
        """Laid out as the student's are."""
        self._follow(batch.model)
        with torch.no_grad(), _own_random_numbers():
            output = self._run(batch, pad)
        if output.masked_only == batch.output.masked_only:
            return output.scores
        rows, masked = rows_of(output.scores), batch.sample["target"] != pad
        if batch.output.masked_only:
            return with_rows(output.scores, rows[masked])
        return with_rows(output.scores, rows.new_zeros(*masked.shape, rows.shape[-1]).index_put((masked,), rows))

    def _run(self, batch: Batch, pad: int) -> ModelOutput:
        run = partial(run_model, self.model, batch.sample, backend="auto", pad=pad)
        if self._can_fuse and isinstance(batch.output.scores, Projection):
            try:
                return run(fuse="on")
            except CannotFuse as error:
                self._can_fuse = False
                logger.info("the teacher's projection is not fused: %s", error.__cause__ or error)
        return run(fuse="off")

    def _follow(self, student: Any) -> None:
        parameter = next(student.parameters())
        if self._placement is None and _kind(student) != _kind(self.model):
            # For any other kind of error, fairseq's trainer writes a crash checkpoint.
            raise RuntimeError(f"{self._name} has {_kind(self.model)}, but the student has {_kind(student)}")
        if self._placement != (parameter.device, parameter.dtype):
            self._placement = (parameter.device, parameter.dtype)
            self.model.to(*self._placement)

    def _read(self, path: str) -> dict[str, Any]:
        allow_checkpoint_types()
        load: Any = torch.load

        def load_safely(*arguments: Any, **options: Any) -> Any:  # fairseq leaves it to torch's default, off until 2.6
            return load(*arguments, **options | {"weights_only": True})

        try:
            with swapped(torch, "load", load_safely):
                state = checkpoint_utils.load_checkpoint_to_cpu(path)
            return {key: state[key] for key in ("cfg", "model", "optimizer_history")}
        except PermissionError:
            raise
        except Exception as error:
            raise ValueError(
                f"{self._name} is not a fairseq checkpoint that loads safely: it is cut short, is another kind of "
                "file, or holds objects other than tensors and options"
            ) from error

    def _compare_tasks(self, saved: Any, task: Any) -> None:
        """A checkpoint holds no dictionary, only the name of the folder that they were read from."""
        folder = getattr(saved, "data", None)
        try:
            own = tasks.setup_task(saved, from_checkpoint=True)
        except Exception as error:  # fairseq's tasks raise all kinds, the bare one too
            logger.warning(
                "%s: only the sizes of its dictionaries are checked, since they cannot be read from %s (%s)",
                *(self._name, folder, error),
            )
            return
        for side in ("target", "source"):
            if difference := _difference(*(getattr(each, f"{side}_dictionary", None) for each in (own, task))):
                raise ValueError(f"{self._name} has another {side} dictionary, in {folder}: {difference}")
        theirs, ours = (
            [getattr(settings(each), key, None) for key in ("source_lang", "target_lang")] for each in (own, task)
        )
        if all(theirs) and all(ours) and theirs != ours:  # a joined dictionary serves both directions
            logger.warning("%s translates %s to %s, but the student %s to %s", self._name, *theirs, *ours)

    def _build(self, path: str, state: dict[str, Any], task: Any) -> Any:
        try:
            # On a copy, since a task keeps things about the last model that it built, such as --eval-bleu's generator.
            (model,), _ = checkpoint_utils.load_model_ensemble([path], task=copy.copy(task), state=state)
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ValueError(f"{self._name} does not fit this task and its dictionaries: {reason}") from error
        if isinstance(model, FairseqMultiModel):
            raise ValueError(f"{self._name} holds a model for each language pair, and a teacher must be one model")
        return model


def _digest(tensors: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode() + tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _difference(theirs: Any, ours: Any) -> str | None:
    if theirs is None or ours is None:
        return None if theirs is ours else "only one of the two models has such a dictionary"
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} entries, and the student's has {len(ours)}"
    index = next((index for index in range(len(ours)) if theirs[index] != ours[index]), None)
    return None if index is None else f"its entry {index} is {theirs[index]!r}, and the student's is {ours[index]!r}"


def _kind(model: Any) -> str:
    """A language model would take a translation's source for its target, and nothing else need fail."""
    parts = [name for name in ("an encoder", "a decoder") if hasattr(model, name.split()[1])]
    return " and ".join(parts) + " alone" * (len(parts) == 1) or "neither encoder nor decoder"
